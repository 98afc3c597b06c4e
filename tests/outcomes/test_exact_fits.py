"""The model `exact` against statsmodels, for each kind of outcome: plain and secure, with and without site effects."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from clients import US130, Category, Cohort, Model, Number, Task
from tests.helpers import plan_for
from tests.outcomes.rows import task_of
from tests.tasks.test_real_tables import path_of
from us130_app import load, partition, simulate
from us130_app.runtime.federate import federate


def by_site(dataset):
    rows = dataset.cohort
    return {site: rows.take(rows.sites == site) for site in np.unique(rows.sites)}


def fitted(clinics, task, site_effects=False, **settings):
    options = {"l2": 0} | ({"site_effects": True} if site_effects else {})
    run = federate(clinics, plan_for("exact", options=options, task=task, **settings))
    assert not run.failures
    assert not [line for exchange in run.exchanges for line in exchange["report"]["clients"] if line["reason"]]
    return run.model


def reference(rows, site_effects=False, **fit):
    """The pooled fit by statsmodels, and the columns that have rows. Their coefficients come first."""
    design, kind = rows.design().astype(float), rows.task.kind
    used = np.flatnonzero(design.any(axis=0))
    if kind == "survival":
        return sm.PHReg(rows.times, design[:, used], rows.labels, strata=rows.sites, ties="efron").fit(**fit), used
    intercepts = pd.get_dummies(rows.sites).to_numpy(float) if site_effects else np.ones((len(rows), 1))
    design = np.hstack([design[:, used], intercepts])
    if kind == "continuous":
        return sm.OLS(rows.labels, design).fit(**fit), used
    family = sm.families.Poisson() if kind == "count" else sm.families.Binomial()
    return sm.GLM(rows.labels, design, family, exposure=rows.times).fit(tol=1e-13, **fit), used


def assert_same(model, oracle, used, errors="standard_error"):
    found = model.predictor.effects_and_caveat(model.task)[0].iloc[used]
    np.testing.assert_allclose(found["coefficient"], oracle.params[: len(used)], rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(found[errors], oracle.bse[: len(used)], rtol=1e-6)


CASES = [(kind, effects) for kind in ("continuous", "count") for effects in (False, True)]
CASES += [("binary", True), ("survival", False)]


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize(("kind", "site_effects"), CASES)
def test_the_fit_is_the_pooled_one(hospitals, kind, site_effects, secure):
    dataset = load(hospitals, task=task_of(kind))
    model, rows = fitted(by_site(dataset), dataset.task, site_effects, secure=secure), dataset.cohort
    assert_same(model, *reference(rows, site_effects))
    if kind != "survival":
        clustered = {"cov_type": "cluster", "cov_kwds": {"groups": rows.patients, "use_correction": False}}
        assert_same(model, *reference(rows, site_effects, **clustered), errors="clustered_standard_error")
        # Under site effects a new clinic gets the intercept with which the predictions add up.
        assert model.predictions(rows).sum() == pytest.approx(rows.labels.sum(), rel=2e-3 if kind == "binary" else 1e-7)


def test_coxs_clustered_errors_are_the_sandwich(hospitals):
    """statsmodels' score residuals take no heed of Efron's ties, so these times have none."""
    untied = hospitals.assign(days=hospitals.days + np.arange(len(hospitals)) / 1000)
    dataset = load(untied, task=task_of("survival"))
    oracle, used = reference(dataset.cohort)
    design, rows = dataset.cohort.design().astype(float)[:, used], dataset.cohort
    hazards, residuals = np.exp(design @ oracle.params), np.zeros(design.shape)
    for event in np.flatnonzero(rows.labels):
        shares = hazards * (rows.sites == rows.sites[event]) * (rows.times >= rows.times[event])
        centred = design - shares @ design / shares.sum()
        residuals -= centred * shares[:, None] / shares.sum()
        residuals[event] += centred[event]
    influence = pd.DataFrame(residuals).groupby(rows.patients).sum().to_numpy() @ oracle.cov_params()
    found = fitted(by_site(dataset), dataset.task).predictor.odds_ratios(dataset.task).iloc[used]
    np.testing.assert_allclose(found["clustered_standard_error"], np.linalg.norm(influence, axis=0), rtol=1e-6)


@pytest.mark.parametrize(("kind", "factor"), [("continuous", 1e-7), ("continuous", 1), ("count", 60)])
def test_exact_needs_no_centre_or_unit(hospitals, kind, factor):
    table = hospitals.assign(weight=hospitals.weight * factor, visits=hospitals.visits * int(factor))
    dataset = load(table, task=task_of(kind, centre=None, unit=None))
    model, (oracle, used) = fitted(by_site(dataset), dataset.task), reference(dataset.cohort)
    found = model.predictor.odds_ratios(model.task).iloc[used]
    np.testing.assert_allclose(
        found[["coefficient", "standard_error"]].T, [oracle.params[:3], oracle.bse[:3]], rtol=1e-6
    )


@pytest.mark.parametrize("kind", ["binary", "count", "survival"])
def test_a_clinic_without_events_adds_nothing_under_site_effects(hospitals, kind):
    table = hospitals.copy()
    table.loc[table.hospital == "d", ["ill", "visits", "died"]] = 0
    dataset = load(table, task=task_of(kind))
    rows = dataset.cohort
    assert_same(fitted(by_site(dataset), dataset.task, True), *reference(rows.take(rows.sites != "d"), True))


@pytest.mark.parametrize("kind", ["continuous", "survival"])
def test_a_feature_of_the_hospital_itself_is_left_out_under_site_effects(hospitals, kind):
    table = hospitals.assign(beds=hospitals.hospital.map({"a": 310, "b": 127, "c": 853, "d": 41}))
    dataset = load(table, task=task_of(kind).adding(Number("beds", centre=200, unit=70)))
    effects = fitted(by_site(dataset), dataset.task, True).predictor.odds_ratios(dataset.task)
    assert effects["note"].iloc[-1] == "no rows, or collinear"
    assert effects["standard_error"].notna().sum() == 3


@pytest.mark.parametrize(("kind", "options"), [("continuous", {"site_effects": True}), ("survival", {})])
def test_the_pooled_baseline_has_the_same_strata(hospitals, kind, options):
    result = simulate(partition(load(hospitals, task=task_of(kind))), "exact", options=options)
    np.testing.assert_allclose(result.baselines.pooled.probabilities, result.scored.probabilities, rtol=1e-8)


def test_the_risk_at_the_horizon_is_close_to_breslows(hospitals, tmp_path):
    dataset = load(hospitals, task=task_of("survival"))
    rows, model = dataset.cohort, fitted(by_site(dataset), dataset.task)
    predicted = Model.load(model.save(tmp_path)).predict(rows)
    hazards = np.exp(rows.design() @ model.predictor.weights)
    baseline = sum(
        1 / hazards[rows.times >= time].sum() for time in rows.times[(rows.labels == 1) & (rows.times <= 300)]
    )
    np.testing.assert_allclose(predicted["hazard_ratio"], hazards, rtol=1e-6)
    np.testing.assert_allclose(predicted["risk"], 1 - np.exp(-baseline * hazards), atol=0.01)


def test_an_indicator_gives_rows_without_a_value_a_coefficient_of_their_own(hospitals):
    table = hospitals.assign(dose=hospitals.dose.where(hospitals.weight < 3600))
    task = replace(task_of("continuous").without("dose"), auxiliary=()).adding(Number("dose", centre=2, indicator=True))
    dataset = load(table, task=task)
    model = fitted(by_site(dataset), task)
    columns = [
        (table.age - 60) / 10,
        table.sex == "m",
        (table.dose - 2).fillna(0),
        table.dose.isna(),
        np.ones(len(table)),
    ]
    oracle = sm.OLS(table.weight, np.column_stack(columns).astype(float)).fit()
    assert task.column_names[-1] == "dose: not recorded (vs recorded)"
    np.testing.assert_allclose(model.predictions(dataset.cohort), oracle.fittedvalues, rtol=1e-6)


def _real(name):
    """A public table's complete rows under a task, and whether to fit site effects."""
    table = pd.read_csv(path_of(name))
    if name == "lung":
        features = [Number("age"), Number("sex"), Number("ph.ecog")]
        task = Task(features, "status", kind="survival", time="time", positive=[2], site="inst")
    elif name == "opt":
        features = [Category("Group", ["C", "T"]), Number("BL.PD.avg")]
        task = Task(features, "V5.PD.avg", kind="continuous", site="Clinic")
    else:
        features = [Number("age", centre=55, unit=10), Number("sex"), Number("fbs", indicator=True)]
        return load(table, task=Task(features, "disease", site="hospital")), True
    return load(table.dropna(subset=task.columns_read[:-1]), task=task), name == "opt"


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("name", ["lung", "opt", "heart"])
def test_real_hospitals(name, secure):
    dataset, site_effects = _real(name)
    model = fitted(by_site(dataset), dataset.task, site_effects, secure=secure)
    assert_same(model, *reference(dataset.cohort, site_effects))


@pytest.fixture(scope="module")
def stays(real):
    """US-130's rows, with the length of stay as the outcome and a few of the other features."""
    names = ["age", "gender", "num_procedures", "num_medications", "number_diagnoses", "number_inpatient"]
    rows, features = real.cohort, {feature.column: feature for feature in US130.features}
    task = Task([features[name] for name in names], "time_in_hospital", kind="count", patient="patient_nbr")
    values = np.column_stack([rows.feature(name) for name in names])
    days = rows.feature("time_in_hospital").astype(float)
    return Cohort(task, values, values[:, :0], days, rows.patients, rows.encounters, rows.sites, rows.tested)


@pytest.mark.parametrize("secure", [False, True])
def test_poisson_regression_of_the_length_of_stay(stays, secure):
    clinics = {
        f"clinic {number}": stays.take(np.digitize(stays.patients % 10, [1, 4]) == number) for number in range(3)
    }
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": stays.patients, "use_correction": False}}
    model = fitted(clinics, stays.task, secure=secure)
    assert_same(model, *reference(stays, **clustered), errors="clustered_standard_error")
