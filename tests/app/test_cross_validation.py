"""Folds: every patient is scored once by models that never saw them, and the saved model has seen everyone."""

import html
import json
import os
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import tomli_w
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from clients import Category, InputError, Number, Task
from clients.tasks.task_file import task_content
from us130_app import compare, load, partition, simulate
from us130_app.simulation import training

FEATURES = [Number("x"), Number("dose"), Category("sex", ["f", "m"])]
TASK = Task(FEATURES, "ill", patient="patient", site="site", row_id="id", groups=["sex"])
EXACT = {"model": "logistic-exact", "options": {"l2": 0}}


@pytest.fixture(scope="module")
def table():
    """Three clinics of unequal size and risk. Patients have several rows, and some visit two clinics."""
    random = np.random.default_rng(0)
    patient = np.repeat(np.arange(400), random.integers(1, 4, 400))
    count = len(patient)
    site = random.choice(3, 400, p=[0.6, 0.3, 0.1])[patient]
    site = np.where(random.random(count) < 0.05, 0, site)
    x, dose = random.normal(size=(2, count)).round(2)
    male = (random.random(400) < 0.5)[patient]
    ill = random.random(count) < expit(x + 0.4 * dose + 0.5 * male + 0.6 * site - 1)
    columns = {"x": x, "dose": dose, "sex": np.where(male, "m", "f"), "ill": ill.astype(int)}
    ids = {"id": [f"r{row}" for row in range(count)], "patient": patient}
    return pd.DataFrame(ids | {"site": np.array(["large", "middle", "small"])[site]} | columns)


@pytest.fixture(scope="module")
def result(table):
    return simulate(partition(load(table, task=TASK), folds=3), **EXACT, leave_one_out=True)


@pytest.fixture(scope="module")
def scored(table, result):
    return table.merge(result.out_of_fold(), on="id", validate="one_to_one")


def design(rows):
    return np.column_stack([np.ones(len(rows)), rows["x"], rows["dose"], rows["sex"] == "m"]).astype(float)


def risks(train, test):
    return sm.Logit(train["ill"], design(train)).fit(disp=0, tol=1e-12).predict(design(test))


def by_statsmodels(scored, may_train=True):
    """Each row's risk by a fit to the other folds' rows, of those that may train."""
    found = pd.Series(np.nan, scored.index)
    for fold, rows in scored.groupby("fold"):
        found[rows.index] = risks(scored[(scored["fold"] != fold) & may_train], rows)
    return found


def words_of(page):
    text = page.read_text(encoding="utf-8").partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", text)).split())


def test_out_of_fold_risks_equal_statsmodels_fold_by_fold(table, result, scored):
    assert len(scored) == len(table)
    assert (scored["clinic"] == scored["site"]).all()
    np.testing.assert_allclose(scored["probability"], by_statsmodels(scored), atol=1e-6)
    auroc = roc_auc_score(scored["ill"], scored["probability"])
    assert result.metrics["cross_validation"]["auroc"] == pytest.approx(auroc)
    assert result.table().loc["pooled", "AUROC"] == pytest.approx(auroc, abs=1e-4)
    assert result.course[max(result.course)] == pytest.approx(auroc, abs=1e-4)


def test_no_patient_is_in_two_folds(scored):
    assert scored.groupby("patient")["site"].nunique().max() > 1
    assert scored.groupby("patient")["fold"].nunique().max() == 1
    assert set(scored["fold"]) == {1, 2, 3}


def test_the_saved_model_is_trained_on_all_rows(table, result):
    np.testing.assert_allclose(result.model.probabilities(table), risks(table, table), atol=1e-6)


@pytest.mark.parametrize("version", ["local", "left_out"])
def test_a_clinics_rivals_are_out_of_fold_too(result, scored, version):
    own = scored["site"] == "middle"
    expected = by_statsmodels(scored, own if version == "local" else ~own)[own]
    brier = ((expected - scored["ill"][own]) ** 2).mean()
    assert result.by_clinic().loc[("middle", version), "brier"] == pytest.approx(brier, abs=1e-6)


