import os
import re
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest
import yaml
from platform_run import over_http, participant, respond, runner_for, serving
from pydantic import TypeAdapter
from scipy.special import logit
from sklearn.metrics import roc_auc_score
from stand_in import BLANK_ENTRY

import us130_app
from aggregators import Aggregator
from aggregators.sums.metrics import MetricsAggregator
from clients import InputError, Model
from clients.learners.catalogue import LEARNERS
from clients.run.clinic import digest
from clients.run.options import parse_options
from clients.targets.binary import intercept_shift
from clients.tasks.cohort import Cohort, held_out
from tests.helpers import plan_for
from us130_app.runtime.federate import federate
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.config import ToolConfig, ToolInput
from us130_app.tool.scaffold import write_tool
from us130_app.tool.workarounds import download

# isort: split
from pyfedappwrap.engine.config.system_config import system_settings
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


@pytest.mark.usefixtures("test_mode_lock")
@pytest.mark.parametrize(
    "settings", [{}, {"model": "svm", "aggregator": "my_rule", "aggregator_options": "max_weight=0.5"}]
)
def test_test_mode_really_trains(settings, tool, tmp_path, clinics):
    ended, folder = run_in_test_mode(tool, tmp_path, with_settings(settings))
    assert ended.returncode == 0, ended.stderr
    model = Model.load(folder / "model")
    assert (model.name, model.synthetic) == (settings.get("model", "logistic"), True)
    assert roc_auc_score(clinics.test.labels, model.probabilities(clinics.test)) > 0.57


@pytest.mark.usefixtures("test_mode_lock")
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (with_settings({"aggregator": "krum"}), "krum needs at least 5 clients"),
        # Had anyone waited for the SDK's timeout, that would be the cause.
        (with_settings({"aggregator": "nobody"}), "there is no aggregator 'nobody'"),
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

    adapted, shift = (
        Model.load(output.predictions.parent, clinic="b"),
        float(re.search(r"shift to (\S+)\.", output.report)[1]),
    )
    assert shift == pytest.approx(intercept_shift(model.probabilities(train), train.labels), abs=0.005)
    np.testing.assert_allclose(
        pd.read_csv(output.predictions)["adapted_probability"], adapted.probabilities(validation)
    )
    assert adapted.calibration.intercept - model.calibration.intercept == pytest.approx(shift, abs=0.005)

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
        risks, adapting = pd.read_csv(predicted.predictions)["probability"], ReadmissionTool()
        adapting.config = ToolConfig(intercept_shift=0.5)
        shifted = pd.read_csv(adapting.run_prediction(ToolInput(data=files["c"])).predictions)["probability"]
    np.testing.assert_allclose(logit(shifted), logit(risks) + 0.5, atol=1e-5)
    assert list(pd.read_csv(predicted.predictions)["encounter_id"]) == list(pd.read_csv(files["c"])["encounter_id"])
    assert all(asdict(predicted)[key] for key in ("coefficients", "explanation", "report"))


class Tutorial:
    """In the tutorial's style. Its result depends on the order of the payloads."""

    def aggregate(self, data, n_clients, meta):
        return {"vector": np.average([one["vector"] for one in data], 0, np.arange(len(data)) + 1).tolist()}


@pytest.mark.parametrize(
    ("name", "aggregator"),
    [(name, None) for name in LEARNERS] + [("logistic", name) for name in ("fedcrf", "crowd", "scaffold", "tutorial")],
)
def test_over_http_any_ids_give_the_simulators_model(name, aggregator, files, in_tool, tmp_path, monkeypatch):
    monkeypatch.setattr(ReadmissionTool, "_results", lambda *arguments, **more: None)
    monkeypatch.setattr(ReadmissionTool, "send_output", lambda *arguments: None)
    exchanges, extra = {"boosting": 24, "logistic-exact": 11, "forest": 4}.get(name, 9), {"tutorial": Tutorial()}
    settings = {"model": name, "aggregator": aggregator, "aggregator_options": QUICK.get(name)}
    # A simulated clinic's name seeds it as a deployed clinic's rows do. The tool's ids sort the other way round.
    rows = {file: split(file)[0] for file in files.values()}
    in_order = sorted(rows, key=lambda file: digest(rows[file]))
    renamed = dict(zip("zyx", in_order, strict=True))
    errors, apps = over_http(tmp_path, renamed, settings | {"federated_rounds": exchanges}, extra)
    assert errors == dict.fromkeys(renamed)

    monkeypatch.setattr(Aggregator, "random_ids", True)
    options = parse_options(QUICK.get(name, "").split())
    plan = plan_for(name, extra.get(aggregator, aggregator), options, exchanges=exchanges - 1)  # it has no evaluation
    simulated = federate({digest(rows[file]): rows[file] for file in in_order}, plan).model
    assert [app.model.to_json() == simulated.to_json() for app in apps.values()] == [True] * 3


def test_clinics_with_other_rows_draw_other_random_numbers(files):
    assert len({digest(split(file)[0]) for file in files.values()}) == 3


