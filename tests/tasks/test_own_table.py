"""A table that is not US-130: its task file, its reading, and whole runs on it."""

import base64
import json
import os
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from aggregators.testing.mutations import mutated
from clients import US130, Category, InputError, Model, Number, Task
from clients.learners.catalogue import LEARNERS
from clients.tasks.task_file import read_task, task_content, task_from
from tests.helpers import plan_for
from us130_app import load, partition, simulate
from us130_app.runtime.federate import federate

ABOUT_US130 = re.compile(r"(?i)readmi|diabet|encounter|us-130|uci\b")
DRAFT = ("new-task", "--data", "ward.csv", "--outcome", "sepsis", "--site", "hospital", "--out", "task.toml")


def test_the_design_is_the_tasks_scaling_and_levels(ward, sepsis):
    design = pd.DataFrame(load(ward, task=sepsis).cohort.design(), columns=sepsis.column_names)
    expected = {
        "age (per 10)": (ward["age"] - 60) / 10,
        "sex: M (vs F)": ward["sex"] == "M",
        "lactate (per 1)": ward["lactate"] - 2,
        "platelets (per 50)": (ward["platelets"].replace(-9, 250) - 250) / 50,
        "ward: surgical (vs medical)": ward["ward"] == "surgical",
        "ward: ICU (vs medical)": ward["ward"] == "ICU",
    }
    np.testing.assert_allclose(design[list(expected)], pd.DataFrame(expected).astype(float), atol=1e-6)
    assert not design.drop(columns=list(expected)).to_numpy().any()


SAVED_AS = {
    "German": lambda t: t.to_csv(sep=";", decimal=",", index=False).encode("cp1252"),
    "UTF-16 with a title": lambda t: ("Sepsis\n\n" + t.to_csv(sep="\t")).encode("utf-16"),
    "shouted": lambda t: t.to_csv(index=False).upper().encode(),
    "booleans": lambda t: t.assign(sepsis=t["sepsis"] == "yes").to_csv(index=False).encode(),
    "floats": lambda t: t.astype({"platelets": float, "MRN": float}).to_csv(index=False).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_as_people_save_it_reads_as_the_clean_one(form, ward, sepsis, tmp_path):
    (tmp_path / "a.csv").write_bytes(SAVED_AS[form](ward))
    found, clean = load(tmp_path / "a.csv", task=sepsis), load(ward, task=sepsis).cohort
    assert found.notes == []
    for name in ("values", "labels", "patients"):
        np.testing.assert_array_equal(getattr(found.cohort, name), getattr(clean, name))
    assert [site.lower() for site in found.cohort.sites] == ward["hospital"].str.lower().tolist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234", "2,5"], [1.234, 2.5]),
        (["1,234", "2.5"], [1234, 2.5]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1.234,5", "\u22121e-2"], [1234.5, -0.01]),
        (["1.020", "1.000"], [1.02, 1]),
        (["1,234", "7"], None),
        (["1.020", "950"], None),
    ],
)
def test_the_column_settles_what_a_comma_means_or_it_is_refused(cells, expected):
    table, task = pd.DataFrame({"x": cells, "y": [0, 1]}), Task([Number("x")], "y")
    if expected is None:
        with pytest.raises(InputError, match="row 2, column x: .* decimal mark or a thousands separator"):
            load(table, task=task)
    else:
        np.testing.assert_allclose(load(table, task=task).cohort.feature("x"), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.assign(lactate=["high", *t["lactate"][1:]]), "row 2, column lactate: 'high' is not a number"),
        (lambda t: t.assign(sepsis=["maybe", *t["sepsis"][1:]]), "row 2, column sepsis: 'maybe' is neither positive"),
        (lambda t: t.assign(sex=t["ward"]), "column sex: .* is unknown, as are 640 of"),
        (lambda t: t.drop(columns="ward"), "has no column ward"),
        (lambda t: t[["hospital"]], r"no header row with the task's columns \(age, sex, lactate"),
        (lambda t: t.assign(sepsis=""), "every row was left out"),
    ],
)
def test_a_refusal_names_its_place_and_nothing_of_us130(edit, message, ward, sepsis):
    with pytest.raises(InputError, match=message) as refusal:
        load(edit(ward), task=sepsis)
    assert not ABOUT_US130.search(str(refusal.value))


def test_values_in_another_unit_get_a_note(ward, sepsis):
    (note,) = load(ward.assign(age=ward["age"] * 12), task=sepsis).notes
    assert "over 20 units of 10 from the centre 60" in note


