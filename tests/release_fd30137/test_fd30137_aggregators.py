"""Programs that write an aggregator of their own, or use the aggregators in an app of their own."""

from dataclasses import dataclass

import fd30137_team as team
import numpy as np
import pytest
from fd30137_support import Prevalence

import aggregators
from aggregators import Aggregator, DenseAggregator, Optimizer, Options, Outcome, Payload, Round, Rule, Weighting
from aggregators.testing import check_aggregator
from clients import InputError, RunError, Session
from us130_app import run_local

# isort: split
from pyfedappwrap.engine.config.system_config import system_settings
from pyfedappwrap.engine.federated import FLNetLocalParticipantConfigDTO, FLNetLocalTestConfigDTO
from pyfedappwrap.engine.tests.federated.runner import LocalFederatedRunner
from pyfedappwrap.learning.federated import BaseFederatedApp
from pyfedappwrap.learning.run_runfig import AppConfig, AppOutputConfig, NoInputConfig

SIZES = {"east": 100, "north": 400, "south": 900}
VECTORS = {"east": [1.0, -2.0], "north": [3.0, 0.5], "south": [8.0, 4.0]}
SHARES = np.array([100, 400, 900]) / 1400
MATRIX = np.array(list(VECTORS.values()))
plain_and_secure = pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])


def payloads(field="vector", **more):
    return [{"client_id": name, "n_samples": SIZES[name], field: VECTORS[name], **more} for name in SIZES]


def test_a_rule_gets_its_context_and_explains_itself():
    seen = []

    def rule(updates, weights, context):
        context.state["calls"] = context.state.get("calls", 0) + 1
        rows = zip(context.client_ids, context.sizes, context.signals["age"], weights, updates.tolist(), strict=True)
        seen.append((context.round, context.state["calls"], context.options["gain"], sorted(rows)))
        context.explain(np.full(3, 1 / 3), "all alike", twice=2 * context.signals["age"])
        context.note("a remark")
        return context.options["gain"] * updates.mean(axis=0)

    aggregator = DenseAggregator(rule=rule, signals=("age",), rule_options={"gain": 1.0}, robust=False)
    silent = {"client_id": "west", "n_samples": 50, "vector": [9.0, 9.0], "options": {"gain": 2}}
    for number in (1, 2):
        reply = aggregator.aggregate([*payloads(age=60, round=number, options={"gain": 2}), silent], 4)
        rows = [(name, size, 60, pytest.approx(size / 1400), VECTORS[name]) for name, size in SIZES.items()]
        assert seen[-1] == (number, number, 2, rows)
    assert reply["vector"] == pytest.approx(2 * MATRIX.mean(axis=0))
    report = reply["report"]
    assert [line["accepted"] for line in report["clients"]] == [True, True, True, False]
    assert (report["clients"][0]["weight"], report["clients"][0]["signals"]["twice"]) == pytest.approx((1 / 3, 120))
    assert "all alike" in report["weighting"]
    assert any("a remark" in note for note in report["notes"])


def test_a_weighting_a_rule_and_an_optimizer_of_ones_own_combine():
    class ByRoot(Weighting):
        def weigh(self, weights, context):
            return weights**0.5

    class Shifted(Rule):
        shift: float = 0.0

        def combine(self, updates, weights, context):
            return weights @ updates + self.shift

    class Damped(Optimizer):
        lr: float = 0.01

        def step(self, xp, update, moments, count):
            return self.lr * xp.sqrt(update) / count, ()

    aggregator = DenseAggregator(weighting=ByRoot(), rule=Shifted(shift=1), optimizer=Damped(lr=0.5))
    aggregator.aggregate(payloads("delta", base_state=[10.0, 20.0]), 3)
    step = 0.5 * np.sqrt(np.array([1, 2, 3]) / 6 @ MATRIX + 1)
    assert aggregator.aggregate(payloads("delta"), 3)["state_dict"] == pytest.approx([10, 20] + 1.5 * step)


class Counts(Payload):
    counts: np.ndarray


class Fading(Options):
    keep: float = 0.5


class Peak(Aggregator):
    schema, option_kinds, needs_state = Counts, (Fading,), True

    def combine(self, this):
        assert isinstance(this, Round)
        earlier = 0 if this.state is None else this.settings[Fading].keep * this.state
        peak = np.maximum(earlier, np.max([payload.counts for payload in this.payloads], axis=0))
        return Outcome({"peak": peak}, "none: the largest count wins", state=peak)


def test_an_aggregator_has_its_own_payload_options_and_state():
    peak = Peak(keep=0.25)
    assert peak.aggregate([{"counts": [1, 40]}, {"counts": [4, 2]}, {"counts": [99, np.nan]}])["peak"] == [4, 40]
    assert peak.aggregate([{"counts": [3, 0]}, {"counts": [2, 1]}])["peak"] == [3, 10]


