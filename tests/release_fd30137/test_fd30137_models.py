"""Programs with a task or a model of their own. The release's model files open, and its seeds give its models."""

from pathlib import Path

import fd30137_team as team
import numpy as np
import pandas as pd
import pytest
from fd30137_support import ENCOUNTERS, HOSPITALS, SIMULATIONS, STORED, WARD, rows_for, train
from release_support import read_json

import us130_app
from clients import US130, Category, Cohort, InputError, Model, Number, Task, register_learner

MODELS = read_json(STORED / "models.json.gz")
CODE = {
    "scaffold-network": team.Plain,
    "own-network": team.Embedded,
    "own-sums": team.Centroids,
    "secure-sums": team.Centroids,
    "own-vector": team.Descent,
}
#: Training in float32 differs in its last bits between machines, which can move a row to calibration's next bin.
TRAINED = 3e-4


def assert_predicts_as_stored(model, name, tolerance):
    stored = pd.DataFrame(MODELS[name]["predictions"]).drop(columns="trained_on", errors="ignore")
    if tolerance == TRAINED:  # the threshold is a bin's edge too
        stored = stored.drop(columns="predicted")
    found = model.predict(pd.read_csv(rows_for(task_of(name)), nrows=len(stored)))
    pd.testing.assert_frame_equal(found[stored.columns], stored, rtol=0, atol=tolerance, check_dtype=False)


def task_of(name):
    return team.READMISSION if name == "readmission" else team.TASK


def unpacked(name):
    Path("model.json").write_text(MODELS[name]["file"], encoding="utf-8")
    return "model.json"


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_model_predicts_as_it_did(name):
    model = Model.load(unpacked(name), task=task_of(name), module=CODE.get(name))
    assert_predicts_as_stored(model, name, 1e-6)


@pytest.mark.parametrize("name", SIMULATIONS)
def test_the_same_seed_trains_the_stored_model_and_it_can_be_saved(name):
    result = train(**SIMULATIONS[name])
    result.model.save("saved")
    assert_predicts_as_stored(Model.load("saved", task=task_of(name), module=CODE.get(name)), name, TRAINED)
    if weights := MODELS[name]["weights"]:
        np.testing.assert_allclose(result.weights()[HOSPITALS], pd.DataFrame(weights)[HOSPITALS], atol=1e-4)


def test_a_model_file_needs_the_code_that_it_was_trained_with():
    with pytest.raises(InputError):
        Model.load(unpacked("own-network"), module=team.Embedded)
    with pytest.raises(InputError):
        Model.load(unpacked("own-network"), task=team.TASK, module=team.Plain)


def test_a_registered_learner_is_known_by_its_name():
    @register_learner
    class Registered(team.Centroids):
        name = "fd30137-registered"

    train(model="fd30137-registered").model.save("saved")
    assert_predicts_as_stored(Model.load("saved", task=team.TASK), "own-sums", TRAINED)


def test_a_task_encodes_its_rows_as_documented():
    clinics = us130_app.partition(us130_app.load(WARD, task=team.TASK))
    rows = pd.read_csv(WARD).query("part == 'test'")
    assert list(clinics.readable) == HOSPITALS
    assert isinstance(clinics.test, Cohort)
    assert clinics.test.task.column_names == team.TASK.column_names
    assert clinics.test.labels.tolist() == (rows["died"] == "yes").tolist()
    assert len(clinics.test.values) == len(rows)
    design = clinics.test.design()
    assert design.shape == (len(rows), len(team.TASK.column_names))
    for column in (
        (rows["age"] - 60) / 12,
        rows["lactate"].fillna(2) - 2,
        np.log2(1 + rows["visits"]),
        rows["sex"] == "M",
        rows["stage"] == "late",
        (rows["pulse"] / rows["pressure"] - 0.7) / 0.2,
    ):
        assert np.abs(design - column.to_numpy(float)[:, None]).max(axis=0).min() < 1e-5, column.name


def test_a_task_makes_up_rows_that_it_reads():
    task = Task([Number("age", centre=60, unit=12), Category("sex", ["F", "M"])], "sepsis", site="hospital")
    rows = task.made_up(300, seed=1)
    assert len(rows) == 300
    assert set(rows) >= {"age", "sex", "sepsis", "hospital"}
    assert len(us130_app.partition(us130_app.load(rows, task=task)).readable) == rows["hospital"].nunique()
    assert task.without("sex").column_names == task.column_names[:1]


def test_a_task_file_changes_the_built_in_task():
    Path("less.toml").write_text('extends = "us130"\nwithout = ["race"]\n')
    data = us130_app.load(ENCOUNTERS, task="less.toml")
    assert us130_app.partition(data).test.task.column_names == US130.without("race").column_names


def test_a_feature_that_looks_at_other_rows_is_marked():
    def stays(rows):
        return {"stays": rows.groupby("mrn")["mrn"].transform("size")}

    result = train(task=team.TASK.adding(Number("stays"), derive=stays), model="logistic", rounds=1)
    assert result.metrics["leaks"] == ["stays"]


def test_a_result_has_its_tables_plots_and_adapted_models():
    clinics = us130_app.partition(us130_app.load(WARD, task="task.toml"))
    result = us130_app.simulate(clinics, "logistic-exact", seed=1, leave_one_out=True)
    rows = pd.read_csv("new.csv")
    adapted = pd.read_csv("adapted.csv")["probability"]
    np.testing.assert_allclose(result.adapted("east").predict(rows)["probability"], adapted, atol=1e-6)
    np.testing.assert_allclose(Model.load("run", clinic="east").predict(rows)["probability"], adapted, atol=1e-6)
    np.testing.assert_allclose(
        result.model.explain(rows)["log_odds"], pd.read_csv("explained.csv")["log_odds"], 0, 1e-5
    )
    by_clinic = result.by_clinic()["observed_expected"].unstack()
    assert list(by_clinic.index) == HOSPITALS
    assert "clustered_standard_error" in result.odds_ratios()
    assert result.methods()
    assert result.plot("roc").axes


@pytest.mark.filterwarnings("ignore::UserWarning")  # these patients are too few for a useful model
def test_a_private_run_states_its_guarantee():
    privacy = train(model="logistic", rounds=2, secure=True, epsilon=3, delta=1e-7).metrics["privacy"]
    assert (privacy["secure"], privacy["epsilon"], privacy["delta"], privacy["unit"]) == (True, 3, 1e-7, "patient")
    assert privacy.keys() >= {"rho", "cost", "secure_sum"}
    assert privacy["releases"][0].keys() >= {"name", "exchanges", "bound", "share"}
