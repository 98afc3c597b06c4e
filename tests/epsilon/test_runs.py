"""Whole runs under epsilon: what leaves a clinic, what is refused, and what the report says."""

import json
import warnings
from collections import defaultdict
from dataclasses import replace
from threading import Event

import numpy as np
import pytest

import us130_app
from aggregators import unpack
from aggregators.payloads.masked import MASKED
from aggregators.registry import every_aggregator
from clients import US130, Category, InputError, Model, Number, Task
from clients.errors import RunError
from clients.privacy import noise
from clients.run.clinic import Clinic
from clients.run.exchange import Exchange
from tests.helpers import plan_for
from us130_app import load, partition, simulate
from us130_app.runtime.federate import federate
from us130_app.runtime.runner import run_clinics

pytestmark = pytest.mark.filterwarnings("ignore:warning. too few patients")


@pytest.fixture
def sent(monkeypatch):
    """By clinic, all that it hands to the SDK."""
    payloads, round_trip = defaultdict(list), Exchange._round_trip

    def listening(exchange, payload, *address):
        payloads[exchange.client_id].append(dict(payload))
        return round_trip(exchange, payload, *address)

    monkeypatch.setattr(Exchange, "_round_trip", listening)
    return payloads


def private(clinics, *arguments, **settings):
    return simulate(clinics, *arguments, **{"epsilon": 1, "rounds": 4, "baselines": False} | settings)


def shares(result):
    return {line["name"]: (line["exchanges"], line["share"]) for line in result.metrics["privacy"]["releases"]}


def test_only_noisy_totals_leave_and_one_seed_gives_other_noise_each_time(clinics, sent):
    first, second = private(clinics, seed=3), private(clinics, seed=3)
    assert not np.allclose(first.model.predictor.weights, second.model.predictor.weights, atol=1e-3)
    assert shares(first) == {"set-up": (1, 0.02), "training": (4, 0.9), "calibration": (2, 0.08)}
    assert first.metrics["cost"]["rounds"] == 4
    for name, payloads in sent.items():
        greeting, *releases = payloads[:8]
        assert greeting.pop("reads_brief") == 1
        assert greeting.keys() == {"client_id", "round", "plan", "exchanges", "nonce", "coordinator", "synthetic"}
        assert greeting["plan"] == sent["clinic_001"][0]["plan"]
        assert all(payload.keys() == {"client_id", "round", "options", "sums"} for payload in releases)
        # Set-up is the same total in both runs, and calibration's parts are too. So their differences are noise.
        for one, other, share in ((1, 9, 0.02), (6, 7, 0.04)):
            ((before,), (after,)) = (unpack(payloads[place])["sums"].values() for place in (one, other))
            assert (before != after).all(), name
            assert 0.3 < np.std(after - before) / noise.UNITS * np.sqrt(share * 0.024356) < 2


@pytest.mark.parametrize(("colluders", "before", "after"), [(1, 4, 3), (2, 3, 2)])
def test_a_void_exchange_is_charged_and_fewer_clinics_add_more_noise(clinics, monkeypatch, colluders, before, after):
    drawn, sigma_for = set(), noise.sigma_for

    def watched(length, rho, sharers):
        drawn.add((round(float(rho) / 0.024356, 3), sharers))
        return sigma_for(length, rho, sharers)

    monkeypatch.setattr(noise, "sigma_for", watched)
    result = private(clinics, secure=True, attack="nan", options={"secure.colluders": colluders})
    assert drawn == {(0.02, before), (0.225, before), (0.225, after), (0.04, after)}
    assert shares(result) == {"set-up": (1, 0.02), "training": (4, 0.9), "calibration": (2, 0.08)}
    assert result.metrics["cost"]["rounds"] == 3
    assert any("after 3 of 4 rounds" in note for note in result.metrics["notes"])


