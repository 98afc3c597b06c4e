"""A team's own task, model and rule, from its file to a tool that trains and predicts."""

import io
import json
import os
import runpy
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from platform_run import participant, runner_for
from sklearn.metrics import roc_auc_score
from stand_in import image_of, running_platform

from clients import Model, RunError
from clients.run.spec import RunSpec
from clients.tasks.task_file import as_task
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.archive import plan_from_terms
from us130_app.tool.config import ToolInput
from us130_app.tool.serving import register_tool_aggregators
from us130_app.tool.team import Team

# isort: split
from pyfedappwrap.engine.config.system_config import system_settings

TEAM = Path(__file__).parents[1] / "tasks/team.py"
SEPSIS = """
[outcome]
column = "sepsis"
[features.lactate]
centre = 2
[features.sex]
levels = ["F", "M"]
"""


@pytest.fixture(autouse=True)
def _imports_are_undone(monkeypatch, tmp_path, no_plots):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def defaults(tool):
    declared = yaml.safe_load((Path(tool) / "app.yml").read_text())["config"]["hyperparams"]
    return {item["name"]: item["default"] for item in declared}


@pytest.mark.usefixtures("test_mode_lock")
def test_one_team_file_goes_from_run_to_the_tools_prediction(us130, frame, tmp_path):
    Path("work").mkdir()
    shutil.copy(TEAM, "work/ours.py")
    frame[:1500].to_csv("rows.csv", index=False)
    frame[1500:2500].drop(columns="readmitted").to_csv("new.csv", index=False)
    task, net, rule = (f"work/ours.py:{name}" for name in ("TASK", "Net", "midhinge"))
    common = ("--task", task, "--option", "client.steps=3", "--option", "client.lr=0.3")
    simulated = (*common, "--data", "rows.csv", "--clinics", 3, "--rounds", 2)

    def predicted(model):
        code = ("--task", task, "--module", net)
        assert us130("predict", "--model", model, *code, "--data", "new.csv", "--out", "risks.csv")[0] == 0
        return pd.read_csv("risks.csv")

    assert us130("run", *simulated, "--model", net, "--aggregator", rule, "--no-baselines", "--out", "run")[0] == 0
    assert us130("compare", *simulated, "--models", net, "--aggregators", rule, "--out", "all")[0] == 0
    ran, (compared,) = (
        json.loads(Path("run/metrics.json").read_text()),
        json.loads(Path("all/report.json").read_text())["runs"],
    )
    assert (compared["model"], compared["aggregator"], compared["federated"]) == ("Net", "midhinge", ran["federated"])
    assert len(predicted("run")) == 1000

    assert us130("new-tool", "tool", *common, "--model", net, "--aggregator", rule)[0] == 0
    main = Path("tool/main.py")
    main.write_text(main.read_text().replace("TEST_SETTINGS = {}", 'TEST_SETTINGS = {"federated_rounds": 5}'))
    ended = subprocess.run(
        [sys.executable, "-m", "main"],
        cwd="tool",
        env=os.environ | {"TEST_MODE": "true"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    assert (defaults("tool")["model"], defaults("tool")["aggregator"]) == ("Net", "midhinge")
    by_command, saved = predicted("tool/model"), Path("tool/model/model.json").read_bytes()
    assert {"norm.running_var", "embeddings.0.weight"} < json.loads(saved)["parameters"]["state"].keys()
    assert json.loads(saved)["task"]["derived"] == ["visits"]

    shutil.rmtree("work")
    image = image_of(tmp_path / "tool", {"model.json": saved}, tmp_path / "image")
    with running_platform(tmp_path / "volumes") as platform:
        container = platform.start("predictor", image)
        platform.wait(lambda one: one.said("DATA_LIST_CLIENT_SEND"), [container])
        platform.predict(container, inputData={"data": platform.upload(Path("new.csv").read_bytes())})
    assert container.error is None
    by_tool = pd.read_csv(io.BytesIO(container.outputs["predictions.csv"]))
    pd.testing.assert_frame_equal(by_tool, by_command, check_exact=True)
    assert by_tool["probability"].nunique() > 900


@pytest.mark.parametrize(("name", "coordinator_has_rows"), [("LDA", False), ("Net", False), ("RIDGE", True)])
def test_a_tool_for_another_table_trains_saves_and_predicts(name, coordinator_has_rows, us130, tmp_path, monkeypatch):
    write({"sepsis.toml": SEPSIS, "ours.py": TEAM.read_text()})
    options = ("--option", "client.steps=8", "--option", "client.lr=0.5") if name == "Net" else ()
    assert us130("new-tool", "tool", "--task", "sepsis.toml", "--model", f"ours:{name}", *options)[0] == 0
    texts = [file.read_text() for file in Path("tool").iterdir() if file.is_file() and file.name != "ours.py"]
    assert not any(word in text.lower() for text in texts for word in ("readmi", "diabet", "encounter"))
    assert defaults("tool")["federated_rounds"] == ("23" if name == "Net" else "4")

    monkeypatch.chdir("tool")
    sys.path.insert(0, os.getcwd())
    monkeypatch.setattr(system_settings, "model_dir", str(tmp_path / "model"))
    monkeypatch.setattr(system_settings, "output_dir", str(tmp_path))
    made = {}
    monkeypatch.setattr("us130_app.serve", lambda extra, settings, **own: made.update(own), raising=False)
    runpy.run_path("main.py", run_name="__main__")
    own = made | {"task": as_task(made["task"])}
    data = Path("test_data/synthetic.csv").absolute()
    files = {"a": data if coordinator_has_rows else None, "b": data, "c": data}
    runner = runner_for(
        [participant(clinic, tmp_path, file, {"federated_rounds": 6}) for clinic, file in files.items()]
    )
    register_tool_aggregators(runner, {}, **own)
    apps = {clinic: ReadmissionTool(**own) for clinic in files}
    monkeypatch.setattr(ReadmissionTool, "_local_baseline", lambda *arguments: None)
    results = runner.run(apps)
    assert [result.error for result in results.values()] == [None] * 3

    # The coordinator makes the same model from the replies alone.
    shutil.rmtree(tmp_path / "model")
    runner._aggregators["metrics"].save_model(results["a"].result)
    assert (tmp_path / "model/model.json").read_text() == apps["b"].model.to_json()
    assert Model.load(tmp_path / "model", module=own["models"]).name == name
    risks, rows = (
        pd.read_csv(ReadmissionTool(**own).run_prediction(ToolInput(data=data)).predictions),
        pd.read_csv(data),
    )
    assert rows["row_id"].str.startswith("synthetic-").all()
    assert roc_auc_score(rows["sepsis"], risks["probability"]) > 0.7


def test_a_coordinator_with_other_first_weights_makes_no_model():
    one, other = (Team(models={"net": torch.nn.Linear(244, 1)}) for _ in range(2))
    terms = one.plan(RunSpec(model="net"), exchanges=5).terms()
    assert plan_from_terms(terms, 5, one).rounds == 2
    with pytest.raises(RunError, match="unlike the clinics'"):
        plan_from_terms(terms, 5, other)


def test_imported_files_are_copied_and_nothing_else(us130):
    write(
        {
            "lab/nets.py": "import shapes\nfrom torch import nn\nNET = nn.Linear(shapes.COLUMNS, 1)\n"
            "def later():\n    import statsmodels, not_installed\n    from parts.deep import more\n",
            "lab/shapes.py": "COLUMNS = 244",
            "lab/parts/deep.py": "more = 1",
            "lab/parts/patients.csv": "real,rows",
            "lab/unused.py": "",
            "my_aggregator.py": "import aggregators\nmean = lambda: aggregators.create('median')",
        }
    )
    assert us130("new-tool", "tool", "--models", "lab/nets.py:NET,svm", "--aggregator", "my_aggregator:mean")[0] == 0
    found = {file.relative_to("tool").as_posix() for kind in ("py", "csv") for file in Path("tool").rglob(f"*.{kind}")}
    assert found == {"main.py", "nets.py", "shapes.py", "parts/deep.py", "my_aggregator.py", "test_data/synthetic.csv"}
    assert Path("tool/requirements.txt").read_text().split()[2:-1] == [f"statsmodels=={version('statsmodels')}"]
    assert (defaults("tool")["model"], defaults("tool")["aggregator"]) == ("NET", "my_aggregator-mean")

    def started():
        del sys.modules["nets"]
        return runpy.run_path("tool/main.py")

    first, second = started(), started()
    np.testing.assert_array_equal(*(one["OWN_MODELS"]["NET"].weight.detach() for one in (first, second)))
    assert first["OWN_AGGREGATORS"]["my_aggregator-mean"].name == "median"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model a/ours.py:LDA --aggregator median", "LDA cannot be trained with median"),
        ("--model a/ours.py:Net --option client.hidden=3", "has no such option"),
        ("--model logistic,a/ours.py:TASK", "cannot train an object of type"),
        ("--aggregator mean,medain", "no aggregator 'medain'"),
        ("--model a/ours.py:Net --aggregator b/ours.py:midhinge", "have one name; rename one"),
        ("--model a/main.py:Net", "a tool has a main.py of its own"),
        ("--option buffers=a,b", "splits options at commas"),
    ],
)
def test_what_the_tool_could_not_run_is_refused_and_nothing_is_written(arguments, message, us130):
    write(dict.fromkeys(("a/ours.py", "b/ours.py", "a/main.py"), TEAM.read_text()))
    code, _, error = us130("new-tool", "tool", *arguments.split())
    assert (code, message in error, Path("tool").exists()) == (2, True, False), error
