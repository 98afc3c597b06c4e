import os
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import yaml
from platform_run import across_processes, participant, runner_for
from sklearn.metrics import roc_auc_score

import us130_app
from clients import InputError, Model
from clients.learners.catalogue import LEARNERS
from clients.run.options import parse_options
from clients.run.plan import Plan
from clients.tables.cohort import Cohort, held_out
from us130_app.runtime.federate import federate
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.config import ToolConfig, ToolInput
from us130_app.tool.scaffold import write_tool

# isort: split
from pyfedappwrap.learning.metrics import EVAL_METRICS, MetricName

QUICK = {"mlp": "client.steps=20", "forest": "client.trees=5"}


def split(file):
    cohort = us130_app.load(file).cohort
    kept = held_out(cohort.patients, 0.2)
    return cohort.take(~kept), cohort.take(kept)


def test_the_folder_is_complete_and_never_overwritten(tool, tmp_path):
    names = {
        "main.py",
        "my_aggregator.py",
        "app.yml",
        "README.md",
        "Dockerfile",
        "requirements.txt",
        ".env.example",
        "test_data",
        "vendor",
    }
    assert {entry.name for entry in tool.iterdir()} >= names
    declared = yaml.safe_load((tool / "app.yml").read_text())["config"]["hyperparams"]
    assert ToolConfig(**{item["name"]: item["default"] for item in declared}) == ToolConfig()
    assert {item["name"] for item in declared} == set(asdict(ToolConfig()))
    wheel = tool / (tool / "requirements.txt").read_text().split()[-1]
    assert "us130_app/report/templates/report.html" in zipfile.ZipFile(wheel).namelist()
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(InputError, match="not empty"):
        write_tool(tmp_path)
    assert [entry.name for entry in tmp_path.iterdir()] == ["mine.txt"]


def run_in_test_mode(tool, tmp_path, edit):
    folder = shutil.copytree(tool, tmp_path / "copy")
    shutil.copy(folder / ".env.example", folder / ".env")
    edit(folder)
    ended = subprocess.run(
        [sys.executable, "-m", "main"],
        cwd=folder,
        env=os.environ | {"TEST_MODE": "true"},
        capture_output=True,
        text=True,
    )
    return ended, folder


def with_settings(settings):
    return lambda folder: (main := folder / "main.py").write_text(
        main.read_text().replace("TEST_SETTINGS = {}", f"TEST_SETTINGS = {settings}")
    )


@pytest.mark.parametrize(
    "settings", [{}, {"model": "svm", "aggregator": "my_rule", "aggregator_options": "max_weight=0.5"}]
)
def test_test_mode_really_trains(settings, tool, tmp_path, clinics):
    ended, folder = run_in_test_mode(tool, tmp_path, with_settings(settings))
    assert ended.returncode == 0, ended.stderr
    model = Model.load(folder / "model")
    assert (model.name, model.synthetic) == (settings.get("model", "logistic"), True)
    assert roc_auc_score(clinics.test.labels, model.probabilities(clinics.test)) > 0.57


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (with_settings({"aggregator": "krum"}), "krum needs at least 5 clients"),
        (lambda folder: (folder / "test_data/synthetic.csv").write_text("a,b\n1,2\n"), "has no header row"),
        (lambda folder: (folder / ".env").write_text("DP__ENABLED=true\n"), "DP switch is on"),
        (with_settings({"modle": "svm"}), "disagree with the tool on modle"),
    ],
)
def test_test_mode_fails_loudly(edit, cause, tool, tmp_path):
    ended, _ = run_in_test_mode(tool, tmp_path, edit)
    assert ended.returncode == 1
    assert cause in ended.stderr.splitlines()[-1]


class Metrics(defaultdict):
    """Listens where the platform's websocket would."""

    def send(self, event):
        if metric := getattr(event.message, "metric", None):
            self[event.message.worker_id, metric][int(event.message.x)] = float(event.message.value)