@pytest.mark.parametrize(("voids", "rounds"), [([2], 3), ([6], 3), ([7], 4), ([8], 4), ([7, 8], None)])
def test_a_clinic_that_fails_at_any_exchange_never_makes_the_others_overspend(
    clinics, sent, monkeypatch, voids, rounds
):
    round_trip, leavers = Exchange._round_trip, dict(zip(clinics.clinics, voids, strict=False))

    def failing(exchange, payload, *address):
        spoiled = leavers.get(exchange.client_id) == exchange.used
        return round_trip(exchange, payload | {MASKED: "!"} if spoiled else payload, *address)

    monkeypatch.setattr(Exchange, "_round_trip", failing)
    if rounds is None:
        with pytest.raises(RunError, match="left out of the secure sum|no exchange of calibration succeeded"):
            private(clinics, secure=True)
        assert sum(MASKED in payload for payload in sent["clinic_005"]) == 7
        return
    result = private(clinics, secure=True)
    assert (result.metrics["cost"]["rounds"], list(result.run.failures)) == (rounds, list(leavers))
    assert sum(share for _, share in shares(result).values()) <= 1 + 1e-12


@pytest.mark.parametrize("model", ["logistic", "mlp"])
def test_a_teams_task_is_learned_nearly_as_well_as_without_noise(model, tmp_path):
    task = Task([Number("age", centre=55, unit=10), Number("dose"), Category("sex", ["f", "m"])], "ill", patient="id")
    table, random = task.made_up(12_000), np.random.default_rng(0)
    table["age"], table["dose"] = random.normal(60, 10, len(table)), random.normal(0, 1, len(table))
    table["ill"] = random.logistic(size=len(table)) < (table["age"] - 60) / 10 - table["dose"] - 1
    federation = partition(load(table, task=task), 3, "size-skew")
    result = simulate(federation, model, epsilon=3, secure=True, baselines=False)
    exact = simulate(result.federation, "logistic-exact", baselines=False).metrics["federated"]
    assert result.metrics["federated"]["auroc"] > exact["auroc"] - 0.01 > 0.75
    assert result.metrics["federated"]["brier"] < exact["brier"] + 0.005
    assert result.metrics["federated"]["f1"] > exact["f1"] - 0.05
    reopened = Model.load(result.model.save(tmp_path))
    np.testing.assert_allclose(reopened.probabilities(result.federation.test), result.scored.probabilities, atol=1e-6)


def test_logistic_regression_keeps_its_accuracy_on_the_real_data(real):
    """The floor is some five deviations of the noise under the mean. benchmarks/epsilon.py has the targets."""
    figures = simulate(partition(real, 5), epsilon=1, secure=True, baselines=False).metrics["federated"]
    assert figures["auroc"] > 0.65
    assert figures["brier"] < 0.097


def others_rows(rows):
    return {"rank": rows["num_medications"].rank()}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        *(({"model": name}, "nothing bounds") for name in ("svm", "logistic-exact", "forest", "boosting")),
        *(({"aggregator": name}, "can only be added up") for name in ("median", "fedavg", lambda u, w: u[0])),
        *(({"epsilon": value}, "epsilon: must be a number") for value in (0, -1, np.nan, np.inf, True, "1")),
        *(({"delta": value}, "delta: must be a number") for value in (0, 1, np.nan)),
        ({"epsilon": None, "delta": 1e-5}, "give epsilon too"),
        ({"attack": "inflate-samples"}, "choose the attack from"),
    ],
)
def test_what_has_no_guarantee_is_refused_before_anything_is_sent(clinics, sent, settings, reason):
    with pytest.raises(InputError, match=reason):
        private(clinics, **settings)
    assert not sent


def test_rows_that_cannot_be_bounded_by_patient_are_refused(frame, clinics, sent):
    ranked = load(frame[:300], task=US130.adding(Number("rank"), derive=others_rows))
    with pytest.raises(InputError, match="rank changes when other rows are removed"):
        private(partition(ranked, 2))
    leaking = {name: replace(rows, leaks=("late",)) for name, rows in clinics.clinics.items()}
    with pytest.raises(InputError, match="late changes when other rows are removed"):
        private(replace(clinics, clinics=leaking))
    with pytest.raises(InputError, match="has no patient_nbr"):
        private(partition(load(frame[:300].drop(columns="patient_nbr")), 2))
    assert not sent


