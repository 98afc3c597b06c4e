"""A team's models on the command line."""

import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import tomli_w

from clients.tasks.task_file import task_content

TEAM = Path(__file__).with_name("team.py")
QUICK = ("--rounds", 2, "--option", "client.steps=3")


@pytest.fixture
def data(ward, sepsis, tmp_path, monkeypatch, no_plots):
    """The arguments that name the ward's table and its task."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    ward.to_csv(tmp_path / "ward.csv", index=False)
    (tmp_path / "task.toml").write_text(tomli_w.dumps(task_content(sepsis)), encoding="utf-8")
    return "--data", "ward.csv", "--task", "task.toml"


@pytest.mark.parametrize(("name", "needs_code"), [("LDA", True), ("RIDGE", False)])
def test_run_saves_what_predict_opens(name, needs_code, us130, data):
    assert us130("run", *data, "--model", f"{TEAM}:{name}", "--no-baselines", "--out", "run")[0] == 0
    assert json.loads(Path("run/metrics.json").read_text())["model"] == name
    predict = ("predict", "--model", "run", "--data", "ward.csv", "--out", "risks.csv")
    code, _, error = us130(*predict)
    assert (code, "--module" in error) == ((2, True) if needs_code else (0, False))
    assert us130(*predict, "--module", f"{TEAM}:{name}")[0] == 0
    assert len(pd.read_csv("risks.csv")) == 640


def test_compare_keeps_models_of_one_name_apart(us130, data):
    shutil.copy(TEAM, "rival.py")
    with open("rival.py", "a") as file:
        file.write("\nNet.activate = lambda self, hidden: hidden.tanh()\nlogistic = RIDGE\n")
    models = "logistic,team:Net,rival:Net,rival:logistic,team:LDA"
    assert us130("compare", *data, "--models", models, *QUICK, "--out", "all")[0] == 0
    runs = json.loads(Path("all/report.json").read_text())["runs"]
    assert [run["model"] for run in runs] == ["logistic", "team-Net", "rival-Net", "own-logistic", "LDA"]
    assert len({run["pooled"]["brier"] for run in runs}) == 5