@pytest.mark.parametrize("name", LEARNERS)
def test_a_run_gives_outputs_metrics_and_a_model_that_predicts(name, files, in_tool, tmp_path):
    settings, metrics = {"model": name, "aggregator_options": QUICK.get(name, "")}, Metrics(dict)
    runner = runner_for(
        [participant(clinic, tmp_path, file, settings) for clinic, file in files.items()], ws_client=metrics
    )
    results = runner.run({clinic: ReadmissionTool() for clinic in files})
    assert [result.error for result in results.values()] == [None] * 3
    model, output = Model.load(tmp_path / "model"), results["b"].result
    train, validation = split(files["b"])
    np.testing.assert_allclose(pd.read_csv(output.predictions)["probability"], model.probabilities(validation))
    assert len(pd.read_csv(output.coefficients)) > 30
    assert "Across all clinics" in output.explanation.read_text()
    assert "SYNTHETIC" in output.report

    everyone = Cohort.joined([split(file)[1] for file in files.values()])
    federated = float(output.report.partition("Across all clinics: AUROC ")[2].partition(",")[0])
    assert federated == pytest.approx(roc_auc_score(everyone.labels, model.probabilities(everyone)), abs=0.001)

    assert {metric for clinic, metric in metrics if clinic == "b"} == {m.value for m in MetricName} | {
        m.local() for m in EVAL_METRICS
    }
    course = metrics["b", "val_auc"]
    assert list(course) == list(range(1, len(metrics["b", "round_seconds"]) + 2))
    assert course[len(course)] == pytest.approx(roc_auc_score(validation.labels, model.probabilities(validation)))
    assert metrics["b", "n_samples_val"] == {0: -(-len(validation) // 10) * 10}
    assert len(train) <= metrics["b", "n_samples_train"][0] < len(train) + 100

    saved = (tmp_path / "model/model.json").read_text()
    shutil.rmtree(tmp_path / "model")
    last = results["a"].result
    assert runner._aggregators[last["aggregator"]].save_model(last) == "model.json"
    assert (tmp_path / "model/model.json").read_text() == saved

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyfedappwrap.engine.config.system_config.system_settings.output_dir", str(tmp_path))
        predicted = ReadmissionTool().run_prediction(ToolInput(data=files["c"]))
    assert list(pd.read_csv(predicted.predictions)["encounter_id"]) == list(pd.read_csv(files["c"])["encounter_id"])
    assert all(asdict(predicted)[key] for key in ("coefficients", "explanation", "report"))


@pytest.mark.parametrize("name", LEARNERS)
def test_processes_over_http_give_the_simulators_model(name, tool, files, tmp_path, clinics):
    settings = {"model": name, "aggregator_options": QUICK.get(name, "")}
    assert across_processes(tool, tmp_path, files, settings) == dict.fromkeys(files)
    plan = Plan.build(
        name, None, parse_options(settings["aggregator_options"].split()), rounds=21 - (name == "boosting")
    )
    simulated = federate({clinic: split(file)[0] for clinic, file in files.items()}, plan).model
    for clinic in files:
        model = Model.load(tmp_path / clinic / "model")
        np.testing.assert_allclose(model.probabilities(clinics.test), simulated.probabilities(clinics.test), atol=1e-6)


def test_a_small_clinic_without_ids_takes_part_and_gets_no_verdict(files, frame, in_tool, tmp_path):
    bare = frame[:150].drop(columns=["encounter_id", "patient_nbr"])
    bare.assign(race=["Martian"] * 7 + ["Asian"] * 143).to_csv(tmp_path / "bare.csv")
    files, metrics = {"a": files["a"], "b": tmp_path / "bare.csv"}, Metrics(dict)
    clinics = [participant(clinic, tmp_path, file, {"federated_rounds": 5}) for clinic, file in files.items()]
    results = runner_for(clinics, ws_client=metrics).run({clinic: ReadmissionTool() for clinic in files})
    for expected in ("a patient may be on both sides", "bare.csv: some unknown values", "too few test rows"):
        assert expected in results["b"].result.report
    assert [clinic for clinic in files if (clinic, MetricName.VAL_AUC.local()) in metrics] == ["a"]


def test_over_http_a_failed_round_ends_every_process(tool, files, tmp_path):
    errors = across_processes(tool, tmp_path, files, {"aggregator": "krum", "federated_rounds": 5000})
    assert all("krum needs at least 5 clients" in error for error in errors.values())


def test_over_http_a_bad_file_costs_only_its_clinic(tool, files, tmp_path):
    (tmp_path / "bad.csv").write_text("nothing useful")
    errors = across_processes(tool, tmp_path, files | {"b": tmp_path / "bad.csv"}, {"federated_rounds": 5})
    assert (errors["a"], errors["c"]) == (None, None)
    assert "has no header row" in errors["b"]
