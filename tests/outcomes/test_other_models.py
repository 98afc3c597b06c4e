"""The averaged models, boosting and a team's own, on outcomes that are not yes or no; and what is refused."""

import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression

import aggregators
from clients import InputError, Learner, Number, Predictor, Rate, RunError
from clients.learners.catalogue import LEARNERS
from clients.run.aggregating import fitting_aggregators
from tests.helpers import plan_for
from tests.outcomes.rows import task_of
from us130_app import load, partition, simulate
from us130_app.runtime.federate import federate

MEASURED = ["continuous", "count"]


@pytest.fixture(scope="module")
def wards(hospitals):
    return {kind: partition(load(hospitals, task=task_of(kind))) for kind in (*MEASURED, "survival")}


def lead(clinics, model, aggregator=None, options=None, **settings):
    """On the training rows, where the exact fit is the best linear one."""
    task, rows = clinics.dataset.task, clinics.dataset.cohort
    run = federate(clinics.clinics, plan_for(model, aggregator, options, task=task, **settings))
    assert not run.failures
    return task.target.lead(run.model.predictions(rows), rows.at(rows.sites).outcomes)


@pytest.fixture(scope="module")
def exact(wards):
    return {kind: lead(clinics, "exact") for kind, clinics in wards.items()}


@pytest.mark.parametrize("model", ["linear", "mlp"])
@pytest.mark.parametrize("kind", MEASURED)
def test_an_averaged_model_comes_close_to_the_exact_one(wards, exact, kind, model):
    assert exact[kind] > 0.15
    assert lead(wards[kind], model, rounds=6) > exact[kind] - 0.03


def test_linear_trains_with_every_aggregator_that_logistic_does(hospitals, exact):
    clinics = partition(load(hospitals, task=task_of("count")), 7, "iid")
    names = fitting_aggregators(LEARNERS["logistic"])
    assert {"fedcrf", "scaffold", "qfedavg", "bulyan"} <= set(names)
    rounds = {name: 25 if "gradient" in aggregators.create(name).contract({}).families[:1] else 3 for name in names}
    rounds |= dict.fromkeys(["fedavgm", "fedadam", "fedyogi"], 6)  # their momentum overshoots at first
    found = {name: lead(clinics, "linear", name, {"client.steps": 20}, rounds=rounds[name]) for name in names}
    assert {name: value for name, value in found.items() if value < exact["count"] / 2} == {}


def test_a_robust_rule_is_not_undone_by_the_last_stage(hospitals, exact):
    clinics = partition(load(hospitals, task=task_of("continuous")), 5, "iid")
    attacked = {"attack": "sign-flip", "rounds": 4, "baselines": False}
    figures = [simulate(clinics, "linear", rule, **attacked).metrics["federated"]["r2"] for rule in ("mean", "median")]
    assert figures[0] < 0 < exact["continuous"] / 2 < figures[1]


@pytest.mark.parametrize(("kind", "loss"), [("continuous", "squared_error"), ("count", "poisson")])
def test_boosting_is_the_same_on_every_partition_and_as_good_as_scikit_learns(hospitals, kind, loss):
    task = task_of(kind, **({"exposure": None, "unit": None} if kind == "count" else {}))
    dataset = load(hospitals, task=task)
    deals = [(partition(dataset), False), (partition(dataset, 3, "size-skew"), True)]
    one, other = (federate(own.clinics, plan_for("boosting", task=task, secure=secure)).model for own, secure in deals)
    assert one.to_json() == other.to_json()
    test, train = deals[0][0].test, dataset.cohort.take(~np.isin(dataset.cohort.patients, deals[0][0].test.patients))
    theirs = HistGradientBoostingRegressor(loss=loss, max_depth=3, max_iter=50).fit(train.values, train.labels)
    ours, oracle = (
        task.target.lead(predicted, test.outcomes) for predicted in (one.predictions(test), theirs.predict(test.values))
    )
    assert ours > oracle - 0.02 > 0