def test_sites_are_the_clinics_unless_a_partition_is_asked_for(ward, sepsis):
    dataset = load(ward, task=sepsis)
    clinics, tested = partition(dataset), ward["MRN"] % 5 == 0
    assert clinics.table()["rows"].to_dict() == ward["hospital"][~tested].value_counts().to_dict()
    assert clinics.test_homes.tolist() == ward["hospital"][tested].tolist()
    assert clinics.describe()["real_clinics"]
    assert not partition(dataset, 3, "age").describe()["real_clinics"]
    assert not partition(load("synthetic", rows=300, task=sepsis)).describe()["real_clinics"]
    with pytest.raises(InputError, match="needs a feature named specialty"):
        partition(dataset, 3, "specialty")


def test_a_word_processors_apostrophes_and_dashes_make_no_new_site_or_level():
    task = Task([Category("illness", ["none", "Crohn's", "non-small"])], "y", site="site")
    sites = ["St. Mary's", "St. Mary\u2019s", "Nord\u2013Ost", "Nord-Ost"]
    rows = pd.DataFrame({"site": sites, "illness": ["Crohn\u2019s", "non\u2013small"] * 2, "y": [0, 1, 0, 1]})
    cohort = load(rows, task=task).cohort
    assert cohort.sites.tolist() == [sites[0], sites[0], sites[2], sites[2]]
    assert cohort.values[:, 0].tolist() == [1, 2, 1, 2]


def test_derive_sees_one_sites_rows_at_a_time(ward, sepsis):
    task = sepsis.adding(Number("peers", centre=200, unit=100), derive=lambda rows: [len(rows)] * len(rows))
    expected = ward.groupby("hospital")["age"].transform("count")
    np.testing.assert_array_equal(load(ward, task=task).cohort.feature("peers"), expected)


def test_a_split_column_chooses_the_test_rows_but_no_patient_is_on_both_sides(ward, sepsis):
    table = ward.assign(part=["test"] * 100 + [""] * 40 + ["Train"] * 500)
    table.loc[0, "MRN"] = table.loc[639, "MRN"]
    clinics = partition(load(table, task=replace(sepsis, split="part")))
    assert clinics.test.patients.tolist() == table["MRN"][1:100].tolist()
    assert (clinics.describe()["train_rows"], clinics.dataset.left_out) == (500, {"an empty part": 40})


def test_without_patient_ids_like_rows_are_kept_and_the_test_rows_do_not_depend_on_the_features(ward, sepsis):
    task = replace(sepsis, patient=None)
    coarse = task.without("age", "lactate", "platelets")
    first, second = (partition(load(ward, task=one)).test.encounters for one in (task, coarse))
    np.testing.assert_array_equal(first, second)
    assert len(partition(load(ward[:400], task=coarse), test=load(ward[400:], task=coarse)).test) == 240


def test_test_rows_that_were_copied_from_the_training_rows_are_left_out(ward, sepsis):
    task = replace(sepsis, patient=None)
    assert len(partition(load(ward[:400], task=task), test=load(ward[350:], task=task)).test) == 240


def test_a_draft_leaves_out_what_is_no_feature_and_says_what_to_check(us130, ward, tmp_path):
    days = pd.date_range("2020-01-01", periods=len(ward))
    more = {"admitted": days, "line": ward.index, "grade": np.where(ward["sepsis"] == "yes", 1 + ward.index % 3, 0)}
    table = ward.assign(**more, ID=[f"r{n}" for n in ward.index], remark=[f"seen by {n % 400}" for n in ward.index])
    table.loc[:1, "ward"] = "Mr Miller's room"
    table.to_csv("ward.csv", sep=";", decimal=",")
    code, out, _ = us130(*DRAFT)
    text = (tmp_path / "task.toml").read_text(encoding="utf-8")
    content = tomllib.loads(text)
    assert (code, list(content["features"])) == (0, ["age", "sex", "lactate", "platelets", "ward"])
    assert content["features"]["ward"]["levels"] == ["medical", "surgical", "ICU"]
    assert content["features"]["platelets"]["centre"] == pytest.approx(250, abs=8)
    assert content["row_id"] == "ID"
    assert "Miller" not in text + out
    for remark in ("MRN, ID: each looks like an id", "line: it looks like an id", "admitted: it holds dates",
                   "grade: it alone settles", "missing = [-9]", "come from the sample, and everyone"):  # fmt: skip
        assert remark in out
    assert "exists, and may hold your edits" in us130(*DRAFT)[2]
    assert (
        "say which mean yes, with --positive"
        in us130("new-task", "--data", "ward.csv", "--outcome", "ward", "--out", "b")[2]
    )


