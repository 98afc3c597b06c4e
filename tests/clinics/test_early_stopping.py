"""Early stopping: the losses are the validation patients', the best round is kept, and no test row has a say."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from aggregators.coordinator.stopping import EarlyStopping
from aggregators.payloads.validation import EARLY_STOPPING
from clients import InputError, Learner, Number, Predictor, Task
from clients.run.stopping import validation_rows
from clients.stage import Mods
from clients.tasks.cohort import Cohort
from tests.helpers import plan_for
from us130_app import compare, load, partition, simulate
from us130_app.runtime.federate import Fault, federate

NAMES = [f"x{number}" for number in range(4)]
TASK = Task([Number(name) for name in NAMES], "ill", patient="id", site="ward", split="part")
#: How far `Overshoots` leans on x0, whose true coefficient is 1, after each round.
SLOPES = [0.2, 0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0]


def ward_table(flip_test_rows=False):
    random, rows = np.random.default_rng(0), 3000
    table = pd.DataFrame(random.normal(size=(rows, len(NAMES))).round(2), columns=NAMES)
    table["id"] = np.arange(rows) // 2
    table["ward"] = np.repeat(random.choice(list("abcd"), rows // 2, p=[0.5, 0.25, 0.15, 0.1]), 2)
    table["part"] = np.where(table["id"] % 7 == 0, "test", "train")
    table["ill"] = (random.logistic(size=rows) < table["x0"]) ^ (flip_test_rows & (table["part"] == "test"))
    return table


@pytest.fixture(scope="module")
def wards():
    return partition(load(ward_table(), task=TASK))


def validation_of(clinics):
    return Cohort.joined([rows.take(validation_rows(rows)) for rows in clinics.values()])


class Leaning(Predictor):
    slope: np.ndarray

    def log_odds(self, cohort):
        return self.slope[0] * cohort.feature("x0")


class Overshoots(Learner):
    """A team's learner, which changes its predictor's array in place."""

    default_aggregator, families, predictor_kind, default_rounds = "sum", ("sums",), Leaning, len(SLOPES)

    def __init__(self, cohort, job):
        super().__init__(cohort, job)
        self.model, self.slopes = Leaning(slope=np.zeros(1)), iter(SLOPES)

    def payload(self):
        return {"sums": {"rows": len(self.cohort)}}

    def receive(self, reply):
        self.model.slope.flags.writeable = True
        self.model.slope[0], self.rows = next(self.slopes), reply["sums"]["rows"]

    def predictor(self):
        return self.model


@pytest.mark.parametrize("secure", [False, True])
def test_the_curve_is_the_pooled_loss_of_the_validation_rows_and_the_best_round_is_kept(wards, secure):
    learners = []
    plan = plan_for(Overshoots, task=TASK, patience=2, secure=secure)
    run = federate(wards.clinics, plan, on_round=lambda ended: learners.append(ended.learner))
    rows = validation_of(wards.readable)
    expected = [log_loss(rows.labels, 1 / (1 + np.exp(-slope * rows.feature("x0")))) for slope in SLOPES[:5]]
    assert list(run.record.validation.values()) == pytest.approx(expected, abs=1e-5)
    assert (run.record.best_round, run.model.predictor.slope[0], len(run.record.training)) == (3, 1.0, 6)
    assert learners[-1].rows == sum(map(len, wards.readable.values())) - len(rows)


def test_validation_keeps_a_patient_together_and_takes_its_share(wards):
    rows = Cohort.joined(list(wards.readable.values()))
    aside = validation_rows(rows)
    assert not set(rows.patients[aside]) & set(rows.patients[~aside])
    assert aside.mean() == pytest.approx(0.15, abs=0.03)


@pytest.mark.parametrize(
    ("model", "options", "rounds"),
    [
        ("mlp", {"client.lr": 0.05}, 30),
        ("boosting", {"learning_rate": 1.0, "parallel_trees": 1}, 120),
        ("svm", {"client.lr": 0.3}, 20),
    ],
)
def test_the_saved_model_is_that_of_the_best_round(wards, model, options, rounds):
    rows, scores = validation_of(wards.readable), {}

    def remember(ended):
        scores[ended.round] = ended.learner.predictor().scores(rows)

    run = federate(wards.clinics, plan_for(model, None, options, task=TASK, rounds=rounds, patience=2), None, remember)
    curve, best = run.record.validation, run.record.best_round
    assert best == min(curve, key=curve.get) < max(scores) < rounds
    np.testing.assert_allclose(run.model.predictor.scores(rows), scores[best], atol=1e-6)
    assert np.ptp(scores[best]) > 0
    assert np.abs(scores[best] - scores[max(scores)]).max() > 1e-3


def test_a_loss_that_is_still_falling_keeps_the_last_round(wards):
    run = federate(wards.clinics, plan_for(Overshoots, task=TASK, rounds=3, patience=1))
    assert (run.record.best_round, run.model.predictor.slope[0]) == (3, 1.0)
    assert "kept the last round" in run.notes[0]


def test_the_test_rows_outcomes_change_nothing(wards, tmp_path):
    flipped = partition(load(ward_table(flip_test_rows=True), task=TASK))
    one, other = (simulate(clinics, Overshoots, patience=2, baselines=False) for clinics in (wards, flipped))
    assert one.metrics["federated"]["auroc"] == pytest.approx(1 - other.metrics["federated"]["auroc"], abs=1e-3)
    assert (one.findings["validation"], one.model.to_json()) == (other.findings["validation"], other.model.to_json())
    one.save(tmp_path)
    assert json.loads((tmp_path / "metrics.json").read_text())["best_round"] == other.metrics["best_round"] == 3
    assert "kept the model of round 3" in one.methods()
    assert [axes.get_ylabel() for axes in one.plot().axes] == ["loss on\nvalidation patients", "AUROC on test rows"]


def test_without_patient_ids_the_test_rows_outcomes_still_deal_no_row():
    task = Task(TASK.features, "ill", split="part", ignore=["id", "ward"])
    one, other = (partition(load(ward_table(flipped), task=task), 3, folds=3) for flipped in (False, True))
    assert np.array_equal(validation_of(one.clinics).values, validation_of(other.clinics).values)
    assert np.array_equal(one.judged.rows.values, other.judged.rows.values)


@pytest.mark.parametrize("forged", [{"change": 1e9}, {"loss": -1.0}, {"patience": 1}, {"rows": "many"}])
def test_one_liar_does_not_stop_a_robust_run(wards, forged):
    def lie(message, send):
        return send(message | ({EARLY_STOPPING: message[EARLY_STOPPING] | forged} if EARLY_STOPPING in message else {}))

    plan = plan_for("logistic", "median", {"client.lr": 0.003}, task=TASK, rounds=4, patience=2)
    run = federate(wards.clinics, plan, {"a": Fault(mods=Mods(training=[lie]))})
    assert (run.record.best_round, list(run.record.validation), run.failures) == (4, [1, 2, 3], {})


def test_a_malformed_loss_leaves_the_payload_whole():
    assert EarlyStopping().collect([{"client_id": "a", "vector": [1], EARLY_STOPPING: 7}]) == [
        {"client_id": "a", "vector": [1]}
    ]


def test_under_secure_no_loss_travels_in_the_clear(wards, monkeypatch):
    from aggregators.coordinator.coordinator import Coordinator

    seen, aggregate = [], Coordinator.aggregate
    monkeypatch.setattr(Coordinator, "aggregate", lambda *given: seen.append(repr(given[1:])) or aggregate(*given))
    for secure in (False, True):
        seen.clear()
        federate(wards.clinics, plan_for(Overshoots, task=TASK, rounds=2, patience=1, secure=secure))
        assert ("'loss':" in "".join(seen)) != secure


def test_the_baselines_stop_early_too(wards):
    result = simulate(wards, Overshoots, patience=1)
    np.testing.assert_allclose(result.baselines.pooled.probabilities, result.scored.probabilities, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("forest", {"patience": 2}, "single round"),
        ("logistic", {"patience": 2, "epsilon": 1}, "without noise"),
        ("logistic", {"patience": 0}, "at least 1"),
    ],
)
def test_what_cannot_stop_is_refused(wards, model, settings, cause):
    for entry in (simulate, compare):
        with pytest.raises(InputError, match=cause):
            entry(wards, model, **settings)