def test_boosting_finds_a_hazard_that_is_high_at_both_ends(hospitals):
    random = np.random.default_rng(0)
    days = np.ceil(random.exponential(400 * np.exp(-0.8 * np.abs(hospitals.age - 60) / 10)))
    clinics = partition(load(hospitals.assign(days=days.clip(max=600), died=days <= 600), task=task_of("survival")))
    results = [simulate(clinics, model, baselines=False, rounds=24) for model in ("exact", "boosting")]
    linear, boosted = (result.metrics["federated"] for result in results)
    assert linear["concordance"] < 0.55 < 0.58 < boosted["concordance"]
    assert boosted["observed_expected"] == pytest.approx(1, abs=0.1)
    reference = results[1].model.predict(hospitals.head(1).assign(age=60, sex="f", dose=2))
    assert reference["hazard_ratio"].item() == pytest.approx(1)


@pytest.mark.parametrize(("kind", "model"), [("survival", "boosting"), ("count", "linear"), ("survival", "exact")])
def test_early_stopping_watches_the_outcomes_own_loss(wards, kind, model):
    result = simulate(wards[kind], model, patience=2, baselines=False, rounds=12)
    losses = {point["round"]: point["loss"] for point in result.findings["validation"]}
    assert min(losses.values()) > 0
    assert result.metrics["best_round"] in (min(losses, key=losses.get), result.cost()["rounds"])


@pytest.mark.parametrize("offset", [-2000, 2000])
def test_a_number_far_from_its_centre_gives_no_wrong_baseline(hospitals, offset):
    task = task_of("survival").without("age").adding(Number("age", centre=offset, unit=10))
    with pytest.raises(RunError, match="give each number a centre near its values"):
        simulate(partition(load(hospitals, task=task)), "exact", baselines=False)


class Flat(Predictor):
    score: float

    def log_odds(self, cohort):
        return np.full(len(cohort), self.score)


class OneRate(Learner):
    default_aggregator, families, predictor_kind, default_rounds = "sum", ("sums",), Flat, 1

    def payload(self):
        return {"sums": {"visits": self.cohort.labels.sum(), "years": self.cohort.times.sum()}}

    def receive(self, reply):
        self.rate = reply["sums"]["visits"] / reply["sums"]["years"]

    def predictor(self):
        return Flat(score=np.log(self.rate / self.cohort.task.centre))


def test_a_teams_learner_and_network_predict_a_count(wards, exact):
    clinics = wards["count"]
    model = simulate(clinics, OneRate, baselines=False).model
    predicted, observed = (
        sum(of(rows).sum() for rows in clinics.readable.values())
        for of in (model.predictions, lambda rows: rows.labels)
    )
    assert predicted == pytest.approx(observed)
    assert lead(clinics, lambda n_inputs: torch.nn.Linear(n_inputs, 1), rounds=6) > exact["count"] - 0.03


@pytest.mark.parametrize(
    ("kind", "model", "settings", "cause"),
    [
        ("continuous", "svm", {}, "svm cannot predict a continuous outcome; choose from linear, mlp, exact, boosting"),
        ("count", "forest", {}, "forest cannot predict a count"),
        ("count", LogisticRegression(), {}, "cannot predict a count"),
        ("survival", "mlp", {}, "mlp cannot predict a time to an event; choose from exact, boosting"),
        ("survival", OneRate, {}, "OneRate cannot predict a time to an event"),
        ("count", "linear", {"epsilon": 1}, "epsilon: works only for a yes-or-no outcome"),
        ("survival", "exact", {"policy": {"min_cell": 10}}, "min_cell: works only for a yes-or-no outcome"),
        ("survival", "exact", {"options": {"site_effects": False}}, "always has its own baseline"),
        ("count", "exact", {"options": {"least_squares": True}}, "follows from the task"),
        ("count", "boosting", {"options": {"gradient_bound": 1}}, "follows from the task"),
        ("survival", "exact", {"options": {"screen": "drop"}}, "screen: its vote is made for a yes-or-no outcome"),
        ("count", "linear", {"attack": "label-flip"}, "yes-or-no"),
    ],
)
def test_what_does_not_fit_is_refused_before_training(wards, kind, model, settings, cause, monkeypatch):
    monkeypatch.delattr("us130_app.simulation.training.federate")
    with pytest.raises(InputError, match=cause):
        simulate(wards[kind], model, **settings)