def test_a_null_hyperparameter_takes_app_ymls_default_or_else_the_tools(tool, tmp_path, monkeypatch):
    declared = yaml.safe_load((tool / "app.yml").read_text())
    by_name = {item["name"]: item for item in declared["config"]["hyperparams"]}
    by_name["model"]["default"], by_name["aggregator_options"]["default"] = "svm", "trim=1"
    declared["config"]["hyperparams"].remove(by_name["seed"])
    (tmp_path / "app.yml").write_text(yaml.safe_dump(declared))
    (tmp_path / "README.md").touch()
    monkeypatch.chdir(tmp_path)
    read = TypeAdapter(ReadmissionTool().c_type).validate_python
    defaults = ToolConfig(model="svm", aggregator_options="trim=1")
    assert read(dict.fromkeys(by_name)) == read({}) == read(None) == defaults
    assert read({"seed": "", "aggregator_options": "", "federated_rounds": "9"}) == ToolConfig(9, "svm")


@pytest.mark.parametrize(
    ("app_yml", "cause"),
    [
        ("[", "is missing or damaged"),
        (yaml.safe_dump({"info": BLANK_ENTRY, "config": BLANK_ENTRY["appConfig"]}), "must declare one input"),
    ],
    ids=["damaged", "blank"],
)
def test_an_unusable_app_yml_is_named(app_yml, cause, tmp_path, monkeypatch):
    (tmp_path / "app.yml").write_text(app_yml)
    (tmp_path / "README.md").touch()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        ReadmissionTool()


def test_with_nothing_to_connect_to_no_engine_is_made(in_tool, monkeypatch):
    monkeypatch.setattr("us130_app.tool.workarounds.new_engine", lambda runner: pytest.fail("it would log in"))
    with pytest.raises(SystemExit, match="set TEST_MODE=true"):
        us130_app.serve()


def test_prediction_without_a_model_points_at_the_image(in_tool, files):
    with pytest.raises(InputError, match="no trained model.*dockerignore"):
        ReadmissionTool().run_prediction(ToolInput(data=files["a"]))


def test_a_key_goes_to_the_platforms_own_host_only(tmp_path, monkeypatch):
    keys, seen = {"X-API-Key": "key", "Authorization": "Bearer token"}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((f"http://{self.headers['Host']}{self.path}", [key for key in keys if key in self.headers]))
            onward = {"/secret": "/moved", "/moved": f"{elsewhere}/stored"}.get(self.path)
            respond(self, 302, Location=onward) if onward else respond(self, 200, b"rows")

    with serving(Handler) as platform, serving(Handler) as elsewhere:
        monkeypatch.setattr(system_settings, "http_url", f"{platform}/testembed/")
        assert download(f"{elsewhere}/secret", keys, tmp_path).read_bytes() == b"rows"
    assert seen == [(f"{platform}/secret", list(keys)), (f"{platform}/moved", list(keys)), (f"{elsewhere}/stored", [])]


@pytest.mark.parametrize(("flags", "first_installs"), [((), 1), (("--cuda",), 0)])
def test_the_image_gets_torch_for_the_cpu_unless_cuda_is_asked_for(flags, first_installs, us130, tmp_path):
    """Runs the Dockerfile's step in a shell, with a pip that only repeats its arguments."""
    assert us130("new-tool", "made", *flags)[0] == 0
    argument, step = re.search(r"ARG (.*)\nRUN ((?s:.*?)fi)\n", (tmp_path / "made/Dockerfile").read_text()).groups()
    script = f'pip() {{ echo "$@"; cat torch.txt; }}; {argument}; {step.replace("/tmp/", "")}'
    printed = subprocess.run(["sh", "-c", script], cwd="made", capture_output=True, text=True, check=True).stdout
    assert printed.count("/whl/cpu") == printed.count("\ntorch==") == first_installs


def test_a_small_clinic_without_ids_takes_part_and_gets_no_verdict(files, frame, in_tool, tmp_path):
    bare = frame[:150].drop(columns=["encounter_id", "patient_nbr"])
    bare.assign(race=["Martian"] * 7 + ["Asian"] * 143).to_csv(tmp_path / "bare.csv")
    files, metrics = {"a": files["a"], "b": tmp_path / "bare.csv"}, Metrics(dict)
    clinics = [participant(clinic, tmp_path, file, {"federated_rounds": 5}) for clinic, file in files.items()]
    results = runner_for(clinics, ws_client=metrics).run({clinic: ReadmissionTool() for clinic in files})
    for expected in ("a patient may be on both sides", "bare.csv: some unknown values", "too few test rows"):
        assert expected in results["b"].result.report
    assert [clinic for clinic in files if (clinic, MetricName.VAL_AUC.local()) in metrics] == ["a"]


@pytest.mark.parametrize("coordinator_has_rows", [True, False])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"aggregator": "krum", "federated_rounds": 5000}, "krum needs at least 5 clients"),
        # After the last exchange, none is left in which the clinics could stop the run.
        ({"federated_rounds": 4}, "the last exchange breaks"),
    ],
)
def test_over_http_a_failed_round_ends_everyone(
    settings, cause, coordinator_has_rows, files, in_tool, tmp_path, monkeypatch
):
    def breaks(*arguments):
        raise ValueError("the last exchange breaks")

    monkeypatch.setattr(MetricsAggregator, "combine", breaks)
    errors, _ = over_http(tmp_path, files if coordinator_has_rows else files | {"a": None}, settings)
    assert [cause in error for error in errors.values()] == [True] * 3
    assert not (tmp_path / "model").exists()
