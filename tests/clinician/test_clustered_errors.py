import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import tomli_w
from scipy.special import expit

import aggregators
from clients import Category, Cohort, InputError, Model, Number, Task, newton_statistics
from clients.tasks.task_file import task_content
from us130_app import load, partition, run_local, simulate

TASK = Task([Number("age", centre=60, unit=10), Number("dose"), Category("sex", ["f", "m"])], "ill", patient="patient")


def visits(patients, random):
    """Patients with one to eight rows, in no order, who share a frailty that no feature shows."""
    patient = random.permutation(np.repeat(np.arange(patients), random.integers(1, 9, patients)))
    age, frailty = random.normal(size=(2, patients))[:, patient]
    dose, male = random.normal(size=len(patient)), (random.random(patients) < 0.4)[patient]
    ill = random.random(len(patient)) < expit(0.5 * age + 0.3 * dose + 0.4 * male + 2 * frailty - 1)
    columns = {"age": 60 + 10 * age, "dose": dose, "sex": np.where(male, "m", "f"), "ill": ill.astype(int)}
    return pd.DataFrame({"patient": patient, **columns})


@pytest.fixture(scope="module")
def table():
    return load(visits(700, np.random.default_rng(0)), task=TASK)


def oracle(features, labels, groups):
    model = sm.Logit(labels, sm.add_constant(features.astype(float)))
    return model.fit(disp=0, tol=1e-12, cov_type="cluster", cov_kwds={"groups": groups, "use_correction": False})


def exact(clinics, l2=0):
    return simulate(clinics, "logistic-exact", options={"l2": l2}, baselines=False)


def fit(parts, **options):
    """Each part has features, labels, and patients or None."""
    server = aggregators.create("logistic_newton", **options)
    reply = {"coefficients": np.zeros(1 + parts[0][0].shape[1]), "done": False}
    while not reply["done"]:
        at = np.array(reply["coefficients"])
        reply = server.aggregate([newton_statistics(x, y, at, patients) for x, y, patients in parts], len(parts))
    return reply


@pytest.mark.parametrize("scheme", ["size-skew", "label-skew", "round-robin"])
def test_they_equal_statsmodels_with_a_patient_counted_once_at_each_clinic(table, scheme, monkeypatch):
    monkeypatch.setattr("clients.learners.linear.newton_sums._PATIENTS_AT_ONCE", 100)
    clinics = partition(table, 3, scheme)
    rows = Cohort.joined(parts := list(clinics.readable.values()))
    groups = rows.patients
    if scheme == "round-robin":
        groups = np.concatenate([3 * part.patients + place for place, part in enumerate(parts)])
    pooled, result = oracle(rows.design()[:, :3], rows.labels, groups), exact(clinics)
    found = result.odds_ratios()
    columns = ["clustered_standard_error", "clustered_ci_low", "clustered_ci_high"]
    expected = np.column_stack([pooled.bse, np.exp(pooled.conf_int())])[1:]
    np.testing.assert_allclose(found[columns][:3], expected, atol=1e-6, rtol=0)
    assert found["clustered_standard_error"][0] > 1.1 * found["standard_error"][0]
    assert found[columns][3:].isna().all(axis=None)
    assert "as under round-robin" in result.model.predictor.caveat(TASK)


def test_they_come_out_of_secure_sums_too(table):
    rows = table.cohort

    def train(session, own):
        reply = {"coefficients": np.zeros(4), "done": False}
        while not reply["done"]:
            payload = newton_statistics(own.design()[:, :3], own.labels, np.array(reply["coefficients"]), own.patients)
            reply = session.send("logistic_newton", payload)
        return reply["clustered_errors"]

    found = run_local(train, [rows.take(rows.patients % 7 // 3 == place) for place in range(3)], secure=True)
    expected = oracle(rows.design()[:, :3], rows.labels, rows.patients).bse
    np.testing.assert_allclose(found["clinic_001"], expected, atol=1e-6, rtol=0)


def test_under_a_penalty_the_intervals_cover_effects_of_the_size_that_it_assumes():
    """Every row is there three times, and most columns are so rare that the penalty decides their estimates."""
    random, covered = np.random.default_rng(1), {"clustered_errors": [], "standard_errors": []}
    for _ in range(40):
        features = (random.random((1000, 20)) < np.repeat([0.4, 0.003], 10)).astype(float)
        truth = random.normal(0, 10**-0.5, 20)
        labels = (random.random(1000) < expit(features @ truth)).astype(int)
        patients = np.repeat(np.arange(1000), 3)
        reply = fit([(features[patients], labels[patients], patients)], l2=10)
        for name, hits in covered.items():
            hits.append(np.abs(reply["coefficients"][1:] - truth) < 1.96 * np.array(reply[name][1:]))
    common, rare = np.reshape(covered["clustered_errors"], (40, 2, 10)).mean(axis=(0, 2))
    assert (common, rare) == pytest.approx((0.95, 0.95), abs=0.03)
    assert np.mean(covered["standard_errors"], axis=0)[:10].mean() < 0.85


def test_there_are_none_unless_every_client_sends_its_part(table):
    rows = table.cohort
    with_ids = (rows.design()[:900], rows.labels[:900], rows.patients[:900])
    without = (rows.design()[900:], rows.labels[900:], None)
    assert "clustered_errors" in fit([with_ids])
    assert "clustered_errors" not in fit([with_ids, without])


@pytest.mark.parametrize("products", [-np.eye(2), np.eye(3), [[1.0, 5.0], [5.0, 1.0]], [[np.nan, 0], [0, 1]], "text"])
def test_impossible_products_cost_only_their_sender(products):
    payload = newton_statistics(np.arange(4.0)[:, None], np.array([0, 1, 0, 1]), np.zeros(2), ["a", "b", "b", "c"])
    sent = [payload | {"client_id": name} for name in "abc"]
    sent[2]["patient_products"] = products
    reply = aggregators.create("logistic_newton").aggregate(sent, 3)
    assert [line["accepted"] for line in reply["report"]["clients"]] == [True, True, False]
    assert "patient_products" in reply["report"]["clients"][2]["reason"]
    assert len(reply["clustered_errors"]) == 2


def test_the_terminal_and_the_report_show_them_and_the_model_file_keeps_them(us130, tmp_path, no_plots):
    visits(300, np.random.default_rng(2)).to_csv("rows.csv", index=False)
    (tmp_path / "task.toml").write_text(tomli_w.dumps(task_content(TASK)))
    flags = ["--data", "rows.csv", "--task", "task.toml", "--clinics", 2, "--no-baselines", "--out", "run"]
    code, output, _ = us130("run", "--model", "logistic-exact", *flags)
    age = pd.read_csv("run/odds_ratios.csv").iloc[0]
    assert (code, f"{age.clustered_ci_low:.4f}" in output, f"{age.ci_low:.4f}" in output) == (0, True, False)
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert f"{age.clustered_ci_low:.2f} to {age.clustered_ci_high:.2f}" in page
    assert Model.load("run").predictor.clustered_errors[1] == pytest.approx(age.clustered_standard_error)

    file = tmp_path / "run/model.json"
    content = json.loads(file.read_text())
    content["parameters"]["clustered_errors"].pop()
    file.write_text(json.dumps(content))
    with pytest.raises(InputError, match="clustered_errors: must be 6 numbers"):
        Model.load("run")
    del content["parameters"]["clustered_errors"]
    file.write_text(json.dumps(content))
    predictor = Model.load("run").predictor
    assert predictor.odds_ratios(TASK)["clustered_ci_low"].isna().all()
    assert "as independent" in predictor.caveat(TASK)