@pytest.mark.parametrize(("model", "factor"), [("linear", 1), ("boosting", 1), ("exact", 1000)])
def test_an_outcome_that_is_too_far_from_its_centre_is_refused(hospitals, model, factor):
    clinics = partition(
        load(hospitals.assign(weight=factor * hospitals.weight), task=task_of("continuous", centre=None, unit=None))
    )
    with pytest.raises(RunError, match="give the task a centre"):
        simulate(clinics, model, baselines=False)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("survival", {"time": None}, "needs the column of its times"),
        ("survival", {"horizon": 0}, "horizon must be above 0"),
        ("continuous", {"time": "days"}, "a continuous outcome has no time"),
        ("binary", {"centre": 3}, "a yes-or-no outcome has no centre"),
        ("count", {"centre": -1}, "must be above 0"),
        ("count", {"unit": "big"}, "unit must be a number"),
        ("count", {"exposure": "age"}, "age is both the exposure and a feature"),
    ],
)
def test_a_task_with_a_key_that_does_not_fit_is_refused(kind, changes, cause):
    with pytest.raises(InputError, match=cause):
        task_of(kind, **changes)


def test_a_rate_needs_a_yes_or_no_outcome():
    with pytest.raises(InputError, match="needs a yes-or-no outcome"):
        task_of("count").adding(Rate("ward"))


@pytest.mark.parametrize(
    ("kind", "column", "cell", "cause"),
    [
        ("count", "visits", -3, "row 9, column visits: '-3' is a negative count"),
        ("count", "visits", 2.5, "row 9, column visits: '2.5' is not a whole number"),
        ("count", "years", 0, "row 9, column years: '0' is not above 0"),
        ("survival", "days", 0, "row 9, column days: '0' is not above 0"),
        ("survival", "days", -4, "row 9, column days: '-4' is not above 0"),
        ("survival", "days", None, "row 9: has an event, but no time in column days"),
        ("continuous", "weight", "yes", "row 9, column weight: 'yes' is not a number"),
    ],
)
def test_an_impossible_outcome_is_refused_with_its_row(hospitals, kind, column, cell, cause):
    table = hospitals.head(20).assign(died=1).astype(object)
    table.loc[7, column] = cell
    with pytest.raises(InputError, match=cause):
        load(table, task=task_of(kind))


def test_a_thousand_days_are_not_read_as_one_in_a_file_with_decimal_commas(hospitals, tmp_path):
    rows = hospitals.head(50).assign(days=["1.010", *["300"] * 49])
    rows.to_csv(tmp_path / "rows.csv", sep=";", decimal=",", index=False)
    with pytest.raises(InputError, match="row 2, column days: .* thousands separator"):
        load(tmp_path / "rows.csv", task=task_of("survival", decimal="."))


def test_rows_without_an_outcome_are_left_out_and_counted(hospitals):
    table = hospitals.head(20).astype(object)
    table.loc[:1, "visits"], table.loc[2, "visits"], table.loc[5, "years"] = None, -9, None
    assert load(table, task=task_of("count", missing=[-9])).left_out == {"no label": 3, "an empty years": 1}


def test_a_horizon_that_nobody_reaches_is_refused(hospitals):
    with pytest.raises(InputError, match="no row is followed up to the horizon, days = 5000"):
        partition(load(hospitals, task=task_of("survival", horizon=5000)))


def test_a_count_is_predicted_for_each_rows_exposure(hospitals, wards):
    model, rows = simulate(wards["count"], "exact", baselines=False).model, hospitals.head(5)
    with pytest.warns(UserWarning, match="each prediction is for one unit"):
        rates = model.predict(rows.drop(columns="years"))["prediction"]
    np.testing.assert_allclose(model.predict(rows)["prediction"], rates * rows.years)
    with pytest.raises(InputError, match="no probability"):
        model.probabilities(rows)