def test_a_clinic_adapts_each_folds_model_on_the_other_folds_alone(result, scored):
    errors = []
    for fold, rows in scored[scored["site"] == "middle"].groupby("fold"):
        train = scored[scored["fold"] != fold]
        own = train[train["site"] == "middle"]
        scores, events = logit(risks(train, own)), own["ill"].sum()
        shift = brentq(lambda a, scores=scores, events=events: events - expit(scores + a).sum() - 4 * a, -5, 5)
        errors += list((expit(logit(rows["probability"]) + shift) - rows["ill"]) ** 2)
    assert result.by_clinic().loc[("middle", "adapted"), "brier"] == pytest.approx(np.mean(errors), abs=1e-6)


def test_each_folds_rows_are_flagged_at_that_folds_threshold(table, result, scored):
    flagged, thresholds = pd.Series(False, scored.index), set()
    for fold, rows in scored.groupby("fold"):
        others = partition(load(table[scored["fold"] != fold], task=TASK), test=load(rows[table.columns], task=TASK))
        model = simulate(others, **EXACT, baselines=False).model
        flagged[rows.index] = model.predict(rows[table.columns])["predicted"] == 1
        thresholds.add(model.calibration.threshold)
    assert len(thresholds) > 1
    ill = scored["ill"] == 1
    assert result.metrics["federated"]["recall"] == pytest.approx(flagged[ill].mean())
    women = result.metrics["fairness"]["groups"]["sex: f"]
    assert women["recall"]["group"] == pytest.approx(flagged[ill & (scored["sex"] == "f")].mean())


def test_the_report_speaks_of_no_test_rows(result, tmp_path, no_plots):
    for text in (words_of(result.save(tmp_path)), repr(result)):
        assert not re.search("test (row|patient)|for testing|held.out|--folds", text)
        assert "somewhat narrow" in text
    assert "3 folds by patient" in result.methods()
    assert "out of fold" in result.plot("course").axes[0].get_ylabel()
    assert json.loads((tmp_path / "metrics.json").read_text())["cross_validation"]["folds"] == 3


def test_test_rows_stay_out_of_the_folds_and_are_reported_as_before(table, tmp_path, no_plots):
    tested = table["patient"] % 3 == 0
    data = load(table.assign(part=np.where(tested, "test", "train")), task=replace(TASK, split="part"))
    before, both = (simulate(partition(data, folds=folds), **EXACT) for folds in (None, 2))
    assert sorted(both.out_of_fold()["id"]) == sorted(table["id"][~tested])
    for key in ("federated", "pooled", "local", "by_clinic"):
        assert both.metrics[key] == before.metrics[key]
    scored = table.merge(both.out_of_fold(), on="id")
    auroc = roc_auc_score(scored["ill"], by_statsmodels(scored))
    assert both.metrics["cross_validation"]["auroc"] == pytest.approx(auroc)
    assert both.table().loc["federated, out of fold", "AUROC"] == pytest.approx(auroc, abs=1e-4)
    folded, _, on_test_rows = words_of(both.save(tmp_path)).partition("On the test rows")
    assert f"{auroc:.3f}" in folded
    assert f"{before.metrics['federated']['auroc']:.3f}" in on_test_rows.partition("In detail")[0]


@pytest.mark.parametrize(("patient", "scheme"), [("patient", "site"), ("patient", "iid"), (None, "site")])
def test_the_test_rows_outcomes_move_no_training_row(table, patient, scheme):
    task, tested = replace(TASK, split="part", patient=patient), table["patient"] % 3 == 0

    def places(ill):
        rows = table.assign(part=np.where(tested, "test", "train"), ill=ill)
        judged = partition(load(rows, task=task), scheme=scheme, folds=4).judged
        return set(zip(judged.rows.encounters, judged.homes, judged.fold, strict=True))

    assert places(table["ill"]) == places(table["ill"] ^ tested)


def test_an_attack_and_secure_sums_reach_every_fold(result):
    secure = simulate(result.federation, **EXACT, secure=True, baselines=False)
    np.testing.assert_allclose(secure.out_of_fold()["probability"], result.out_of_fold()["probability"], atol=1e-5)
    attacked = simulate(result.federation, **EXACT, attack="label-flip", baselines=False)
    honest, fooled = (np.array(one.metrics["cross_validation"]["auroc_by_fold"]) for one in (result, attacked))
    assert (fooled < honest - 0.05).all()