def test_a_sum_aggregator_checks_each_clinic():
    sent = [{"sums": {"cases": cases, "rows": rows}} for cases, rows in [(10, 100), (50, 300), (9, 5)]]
    reply = Prevalence().aggregate(sent, 3)
    assert reply["prevalence"] == pytest.approx(0.15)
    assert "between 0 and rows" in reply["report"]["clients"][2]["reason"]


def test_the_check_takes_payloads_of_ones_own():
    assert check_aggregator(Peak, payloads=[{"counts": [n, 9 - n]} for n in range(8)], examples=1).passed


@plain_and_secure
def test_a_session_exchanges_arrays(secure):
    def work(session, name):
        assert isinstance(session, Session)
        assert (session.client_id, session.clients, session.exchanges_left) == (name, 3, 6)
        assert bool(session.fingerprint) == secure
        total = session.send("sum", {"sums": {"rows": SIZES[name], "x": np.array(VECTORS[name])}})["sums"]
        own = session.send("own", {"sums": {"cases": 70, "rows": SIZES[name]}})
        reply = session.send("mean", {"n_samples": SIZES[name], "vector": np.array(VECTORS[name])})
        assert (reply.accepted, reply.rejection, reply.options["rule"]) == (True, None, "mean")
        assert reply.weight == (None if secure else round(SIZES[name] / 1400, 2))
        assert len(reply["report"]["clients"]) == 3
        return [total["rows"], *total["x"], own["prevalence"], *reply["vector"].tolist()]

    inbox, names = [], {name: name for name in SIZES}
    results = run_local(work, names, {"own": Prevalence()}, exchanges=7, secure=secure, on_payloads=inbox.append)
    assert results == dict.fromkeys(SIZES, pytest.approx([1400, 12, 2.5, 0.15, *SHARES @ MATRIX]))
    assert [("masked_words" in payload, "sums" in payload) for payload in inbox[1]] == [(secure, not secure)] * 3


@plain_and_secure
def test_the_others_go_on_when_a_clinic_raises(secure):
    def work(session, events):
        if events is None:
            raise RuntimeError("the power went out")
        return session.send("sum", {"sums": {"events": events}})["sums"]["events"]

    with pytest.warns(Warning, match="the power went out"):
        results = run_local(work, [1, None, 20, 300, 4000], secure=secure, colluders=2 if secure else 1)
    assert results == {f"clinic_00{number}": 4321 for number in (1, 3, 4, 5)}


def test_a_bare_rule_is_registered_and_a_bad_payload_is_told_why():
    def work(session, vector):
        reply = session.send("midhinge", {"n_samples": 10, "vector": vector})
        return reply.accepted, bool(reply.rejection), reply["vector"].tolist()

    results = run_local(work, [[0.0], [4.0], [12.0], [1.0, 2.0]], {"midhinge": team.midhinge})
    assert list(results.values()) == [(True, False, [5])] * 3 + [(False, True, [5])]


def test_errors_keep_their_kinds():
    with pytest.raises(InputError):
        run_local(lambda session, data: None, [1, 2], secure=True)
    with pytest.raises(RunError):
        run_local(lambda session, data: session.send("nonesuch", {"vector": [data]}), [1, 2])
    with pytest.raises(aggregators.AggregationError):
        DenseAggregator(rule=lambda updates, weights: updates).aggregate(payloads(), 3)


APP_YML = """
config: {hyperparams: [], input: [], output: []}
info: {name: own, slug: own, type: ANALYSIS, sourceUrl: null, shortDescription: own, longDescription: null}
"""


@dataclass
class Config(AppConfig):
    federated_rounds: int = 4


@plain_and_secure
def test_a_session_with_a_mod_runs_inside_an_app_on_the_sdk(secure, tmp_path, monkeypatch):
    found, own = {}, {"own": Prevalence()}

    def doubled(message, send):
        return send(message | {"sums": message["sums"] | {"cases": 2 * message["sums"]["cases"]}})

    class App(BaseFederatedApp[Config, NoInputConfig, AppOutputConfig]):
        def run_train(self, data):
            with Session(self, mods=[doubled], secure=secure, aggregators=own) as session:
                reply = session.send("own", {"sums": {"cases": 35, "rows": SIZES[session.client_id]}})
            found[session.client_id] = reply["prevalence"]
            return AppOutputConfig()

        run_prediction = _save = _load = send_output = lambda *arguments: None

    (tmp_path / "app.yml").write_text(APP_YML)
    monkeypatch.setattr(system_settings, "config_settings_path", str(tmp_path / "app.yml"))
    monkeypatch.setattr(system_settings, "read_me_path", "tool/README.md")
    roles = zip(SIZES, ["AGGREGATOR", "CLIENT", "CLIENT"], strict=True)
    members = [FLNetLocalParticipantConfigDTO(participant_id=n, role=role, base_dir=tmp_path) for n, role in roles]
    runner = LocalFederatedRunner(FLNetLocalTestConfigDTO(participants=members, timeout=120, max_polls=10**9))
    aggregators.register_all(runner, own)
    runner.run({name: App() for name in SIZES})
    assert found == dict.fromkeys(SIZES, pytest.approx(0.15))
