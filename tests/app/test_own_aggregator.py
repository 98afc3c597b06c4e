"""A team's aggregator, from a notebook to the commands."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss

from aggregators import Aggregator, DenseAggregator, Outcome, Payload
from clients import InputError, Model, RunError
from us130_app import partition, simulate

#: The manual's example, so that what teams copy is what is tested.
SOURCE = re.search(r"# my_rule.py\n(.*?)```", (Path(__file__).parents[2] / "docs/own-aggregator.md").read_text(), re.S)[
    1
]
exec(SOURCE, TEAM := {})


@pytest.fixture(scope="module")
def unequal(dataset):
    return partition(dataset, 4, "size-skew")


def run(clinics, aggregator, model="logistic", rounds=3, **more):
    return simulate(clinics, model, aggregator, rounds=rounds, baselines=False, **more)


def test_fair_weighs_by_the_global_models_loss_and_calibration_follows(unequal):
    result = run(unequal, TEAM["FAIR"], rounds=1, options={"q": 2})
    parts = unequal.readable.values()
    losses = np.array([log_loss(part.labels, np.full(len(part), 1 / (1 + np.exp(2)))) for part in parts])
    expected = np.array([len(part) for part in parts]) * losses**2
    np.testing.assert_allclose(result.weights().iloc[0], expected / expected.sum())
    assert [line["weight"] for line in result.rounds[-1]["report"]["clients"]] == pytest.approx(
        expected / expected.sum()
    )
    assert result.metrics["weighting"] == "by size, times loss to the power q"
    assert len(result.plot("weights").axes[0].patches) == 4


def test_a_rule_that_counts_clinics_equally_drops_none_from_calibration(unequal):
    def equal(updates, weights, context):
        context.explain(np.ones(len(updates)), "all count equally")
        return updates.mean(axis=0)

    result = run(unequal, DenseAggregator(rule=equal, robust=False))
    assert [line["weight"] for line in result.rounds[-1]["report"]["clients"]] == [0.25] * 4


@pytest.mark.parametrize("model", ["logistic", "svm"])
def test_the_weighted_mean_as_a_teams_rule_gives_the_model_of_mean(model, unequal):
    own = DenseAggregator(rule=lambda updates, weights: weights @ updates, robust=False)
    found, expected = (run(unequal, aggregator, model).model for aggregator in (own, "mean"))
    np.testing.assert_allclose(found.probabilities(unequal.test), expected.probabilities(unequal.test), atol=1e-7)
    assert dict(found.calibration) == pytest.approx(dict(expected.calibration), abs=1e-7)


class Momentum(DenseAggregator):
    """Keeps its state on the instance, as a program written before there was a context would."""

    def __init__(self):
        super().__init__(rule=self.rule)
        self.history = []

    def rule(self, updates, weights):
        self.history.append(weights @ updates)
        return np.mean(self.history, axis=0)


@pytest.mark.parametrize("own", [TEAM["FAIR"], Momentum()], ids=["context", "instance"])
def test_one_instance_simulated_twice_gives_one_model_and_is_untouched(own, unequal):
    assert run(unequal, own).model.to_json() == run(unequal, own).model.to_json()
    assert (own.receipt, getattr(own, "history", [])) == (None, [])


def test_a_teams_function_supplies_a_signal_and_an_unknown_one_is_refused(unequal):
    def events(rows, model):
        return rows.labels.sum() + 0 * model.scores(rows)[0]

    def rule(updates, weights, context):
        return weights @ updates

    (report,) = (
        line["report"] for line in run(unequal, DenseAggregator(rule=rule, signals=(events,)), rounds=1).rounds[1:2]
    )
    assert [line["signals"]["events"] for line in report["clients"]] == [
        p.labels.sum() for p in unequal.readable.values()
    ]
    with pytest.raises(InputError, match=r"List a function age\(rows, model\)"):
        run(unequal, DenseAggregator(rule=rule, signals=("age",)))
    with pytest.raises(RunError, match=r"ZeroDivisionError.*\(test_own_aggregator.py, line"):
        run(unequal, DenseAggregator(rule=rule, signals={"age": lambda rows, model: 1 / 0}))
    with pytest.raises(RunError, match="the signal age must be a number"):
        run(unequal, DenseAggregator(rule=rule, signals={"age": lambda rows, model: rows.labels}))


def test_our_learners_train_with_any_aggregator_of_vectors(unequal):
    class Vector(Payload):
        vector: np.ndarray

    class Middle(Aggregator):
        schema = Vector

        def combine(self, this):
            return Outcome({"vector": np.median([payload.vector for payload in this.payloads], axis=0)})

    found, expected = (run(unequal, aggregator).model.predictor.weights for aggregator in (Middle(), "median"))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.timeout(60)
def test_a_rule_that_raises_in_a_late_round_ends_the_run_with_its_line(unequal):
    def metrics(updates, weights, context):  # named like one of the run's own aggregators
        return updates[0] * (1 // (2 - context.round))

    with pytest.raises(RunError, match=r"round 2 .*ZeroDivisionError.*\(test_own_aggregator.py, line \d+\)"):
        run(unequal, metrics, rounds=5000)


@pytest.fixture
def team(us130, frame, tmp_path, monkeypatch, no_plots):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "ours", raising=False)
    others = "def median(updates, weights): return updates[0]\ndef make(): return FAIR\nNUMBER = 5\n"
    (tmp_path / "ours.py").write_text(SOURCE + others)
    frame.to_csv("rows.csv", index=False)
    return lambda command: us130(*command.split(), "--data", "rows.csv", "--rounds", 2, "--out", "out")


def test_run_takes_it_by_module_and_attribute_with_its_option(team, clinics, tmp_path):
    assert team("run --aggregator ours:FAIR --option q=2 --no-baselines")[0] == 0
    settings = json.loads((tmp_path / "out/settings.json").read_text())
    assert (settings["aggregator"], settings["options"]["q"]) == ("FAIR", 2)
    assert Model.load("out").to_json() == run(clinics, TEAM["FAIR"], rounds=2, options={"q": 2}).model.to_json()
    assert "by size, times loss to the power q" in (tmp_path / "out/report.html").read_text()


def test_compare_takes_an_instance_a_factory_and_a_rule_beside_ours(team, tmp_path):
    assert team("compare --models svm --clinics 3 --aggregators median,ours:median,ours:make --option q=3")[0] == 0
    runs = json.loads((tmp_path / "out/report.json").read_text())["runs"]
    assert [one["aggregator"] for one in runs] == ["median", "ours:median", "make"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --aggregator ours:NUMBER", "give an instance with an aggregate method"),
        ("run --aggregator ours:missing", "has no attribute 'missing'"),
        ("run --aggregator ours:FAIR --option q=high", "option q: must be a number"),
        ("compare --models forest --aggregators ours:FAIR", "forest cannot be trained with FAIR"),
    ],
)
def test_a_slip_is_refused_in_one_line(command, message, team):
    code, _, errors = team(command)
    assert (code, len(errors.splitlines()), message in errors) == (2, 1, True), errors