def test_epsilon_is_refused_before_training(result, monkeypatch):
    monkeypatch.setattr(training, "federate", None)
    with pytest.raises(InputError, match="spend the whole budget again"):
        simulate(result.federation, epsilon=1)


def test_a_clinic_of_one_patient_is_scored_but_has_no_model_of_its_own(table):
    rows = table.assign(site=np.where(table["patient"] == 7, "lone", "rest"))
    clinics = partition(load(rows, task=TASK), folds=2)
    assert "lone; each counts as a clinic of its own" in clinics.describe()["notes"][0]
    found = simulate(clinics, rounds=1)
    assert len(found.out_of_fold()) == len(table)
    assert any(re.match(r"lone has no model of its own: in the run without fold \d", line) for line in found.remarks())


def test_a_single_split_says_truly_whether_folds_would_help(table, result, tmp_path, no_plots):
    single = simulate(partition(load(table, task=TASK)), rounds=1, baselines=False)
    answered = result.by_clinic().xs("federated", level="version")["auroc"].dropna().index
    assert list(answered) == ["large", "middle"]
    for text in (repr(single), words_of(single.save(tmp_path))):
        assert re.search(r"--folds 5 .* would help: .* so that (large and )?middle would have", text)
    with pytest.raises(InputError, match="this run has no folds"):
        single.out_of_fold()
    tiny = simulate(partition(load(table[:90], task=TASK)), rounds=1, baselines=False)
    assert "but still too few" in repr(tiny)


def test_a_comparison_ranks_out_of_fold(result):
    comparison = compare(result.federation, ["logistic-exact"], options={"l2": 0}, baselines=False)
    assert comparison.table()["auroc"][0] == pytest.approx(result.metrics["cross_validation"]["auroc"])


def test_the_command_pairs_seeds_whose_folds_differ(us130, table, tmp_path, no_plots):
    table.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "task.toml").write_text(tomli_w.dumps(task_content(TASK)))
    flags = "--task task.toml --data rows.csv --models logistic --aggregators mean,median --rounds 1 --seeds 2 --out c"
    code, said, _ = us130("compare", *flags.split(), "--folds", 2)
    assert (code, "AUROC out of fold" in said, "test rows" in said) == (0, True, False)
    for run in json.loads((tmp_path / "c/report.json").read_text())["runs"]:
        assert run["standing"]["value"] == pytest.approx(np.mean([seed["federated"] for seed in run["seeds"]]))
        assert not run["seeds_keep_clinics"]
    code, _, error = us130("run", "--folds", 1)
    assert (code, "from 2 to 20" in error) == (2, True)


def test_three_of_the_four_heart_hospitals_get_a_verdict(us130, tmp_path, no_plots):
    if not (path := os.environ.get("HEART_DATA")):
        pytest.skip("needs the table heart: set HEART_DATA")
    flags = "--outcome disease --site hospital --features age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak"
    assert us130("new-task", "--data", path, *flags.split())[0] == 0
    found = simulate(partition(load(path, task=tmp_path / "task.toml"), folds=5), "logistic-exact")
    assert len(found.out_of_fold()) == 920
    # The references are means over ten deals, as benchmarks/folds.py takes them. Long Beach's own model moves by over
    # 0.03 from deal to deal, so one deal cannot check that figure.
    aurocs = found.by_clinic()["auroc"].unstack()
    np.testing.assert_allclose(aurocs["federated"], [0.873, 0.895, np.nan, 0.753], atol=0.02)
    np.testing.assert_allclose(aurocs["local"][:3], [0.873, 0.896, np.nan], atol=0.02)
    assert list(found.by_clinic().xs("federated", level="version")["gain"].notna()) == [True, True, False, True]
    clearest = (
        found.save(tmp_path / "run").read_text().partition("The clearest odds ratios")[2].partition("</table>")[0]
    )
    assert ("fbs: 1" in clearest, "fbs: not recorded" in clearest) == (True, False)
