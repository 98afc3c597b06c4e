"""`min_cell`, against what the coordinator has once it has subtracted its own part from each total."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import us130_app
from aggregators import unpack
from aggregators.kernels.boosting import ROWS
from aggregators.kernels.scores import CENTRES
from aggregators.sums.levels import RareLevelsAggregator
from aggregators.sums.rates import CodeRatesAggregator
from clients import Category, Cohort, InputError, Model, Number, Rate, RunError, Task
from clients.privacy.cells import ample_groups, pooled_risks
from clients.run.clinic import replay
from clients.run.exchange import Exchange
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from clients.run.stages import Evaluate
from clients.stage import Results, Site
from us130_app.runtime.federate import federate

STAGE = Category("stage", ["0", "1", "2", "3"], ordered=True)
DRUG = Category("drug", ["none", "usual", "rare", "a's own", "mostly a's", "one regular's"])
TASK = Task([Number("age", centre=55, unit=10), Number("stays", log=True), STAGE, DRUG], "died", patient="patient")


def plan(model="logistic-exact", task=TASK, secure=True, **options):
    return Plan.of(RunSpec(model=model, secure=secure, options={"min_cell": 10} | options), task)


@pytest.fixture
def others(monkeypatch):
    """By aggregator and exchange, the unmasked payloads of all clinics but the coordinator."""
    sent, send = {}, Exchange.send

    def listening(exchange, aggregator, message):
        if exchange.client_id != exchange.coordinator_id:
            sent.setdefault(aggregator, {}).setdefault(exchange.used, []).append(unpack(message))
        return send(exchange, aggregator, message)

    monkeypatch.setattr(Exchange, "send", listening)
    return sent


def total(others, aggregator, field, place=0):
    return sum(np.asarray(payload[field], float) for payload in list(others[aggregator].values())[place])


@pytest.fixture(scope="module")
def table():
    """Clinic a coordinates."""
    random, site = np.random.default_rng(0), np.repeat(list("abc"), [300, 150, 80])
    rows = pd.DataFrame(
        {"site": site, "patient": np.arange(530), "age": random.normal(55, 10, 530).round(), "stays": 0}
    )
    rows["stage"], rows["drug"] = (
        random.choice(["1", "2"], 530, p=[0.3, 0.7]),
        random.choice(DRUG.levels[:2], 530, p=[0.4, 0.6]),
    )
    rows.loc[[310, 311, 460], "stage"], rows.loc[[320, 470], "stage"] = "0", "3"
    rows.loc[[5, 330, 480], "drug"], rows.loc[10:40, "drug"] = "rare", "a's own"
    rows.loc[[*range(50, 100), 340], "drug"] = "mostly a's"
    rows.loc[350:370, ["drug", "patient"]], rows.loc[380, "stays"] = ["one regular's", 350], 1
    return rows.assign(died=(random.random(530) < 1 / (1 + np.exp((55 - rows["age"]) / 10))).astype(int))


@pytest.fixture(scope="module")
def wards(table):
    return {site: us130_app.load(rows, task=TASK).cohort for site, rows in table.groupby("site")}


@pytest.mark.parametrize("secure", [True, False])
def test_the_model_is_the_pooled_one_on_the_merged_levels(table, wards, secure, tmp_path):
    run = federate(wards, plan(secure=secure, l2=0))
    assert run.notes[0] == (
        "min_cell=10 merged levels, since some were rare. stays: left out; stage: 1 into 0 and 3 into 2; "
        "drug: rare, mostly a's, one regular's into usual"
    )
    drug = table["drug"].where(table["drug"].isin(["none", "a's own"]), "usual")
    design = np.column_stack([table["age"], table["stage"] >= "2", drug == "usual", drug == "a's own"])
    oracle = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10).fit(design, table["died"])
    model = Model.load(run.model.save(tmp_path))
    np.testing.assert_allclose(model.probabilities(table), oracle.predict_proba(design)[:, 1], atol=1e-6)

    odds = model.effects_and_caveat()[0].set_index("feature")
    assert odds["coefficient"]["stage: 2 (vs 0)"] == pytest.approx(oracle.coef_[0, 1], abs=1e-5)
    notes = odds["note"][["stage: 1 (vs 0)", "stage: 2 (vs 0)", "stays (per doubling of 1 + it)"]]
    assert notes.tolist() == ["counts as 0 under min_cell", "includes 3 under min_cell", "left out under min_cell"]
    why = model.explain(table.loc[[330]]).iloc[0]
    assert "drug = rare" in why["raises_risk"] + why["lowers_risk"]
    assert why["effect: drug"] == pytest.approx(oracle.coef_[0, 2], abs=1e-5)

    content = json.loads(model.to_json())
    content["merges"]["levels"]["drug"]["rare"] = "no such level"
    (tmp_path / "model.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match="is damaged.*no such levels"):
        Model.load(tmp_path)


def test_a_coordinator_without_rows_gets_the_same_merges(wards, monkeypatch):
    replies, of = [], Exchange.of

    def listening(app, exchanges):
        exchange = of(app, exchanges)
        if exchange.client_id == "b":
            exchange.on_reply = replies.append
        return exchange

    monkeypatch.setattr(Exchange, "of", listening)
    model = federate(wards, plan()).model
    assert replay(plan(), replies).to_json() == model.to_json()


@pytest.mark.parametrize(("min_cell", "leaks"), [(0, True), (10, False)])
def test_three_small_clinics_give_away_no_encounter_and_few_outcomes(dataset, others, min_cell, leaks):
    clinics = {
        name: dataset.cohort.take(slice(start, start + 100)) for name, start in zip("abc", (0, 100, 200), strict=True)
    }
    model = federate(clinics, plan(task=dataset.task, min_cell=min_cell)).model
    products = 4 * total(others, "logistic_newton", "hessian")
    lone = np.isclose(np.diag(products), 1) & np.isclose(products[0], 1)  # notebook 8 reads a row from each of these
    assert lone.any() == leaks
    positives, negatives = (total(others, "calibration", field) for field in ("positives", "negatives"))
    assert (positives + negatives).sum() == 200
    certain = (positives + negatives)[positives * negatives == 0].sum() / 200
    assert certain > 0.5 if leaks else certain == 0
    risks = model.probabilities(Cohort.joined([clinics["b"], clinics["c"]]))
    assert (positives + negatives) @ (1 / (1 + np.exp(-CENTRES))) / 200 == pytest.approx(risks.mean(), abs=0.005)


def test_no_bin_of_boosting_is_thin(wards, others):
    federate(wards, plan("boosting", n_trees=8))
    levels = range(1, len(others["boosting_histogram"]))
    rows = np.concatenate([total(others, "boosting_histogram", "histograms", at)[..., ROWS].ravel() for at in levels])
    assert len(levels) > 1
    assert rows[rows > 0].min() >= 10


def test_the_evaluation_that_leaves_has_no_thin_bin(dataset, model):
    rows, sent = dataset.cohort.take(slice(400)), []
    learner = SimpleNamespace(job=SimpleNamespace(total_rows=4000))
    reply = {"overall": {"suppressed": True}, "groups": {}}
    channel = SimpleNamespace(exchange=lambda purpose, name, turn: turn(lambda one: sent.append(one) or reply))
    Evaluate(secure=False).run(Site(rows, rows, min_cell=10), channel, Results(learner, model=model))
    (name, everyone), *more = sent[0]["groups"].items()
    counts = everyone["positives"].astype(int) + everyone["negatives"]
    assert (name, more, counts.sum()) == ("all", [], 400)
    assert counts[counts > 0].min() >= 10
    flagged = model.probabilities(rows) >= model.calibration.threshold
    assert everyone["true_positives"] == rows.labels[flagged].sum()
    sides = [side for one in sent[0]["confusion"].values() for side in (one["tp"] + one["fp"], one["fn"] + one["tn"])]
    assert min(filter(None, sides)) >= 10


def patients_in(rows, chosen):
    return len(set(rows.patients[chosen]))


@given(st.integers(0, 10**6), st.integers(30, 400), st.integers(2, 25), st.floats(0.02, 0.6))
def test_every_cell_of_a_clinic_is_empty_or_has_min_cell_patients(dataset, seed, size, min_cell, threshold):
    random = np.random.default_rng(seed)
    rows = dataset.cohort.take(np.argsort(dataset.cohort.patients)[(start := random.integers(3000)) : start + size])
    if len(set(rows.patients)) < min_cell:
        return
    pooled, flagged = pooled_risks(random.beta(1, 6, size), rows, threshold, min_cell, 5 * size)
    cells = [pooled == risk for risk in np.unique(pooled)] + [flagged, ~flagged]
    groups = ample_groups(rows, flagged, min_cell, 10)
    for feature in {name.partition(":")[0] for name in groups}:
        own = [inside for name, inside in groups.items() if name.startswith(feature)]
        cells += [inside & side for inside in [*own, ~np.any(own, axis=0)] for side in (flagged, ~flagged)]
    assert not [count for cell in cells if 0 < (count := patients_in(rows, cell)) < min_cell]


@pytest.mark.parametrize(("rare", "secure"), [(0.004, True), (0.0002, False)])
def test_rates_are_learned_from_no_thin_count(others, rare, secure):
    task, random = Task([Number("age"), Rate("code")], "died"), np.random.default_rng(0)
    codes = random.choice(
        ["risky", "safe", *(f"rare{n}" for n in range(50))], 900, p=[*[0.5 - 25 * rare] * 2, *[rare] * 50]
    )
    table = pd.DataFrame({"age": random.normal(size=900), "code": codes})
    cohort = us130_app.load(
        table.assign(died=random.random(900) < np.where(codes == "risky", 0.7, 0.2)), task=task
    ).cohort
    clinics = {"a": cohort.take(slice(500)), "b": cohort.take(slice(500, 875)), "c": cohort.take(slice(875, None))}
    risky, safe = federate(clinics, plan(task=task, secure=secure)).model.probabilities(
        pd.DataFrame({"age": 0, "code": ["risky", "safe"]})
    )
    assert risky - safe > 0.35
    rows = sum(payload["sums"]["rows"].astype(int) for payload in next(iter(others[CodeRatesAggregator.name].values())))
    assert rows[rows > 0].min() >= 10


@pytest.mark.parametrize(("lacking", "left_out"), [(3, ["dose"]), (897, ["dose"]), (0, None), (300, None)])
def test_an_indicator_marks_no_few_patients(lacking, left_out):
    task, random = Task([Number("age"), Number("dose", indicator=True)], "died"), np.random.default_rng(0)
    table = pd.DataFrame({"age": random.normal(size=900), "dose": random.normal(size=900), "died": [0, 1, 0] * 300})
    table.loc[900 - lacking :, "dose"] = np.nan
    cohort = us130_app.load(table, task=task).cohort
    clinics = {name: cohort.take(np.arange(900) // 2 % 3 == place) for place, name in enumerate("abc")}
    model = federate(clinics, plan(task=task)).model
    assert (model.merges and model.merges.numbers) == left_out
    assert model.effects_and_caveat()[0].note.str.contains("left out").sum() == (2 if left_out else 0)


def test_what_could_not_keep_to_min_cell_is_refused(wards, monkeypatch):
    for value in (-1, 2.5, True, "ten"):
        with pytest.raises(InputError, match="option min_cell: must be a whole number"):
            plan(min_cell=value)
    with pytest.raises(InputError, match="forest cannot keep to min_cell"):
        plan("forest", secure=False)
    run = federate(wards | {"d": wards["c"].take(slice(9))}, plan())
    assert "min_cell is 10, but this clinic has fewer training patients" in run.failures["d"]

    class Lax(RareLevelsAggregator):
        name = RareLevelsAggregator.name

        def __init__(self):
            super().__init__(min_cell=2)

    monkeypatch.setattr("clients.run.plan.RareLevelsAggregator", Lax)
    with pytest.raises(RunError, match="the coordinator has used a min_cell under 10"):
        federate(wards, plan())


def test_under_epsilon_no_level_is_counted(wards, wire):
    run = federate(wards, Plan.of(RunSpec(epsilon=1, rounds=1, options={"min_cell": 10}), TASK))
    assert {name for payload in wire.sent.values() for name in payload.get("sums", ())} == {
        "set-up",
        "training",
        "calibration",
    }
    assert "min_cell=10 merged nothing" in run.notes[0]
