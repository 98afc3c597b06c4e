"""Dropping, adding and deriving features on US-130."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aggregators.testing.mutations import mutated
from clients import COLUMN_NAMES, US130, Category, InputError, Model, Number
from clients.learners.catalogue import LEARNERS
from us130_app import load, partition, simulate

TEAM = """
from clients import US130, Number

def visits(rows):
    return {"visits": rows["number_inpatient"].astype(float) + rows["number_emergency"].astype(float)}

def stays(rows):
    return {"stays": rows.groupby("patient_nbr")["encounter_id"].transform("count")}

TASK = US130.without("race").adding(Number("visits", centre=1, unit=2), derive=visits)
LEAKY = US130.adding(Number("stays", centre=2, unit=2), derive=stays)
"""
team = {}
exec(TEAM, team)
TASK, LEAKY = team["TASK"], team["LEAKY"]
SMALL = {"forest": {"client.trees": 3}, "mlp": {"client.hidden": 4, "client.steps": 10}}


def deriving(function, feature=None, base=US130, **more):
    return base.adding(feature or Number("x"), derive=lambda rows: {"x": function(rows)}, **more)


@pytest.fixture(scope="module")
def alive(frame):
    return frame[~frame["discharge_disposition_id"].isin([11, 13])].head(1200)


def test_the_design_loses_and_gains_just_those_columns(alive):
    plain = pd.DataFrame(load(alive).cohort.design(), columns=COLUMN_NAMES)
    expected = plain.loc[:, ~plain.columns.str.startswith("race")].copy()
    expected["visits (per 2)"] = (alive["number_inpatient"] + alive["number_emergency"] - 1).to_numpy() / 2
    assert TASK.column_names == list(expected)
    np.testing.assert_array_equal(load(alive, task=TASK).cohort.design(), expected)


def test_fairness_and_partitions_still_go_by_a_dropped_feature(alive):
    plain, blind = (partition(load(alive, task=task), 3, "age") for task in (US130, US130.without("race", "age")))
    pd.testing.assert_frame_equal(plain.table(), blind.table())
    np.testing.assert_equal(blind.test.groups(), plain.test.groups())
    assert "race: Hispanic" in blind.test.groups()


def test_a_dropped_column_may_be_absent_or_unreadable(alive):
    task = US130.without("diag_1", "insulin")
    broken = load(alive.drop(columns="insulin").assign(diag_1="I50.9"), task=task)
    np.testing.assert_array_equal(broken.cohort.design(), load(alive, task=task).cohort.design())


def test_columns_that_nothing_uses_are_named_once(alive, tmp_path):
    table = alive.assign(bmi=25.5, smoker="no", **{"Unnamed: 0": 1})
    table[:600].to_csv(tmp_path / "a.csv"), table[600:].to_csv(tmp_path / "b.csv")
    (note,) = load(tmp_path).notes
    assert "not used: the columns bmi, smoker." in note
    assert 'adding(Number("bmi"' in note
    (note,) = load(tmp_path, task=deriving(lambda rows: rows["bmi"].astype(float) / 25 * rows["num_procedures"])).notes
    assert "the columns smoker." in note
    assert load(tmp_path, task=US130.adding(Number("bmi", centre=25), Category("smoker", ["no", "yes"]))).notes == []


def test_derive_gets_the_tasks_names_and_never_the_outcome(alive):
    seen = []
    export = alive.rename(columns={"readmitted": "hospital_readmission", "time_in_hospital": "Length of stay"})
    load(export.assign(READMITTED=""), task=deriving(lambda rows: seen.append(rows) or rows["num_procedures"]))
    assert set(seen[0]) == set(alive) - {"readmitted"}
    assert seen[0]["time_in_hospital"].tolist() == alive["time_in_hospital"].tolist()
    assert seen[0]["race"].isna().tolist() == (alive["race"] == "?").tolist()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rows: rows["readmitted"] == "<30", "asks for 'readmitted'.* never gets the outcome"),
        (lambda rows: rows["race"].astype(float), r"raised ValueError in test_own_features.py, line \d+"),
        (lambda rows: rows["num_procedures"][1:], "one x for each row"),
        (lambda rows: rows["gender"], "row 2, column x: '(Fem|M)ale' is not a number"),
        (lambda rows: rows.set_index("encounter_id")["num_procedures"], "another index"),
    ],
)
def test_a_derive_that_cannot_work_is_refused(function, message, alive):
    with pytest.raises(InputError, match=message):
        load(alive, task=deriving(function))


@pytest.mark.parametrize(
    ("function", "leaks"),
    [
        (lambda rows: rows.groupby("patient_nbr")["encounter_id"].transform("count"), True),
        (lambda rows: rows.groupby("patient_nbr").cumcount(), True),
        (lambda rows: rows.groupby("patient_nbr")["time_in_hospital"].shift(-1), True),
        (lambda rows: rows["num_medications"] - rows["num_medications"].mean(), True),
        (lambda rows: rows["num_procedures"] / rows["num_procedures"].max(), True),
        (lambda rows: pd.qcut(rows["num_lab_procedures"], 7, labels=False), True),
        (lambda rows: rows["num_medications"] / rows["number_emergency"], False),
        (lambda rows: rows.sort_values("num_medications")["num_procedures"], False),
        (lambda rows: rows["diag_3"].str.startswith("250"), False),
    ],
)
def test_a_value_that_depends_on_other_rows_is_found(function, leaks, alive):
    dataset = load(alive, task=deriving(function))
    assert dataset.cohort.leaks == (("x",) if leaks else ())
    assert any("POSSIBLE LEAK" in note for note in dataset.notes) == leaks


def test_derived_values_keep_their_rows_and_their_size(alive):
    task = deriving(lambda rows: rows.sort_values("num_medications")["num_procedures"] * 1.001)
    np.testing.assert_allclose(load(alive, task=task).cohort.feature("x"), alive["num_procedures"] * 1.001, rtol=1e-6)
    task = deriving(lambda rows: rows["num_procedures"] - 1, Category("x", [-1, 0]))
    np.testing.assert_array_equal(load(alive[:9], task=task).cohort.feature("x") == 0, alive["num_procedures"][:9] == 0)


@pytest.mark.parametrize("name", LEARNERS)
def test_every_model_learns_from_a_derived_feature_and_is_saved(name, alive, tmp_path):
    marker = np.random.default_rng(0).normal(size=len(alive)).round(2)
    table = alive.assign(marker=marker, readmitted=np.where(marker > 1, "<30", "NO"))
    task = deriving(lambda rows: rows["marker"].astype(float) * 2)
    clinics = partition(load(table, task=task), 2)
    result = simulate(clinics, name, options=SMALL.get(name), rounds=20, baselines=False)
    assert result.metrics["federated"]["auroc"] > 0.85
    loaded = Model.load(result.model.save(tmp_path), task=task)
    unlabelled = table[table["encounter_id"].isin(clinics.test.encounters)].drop(columns="readmitted")
    predicted = loaded.predict(unlabelled)
    np.testing.assert_array_equal(predicted["probability"], result.scored.probabilities)
    assert predicted.index.equals(unlabelled.index)


@pytest.fixture(scope="module")
def saved(alive, tmp_path_factory):
    result = simulate(partition(load(alive, task=TASK), 2), "logistic", rounds=2, baselines=False)
    return result.model.save(tmp_path_factory.mktemp("derived"))


def visits_as(function, unit=2):
    return US130.without("race").adding(Number("visits", centre=1, unit=unit), derive=function)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (None, "needs the code that derives visits.* --task module:TASK"),
        (US130, "feature race is in this task but not in the model"),
        (visits_as(team["visits"], unit=3), 'visits is .*"unit": 3.* in this task, and .*"unit": 2.* in the model'),
        (visits_as(lambda rows: rows["number_inpatient"]), "derive gives another visits"),
    ],
)
def test_a_model_needs_the_task_that_it_was_trained_with(task, message, saved):
    with pytest.raises(InputError, match=message):
        Model.load(saved, task=task)


def test_a_model_file_names_no_code_and_takes_any_function_that_computes_the_same(saved, alive):
    content = json.loads(saved.read_text())
    assert (content["format_version"], content["task"]["fingerprint"]) == (2, TASK.fingerprint)
    assert list(content["task"]["probe"]["inputs"]) == ["number_emergency", "number_inpatient"]
    rewritten = visits_as(lambda rows: rows[["number_emergency", "number_inpatient"]].sum(axis=1))
    first, second = (Model.load(saved, task=task).probabilities(alive) for task in (TASK, rewritten))
    np.testing.assert_array_equal(first, second)
    with pytest.raises(InputError, match="read under another task: feature race"):
        Model.load(saved, task=TASK).predict(load(alive).cohort)


@given(data=st.data())
def test_a_model_file_with_a_mutated_task_is_refused_or_predicts_the_same(data, saved, alive):
    content, file = json.loads(saved.read_text()), saved.with_name("mutated.json")
    file.write_text(json.dumps(content | {"task": data.draw(mutated(content["task"]))}))
    try:
        model = Model.load(file, task=TASK)
    except InputError:
        return
    np.testing.assert_array_equal(model.probabilities(alive[:5]), Model.load(saved, TASK).probabilities(alive[:5]))


def test_only_a_model_that_needs_it_is_format_2_and_without_code_it_needs_no_task(model, alive, tmp_path):
    assert json.loads(model.to_json()).keys().isdisjoint({"task", "leaks"})
    assert json.loads(model.to_json())["format_version"] == 1
    task = US130.without("race", "age").adding(Category("acarbose", ["No", "Steady"]), US130.features[8])
    trained = simulate(partition(load(alive, task=task), 2), "logistic", rounds=2, baselines=False).model
    loaded = Model.load(trained.save(tmp_path))
    assert loaded.task.column_names == task.column_names
    np.testing.assert_array_equal(loaded.probabilities(alive), trained.probabilities(alive))


def test_a_model_is_marked_even_where_the_clinics_own_rows_cannot_show_the_leak(alive):
    dataset = load(alive.drop_duplicates("patient_nbr"), task=LEAKY)
    assert (dataset.cohort.leaks, TASK.known_leaks) == ((), ())
    assert simulate(partition(dataset, 2), rounds=1, baselines=False).model.leaks == ("stays",)


def test_the_terminal_the_report_and_the_model_tell_of_a_leak(us130, alive, tmp_path):
    (tmp_path / "leaky_team.py").write_text(TEAM)
    alive.to_csv("rows.csv", index=False)
    chosen = ("--data", "rows.csv", "--task", "leaky_team:LEAKY")
    code, out, _ = us130("run", *chosen, "--clinics", 1, "--rounds", 2, "--no-baselines", "--out", "run")
    assert code == 0
    assert "POSSIBLE LEAK: a row's stays" in out
    assert "POSSIBLE LEAK" in (tmp_path / "run/report.html").read_text()
    assert json.loads((tmp_path / "run/model.json").read_text())["leaks"] == ["stays"]
    alive[:1].to_csv("rows.csv", index=False)
    assert "POSSIBLE LEAK" in us130("predict", "--model", "run", *chosen, "--out", "p.csv")[1]
    assert pd.read_csv("p.csv")["possible_leak"].tolist() == ["stays"]
    with pytest.warns(UserWarning, match="POSSIBLE LEAK"):
        Model.load("run", task=LEAKY).predict(alive[:1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: US130.without("rase"), "no feature 'rase'; choose from .* race"),
        (lambda: US130.adding(Number("age")), r'call without\("age"\) first'),
        (lambda: US130.adding(Number("Hospital readmission")), "is both the outcome and a feature"),
        (lambda: US130.adding("bmi"), "give one or more features"),
        (lambda: Number("bmi", unit=0), "unit must be above 0"),
        (lambda: Number("bmi", centre=float("nan")), "centre must be a number"),
        (lambda: Category("smoker", ["Yes", "yes"]), "two meanings"),
        (lambda: Category("smoker", {"a", "b"}), "give a list"),
    ],
)
def test_a_task_that_cannot_work_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_made_up_table_has_what_derive_reads():
    def bmi(rows):
        return rows["kg"].astype(float) / rows["metres"] ** 2 * rows.smoker.map({"yes": 2, "no": 1})

    task = deriving(bmi, reads=[Number("metres", centre=1.7, unit=0.1), Category("smoker", ["no", "yes"])])
    table = task.made_up(300)
    assert (len(table), "x" in table, table["metres"].mean()) == (300, False, pytest.approx(1.7, abs=0.03))
    dataset = load(table, task=task)
    assert dataset.synthetic
    assert np.isfinite(dataset.cohort.feature("x")).all()