MINIMAL = '[outcome]\ncolumn = "y"\n[features.x]\ntitle = "Größe"\ncentre = 3\nmissing = -9\n'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_task_file_is_read_however_an_editor_saved_it(encoding, tmp_path):
    (tmp_path / "t.toml").write_bytes(MINIMAL.replace("\n", "\r\n").replace(" =", "\u00a0=").encode(encoding))
    assert read_task(tmp_path / "t.toml").features == (Number("x", "Größe", 3, missing=[-9]),)


def test_a_task_file_that_was_pasted_with_its_code_fence_is_read(tmp_path):
    (tmp_path / "t.toml").write_text(f"```toml\n{MINIMAL}\n```\n", encoding="utf-8")
    assert read_task(tmp_path / "t.toml").features == (Number("x", "Größe", 3, missing=[-9]),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL.replace("centre", "center"), "features.x.center: there is no such setting here; choose from .*centre"),
        (MINIMAL + 'site = "h"', "belongs above the first"),
        (MINIMAL + "levels = [1, 2]", "has levels, as a category does, and centre"),
        (MINIMAL.replace("3", "3,5"), r"not valid TOML.*line 5"),
        (MINIMAL + "[features.Y]", "is both the outcome and a feature"),
        (MINIMAL + 'derive = "os:system"', "no such setting"),
        ('groups = ["sex"]\n' + MINIMAL, "groups: sex is not a feature"),
        ("format_version = 3\n" + MINIMAL, "newer version"),
        ("", r"no \[outcome\]"),
    ],
)
def test_a_slip_in_a_task_file_is_named(text, message, tmp_path):
    (tmp_path / "t.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=f"t.toml: .*{message}"):
        read_task(tmp_path / "t.toml")


def test_the_task_files_in_the_docs_are_valid():
    page = (Path(__file__).parents[2] / "docs/own-task.md").read_text(encoding="utf-8")
    rate, *files = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    own, extended = (task_from(tomllib.loads(text)) for text in files)
    assert len(task_from(tomllib.loads(f'extends = "us130"\n{rate}')).rates) == 1
    groups = load("synthetic", rows=200, task=own).cohort.groups()
    assert list(groups) == ["sex: female", "sex: male", "age: under 50", "age: 50 to under 70", "age: 70 and over"]
    assert extended.fingerprint == US130.without("race").adding(Number("bmi", centre=28, unit=6)).fingerprint


def test_a_task_survives_being_written(sepsis):
    odd = Category("smoker", ["None", "Other", "heavy"], spellings={"heavy": [2, 3]}, missing=[9], ordered=True)
    for task in (sepsis.without("sex").adding(odd, Number("n", log=True)), US130.without("race").adding(odd)):
        again = task_from(json.loads(json.dumps(task_content(task))))
        assert (again.features, again.auxiliary, again.roles) == (task.features, task.auxiliary, task.roles)
    assert [odd.code(cell) for cell in ("none", "OTHER", "3,0", "9", "NA", "4")] == [0, 1, 2, 3, 3, -1]


@given(data=st.data())
def test_a_mutated_task_is_refused_or_can_make_and_read_a_table(data, sepsis):
    content = json.loads(json.dumps(task_content(sepsis.without("sex"))))
    try:
        task = task_from(data.draw(mutated(content)))
    except InputError:
        return
    assert np.isfinite(load(task.made_up(30), task=task).cohort.design()).all()


def test_no_output_of_a_whole_run_speaks_of_us130(us130, ward, tmp_path):
    pd.concat([ward, ward.assign(MRN=ward["MRN"] + 100_000)]).to_csv("ward.csv", index=False)  # enough for all plots
    ward.drop(columns=["sepsis", "hospital"]).to_csv("new.csv", index=False)
    chosen = ("--task", "task.toml", "--data", "ward.csv")
    commands = [
        (*DRAFT, "--patient", "mrn"),
        ("run", *chosen, "--model", "logistic-exact", "--attackers", 1, "--attack", "missed-events", "--out", "run"),
        ("predict", "--model", "run", "--data", "new.csv", "--out", "p.csv"),
        ("split", *chosen, "--out", "sites"),
        ("compare", *chosen[:3], "sites", "--models", "svm", "--rounds", 3, "--out", "both"),
    ]
    texts = []
    for command in commands:
        code, out, errors = us130(*command)
        assert code == 0, errors
        texts.append(out + errors)
    texts += [file.read_text(encoding="utf-8") for file in tmp_path.rglob("*.*")]
    plots = [base64.b64decode(plot).decode() for text in texts for plot in re.findall(r'base64,([^"]+)', text)]
    assert any("flagged" in plot or "net benefit" in plot for plot in plots)
    words = [re.sub(r'base64,[^"]+|"[A-Za-z0-9+/=]{40,}"', "", text) for text in texts + plots]
    assert [found for text in words for found in ABOUT_US130.findall(text)] == []
    for folder in ("run", "both"):
        assert "The clinics are real" in (tmp_path / folder / "report.html").read_text(encoding="utf-8")
    assert [set(pd.read_csv(file)["hospital"]) for file in sorted(tmp_path.glob("sites/*"))] == [
        {"North"}, {"St. Mary's"}, {"Zürich"}
    ]  # fmt: skip
    np.testing.assert_allclose(pd.read_csv("p.csv")["probability"], Model.load("run").probabilities(ward))


def test_a_row_without_any_value_keeps_its_place_among_the_predictions(ward, sepsis):
    model = simulate(partition(load(ward, task=sepsis)), "logistic-exact", baselines=False).model
    rows = ward[:3].drop(columns="sepsis").astype(object)
    whole = model.probabilities(rows)
    rows.iloc[1] = np.nan
    np.testing.assert_array_equal(model.predict(rows)["probability"][[0, 2]], whole[[0, 2]])


@pytest.mark.parametrize("name", LEARNERS)
def test_the_general_defaults_work_on_500_rows(name, sepsis):
    rows = sepsis.made_up(2500).assign(MRN=range(2500))
    train, test = (load(table, task=sepsis) for table in (rows[:500], rows[500:]))
    clinics = partition(train, test=test)
    result = simulate(clinics, name, baselines=False)
    reference = LogisticRegression().fit(train.cohort.design(), train.cohort.labels)
    auroc = roc_auc_score(test.cohort.labels, reference.decision_function(test.cohort.design()))
    assert result.metrics["federated"]["auroc"] > auroc - (0.04 if name in ("forest", "boosting") else 0.015)


def old(rows):
    return rows["age"] > 65


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda task: task.without("ward"), "feature ward is at the other clinics but not here"),
        (lambda task: replace(task, positive=["no"]), r'outcome is .*"positive": \["no"\]} here'),
        (
            lambda task: task.without("old").adding(Number("old"), derive=lambda rows: rows["age"] > 70),
            "what derive makes of made-up rows is",
        ),
    ],
)
def test_a_clinic_with_another_task_is_told_how_it_differs(change, message, ward, sepsis):
    task = sepsis.adding(Number("old"), derive=old)
    parts = partition(load(ward, task=task)).readable
    parts["Zürich"] = partition(load(ward, task=change(task))).readable["Zürich"]
    run = federate(parts, plan_for("logistic", rounds=2, task=task))
    assert list(run.failures) == ["Zürich"]
    assert re.search(f"task differs.*{message}", run.failures["Zürich"])


