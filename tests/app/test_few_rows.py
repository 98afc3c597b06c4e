"""A handful of test rows gives no verdict, and no figure to draw one from, wherever a result is shown."""

import re

import pandas as pd
import pytest

from clients.run.clinic import Trained
from clients.run.record import Record
from tests.helpers import plan_for
from us130_app import load, partition, simulate
from us130_app.report.privacy import account
from us130_app.tool import outputs
from us130_app.tool.monitor import Monitor

FIGURE = re.compile(r"\b[01]\.\d{3}|AUROC differs|a standard deviation of|Most important|data:image")


@pytest.fixture(scope="module")
def eight(frame):
    alive = frame[frame["discharge_disposition_id"] == 1]
    rows = pd.concat([alive[alive["readmitted"] == "<30"][:3], alive[alive["readmitted"] == "NO"][:5]])
    return rows.assign(patient_nbr=range(8))


@pytest.mark.parametrize("command", ["run --aggregator median", "compare --models svm --aggregators median --seeds 2"])
def test_in_the_terminal_and_the_report(command, us130, frame, eight, tmp_path):
    frame[:900].to_csv("train.csv")
    eight.to_csv("test.csv")
    common = "--data train.csv --test-data test.csv --clinics 3 --rounds 2 --out m"
    code, output, _ = us130(*command.split(), *common.split())
    assert code == 0
    # The cohort table comes from the training rows, so it stays.
    page = re.sub(r"(?s)<summary>The cohort</summary>.*?</details>", "", (tmp_path / "m/report.html").read_text())
    for shown in (output, page):
        assert "too few test rows" in shown
        assert FIGURE.findall(shown) == []


def test_in_a_notebook(dataset, eight):
    result = simulate(partition(dataset, 2, test=load(eight)), rounds=2)
    for shown in (repr(result), result._repr_html_()):
        assert "too few test rows" in shown
        assert FIGURE.findall(shown) == []
    assert result.table().isna().all(axis=None)
    assert "too few test rows" in result.plot("course").get_suptitle()
    assert 0 <= result.metrics["federated"]["auroc"] <= 1


def test_in_the_tools_outputs(model, eight, tmp_path):
    plan, rows = plan_for("logistic-exact"), load(eight).cohort
    trained = Trained(model, None, [], Record())
    log = {
        "model": "logistic-exact",
        "aggregator": "logistic_newton",
        "data": {"synthetic": True, "unreadable": [], "rows_left_out": {}, "notes": []},
        "cost": {"rounds": 1, "exchanges": 4, "seconds": 1.0},
        "attack": None,
        "weighting": "",
        "best_round": None,
        "set_aside": [],
        "suspects": [],
        "screening": None,
        "notes": [],
        "privacy": account(plan, trained.record),
    }
    history = {"seed": 0, "options": {}, "course": [{"round": 1, "auroc": 0.8}], "validation": [], "weights": {}}
    output = outputs.after_training(tmp_path.joinpath, trained, model, Monitor(print, "a", rows, rows), log, history)
    # The odds ratios come from the training rows, so they stay.
    for shown in (output.report, output.explanation.read_text().partition("The clearest odds ratios")[0]):
        assert "too few test rows" in shown
        assert FIGURE.findall(shown) == []