def test_a_clinic_that_finds_a_leak_in_its_own_rows_sends_no_total(clinics, sent):
    cohorts = clinics.clinics | {"clinic_005": replace(clinics.clinics["clinic_005"], leaks=("late",))}
    run = federate(cohorts, plan_for("logistic", rounds=1, epsilon=1))
    assert "late changes when other rows are removed" in run.failures["clinic_005"]
    assert [name for name, payloads in sent.items() if not any("sums" in one for one in payloads)] == ["clinic_005"]


def test_a_clinic_keeps_its_own_epsilon_whatever_the_majority_has(clinics, sent):
    def work(epsilon, rows):
        plan = plan_for("logistic", rounds=1 if epsilon else 3, epsilon=epsilon)
        return lambda app: app.take_part(Clinic(lambda: plan, lambda: (rows, rows.take(slice(0)))))

    for majority in (None, 8):
        works = {
            name: work(epsilon, clinics.test) for name, epsilon in zip("abc", (majority, majority, 1), strict=True)
        }
        outcomes, _ = run_clinics(works, every_aggregator({}), 5, Event())
        assert "epsilon is 1.0 here" in outcomes["c"].cause
        assert not any(payload.keys() & {"sums", "n_samples"} for payload in sent["c"])


def test_too_few_patients_bring_a_warning_before_training(clinics, sent):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with pytest.raises(UserWarning, match=r"too few patients for epsilon 1\. It takes about 21,000"):
            private(clinics)
        assert not sent
        assert not any("too few" in note for note in private(clinics, epsilon=100).metrics["notes"])


def test_the_report_says_which_patients_have_a_weaker_guarantee(clinics):
    rows = clinics.clinics["clinic_001"]
    result = private(replace(clinics, clinics={"a": rows, "b": rows}), rounds=1)
    shared = result.metrics["privacy"]["shared_patients"]
    assert (shared["patients"], shared["most_clinics"]) == (len(set(rows.patients)), 2)
    assert 2 < shared["epsilon"] < 2.2
    assert "have rows at several clinics" in repr(result)
    unnamed = private(partition(us130_app.load("synthetic", rows=60, task=Task([Number("x")], "y")), 2), rounds=1)
    assert unnamed.metrics["privacy"]["unit"] == "row"
    assert "names no patient column" in repr(unnamed)
    assert "too few patients" in repr(unnamed)


def test_the_commands_state_the_guarantee_its_limits_and_its_cost(us130, frame, tmp_path, no_plots):
    frame[:1500].to_csv("rows.csv", index=False)
    common = ("--data", "rows.csv", "--clinics", 3, "--rounds", 2, "--epsilon", 2, "--delta", 1e-7)
    code, out, _ = us130("run", *common, "--secure", "--out", "run")
    assert code == 0
    assert out.index("too few patients") < out.index("AUROC") < out.index("epsilon 2 and delta 1e-07")
    assert out.count("too few patients for epsilon") == 1
    privacy = json.loads((tmp_path / "run/metrics.json").read_text())["privacy"]
    assert [privacy[name] for name in ("secure", "epsilon", "delta", "unit")] == [True, 2, 1e-7, "patient"]
    plain = simulate(partition(load("rows.csv"), 3).made_privately(), baselines=False).metrics["federated"]["auroc"]
    assert privacy["cost"]["auroc"]["without"] == pytest.approx(plain, abs=1e-4)
    page = (tmp_path / "run/report.html").read_text()
    assert all(text in page for text in ("at most 7.39", "outside the guarantee", f"against {plain:.4f}"))
    assert "no patient has a guarantee" not in page
    code, out, _ = us130("compare", *common, "--models", "logistic", "--out", "both")
    assert (code, "epsilon 2 and delta 1e-07" in out) == (0, True)
    code, _, error = us130("compare", *common, "--models", "logistic,forest")
    assert code != 0
    assert "forest cannot be trained under epsilon" in " ".join(error.split())