@pytest.fixture(scope="module")
def heart_path():
    if not os.environ.get("HEART_DATA"):
        pytest.skip("needs UCI's heart disease table: set HEART_DATA")
    return os.environ["HEART_DATA"]


def test_the_four_heart_hospitals_reach_the_published_pooled_figures(heart_path, us130):
    features = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak"
    roles = ("--outcome", "disease", "--site", "hospital", "--split", "flamby_split")
    assert us130("new-task", "--data", heart_path, *roles, "--features", features, "--out", "heart.toml")[0] == 0
    clinics = partition(load(heart_path, task="heart.toml"))
    assert (clinics.table()["rows"].tolist(), len(clinics.test)) == ([199, 172, 30, 85], 254)
    found = {name: simulate(clinics, name, baselines=False).scored.probabilities for name in LEARNERS}
    assert min(roc_auc_score(clinics.test.labels, probabilities) for probabilities in found.values()) > 0.8
    train = clinics.dataset.cohort.take(clinics.dataset.cohort.tested == 0)
    pooled = LogisticRegression(C=1, tol=1e-10, max_iter=1000).fit(train.design().astype(float), train.labels)
    exact = found["logistic-exact"]
    np.testing.assert_allclose(exact, pooled.predict_proba(clinics.test.design())[:, 1], atol=1e-5)
    assert roc_auc_score(clinics.test.labels, exact) >= 0.87
    assert ((exact >= 0.5) == clinics.test.labels).mean() >= 0.78
