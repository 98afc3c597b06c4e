"""The deployed tool with the hyperparameter `secure`."""

import json
import re
import shutil
from collections import defaultdict
from types import SimpleNamespace

import pandas as pd
import pytest
from platform_run import participant, runner_for
from readable import readable
from sklearn.metrics import roc_auc_score
from stand_in import running_platform

import us130_app
from aggregators.sums import calibration
from aggregators.sums.metrics import MetricsAggregator
from clients import InputError, Model, RunError
from clients.learners.linear.averaged import LogisticLearner
from clients.tasks.cohort import held_out
from us130_app.tool import archive
from us130_app.tool.app import ReadmissionTool

# isort: split
from pyfedappwrap.engine.tests.federated.controller import FLNetInMemoryController

pytestmark = pytest.mark.timeout(200)
SETTINGS = {"federated_rounds": 8, "aggregator_options": "client.steps=10", "secure": "true"}
KNOWN_FILES = ("predictions.csv", "coefficients.csv", "explanation.html", "model.json", "adapted.json", "record.csv")
UPLOADS = (*KNOWN_FILES[:4], "report", "aggregator_aggregatorId", "aggregator_result", "clientId", "result")


@pytest.fixture(scope="module")
def deployed(tool, files, tmp_path_factory):
    """A secure run in real processes: the containers, the clinics' files, and each exchange's relayed payloads.

    The files are there before the tools start. Clinic b has an odd value in row 42, and c has few rows.
    """
    folder, exchanges = tmp_path_factory.mktemp("deployed"), defaultdict(list)
    relay = FLNetInMemoryController.send_data_to_aggregator

    def listening(self, sender, request, data):
        exchanges[request.communication_id].append(json.loads(data))
        return relay(self, sender, request, data)

    odd, few = (pd.read_csv(files[name], dtype=str, keep_default_na=False) for name in "bc")
    odd.loc[40, "race"] = "Martian"
    files = files | {"b": folder / "b.csv", "c": folder / "c.csv"}
    odd.to_csv(files["b"], index=False)
    few[:110].to_csv(files["c"], index=False)
    with pytest.MonkeyPatch.context() as patch, running_platform(folder / "volumes") as platform:
        patch.setattr(FLNetInMemoryController, "send_data_to_aggregator", listening)
        everyone = [platform.start(n, shutil.copytree(tool, folder / n), file=file) for n, file in files.items()]
        platform.wait(lambda container: container.said("DATA_LIST_CLIENT_SEND"), everyone)
        greetings = [container.messages for container in everyone]
        platform.train(files, SETTINGS)
    for container, earlier in zip(everyone, greetings, strict=True):
        container.messages += earlier
    return everyone, files, exchanges


def test_across_processes_nothing_of_a_clinic_reaches_the_coordinator(deployed):
    everyone, files, exchanges = deployed
    assert [container.error for container in everyone] == [None] * 3
    assert everyone[0].model == everyone[1].model == everyone[2].model != {}
    kept = [held_out(us130_app.load(file).cohort.patients, 0.2) for file in files.values()]
    counts = [int(rows.sum()) for one in kept for rows in (one, ~one)]
    assert [len(payloads) for payloads in exchanges.values()] == [2] * 8
    assert readable(exchanges.values(), counts, complete=False) == set()
    for container in everyone:
        assert container.outputs["predictions.csv"].split()[0] == b"withheld"
        assert "totals over 3 clinics" in container.outputs["report"]
        assert b"What could the coordinator learn?" in container.outputs["explanation.html"]


def all_that_left(container):
    """By name, as text: the uploads, every file of the output folder, the process's log, and its messages."""
    files = [container.volumes / "log", *(container.volumes / "output").rglob("*")]
    found = {f"uploaded {name}": content for name, content in (container.outputs | container.model).items()}
    found |= {file.name: file.read_bytes() for file in files if file.is_file()}
    found["messages"] = json.dumps(container.messages)
    return {name: text.decode() if isinstance(text, bytes) else str(text) for name, text in found.items()}


def metrics_of(container):
    sent = [message["message"] for message in container.messages if isinstance(message["message"], dict)]
    return [(message["metric"], float(message["value"])) for message in sent if message.get("metric")]


def test_nothing_that_leaves_a_clinic_names_or_quotes_a_row(deployed):
    everyone, files, _ = deployed
    for container, file in zip(everyone, files.values(), strict=True):
        left, ids = all_that_left(container), set(pd.read_csv(file)["encounter_id"])
        assert {"log", "messages", "uploaded explanation.html", "explanation.html"} <= left.keys()
        for name, text in left.items():
            assert not ids & set(re.findall(r"synthetic-[\w-]+", text)), name
            assert not re.search(r"Martian|\brow \d", text), name
    assert ["There are notes" in container.outputs["report"] for container in everyone[:2]] == [False, True]


def test_a_clinics_own_figures_are_rounded_and_withheld_for_few_rows(deployed):
    (coordinator, large, small), files, _ = deployed
    for container in (coordinator, large, small):
        assert all(value == round(value, 2) for _, value in metrics_of(container))
        left = all_that_left(container)
        # The figures across all clinics, and the global model, are the same everywhere. The rest is the clinic's own.
        for name in ("uploaded report", "explanation.html", "coefficients.csv", "predictions.csv", "adapted.json"):
            own = set(re.findall(r"\d\.\d{3,}", left.get(name, "")))
            for other in (coordinator, large, small):
                assert own <= set(re.findall(r"\d\.\d{3,}", all_that_left(other).get(name, ""))), name
        assert not re.search("<img|<svg", left["explanation.html"])
        assert set(left) <= {"log", "messages", "aggregated.csv", *KNOWN_FILES, *(f"uploaded {n}" for n in UPLOADS)}

    def figures(container):
        return {name for name, _ in metrics_of(container) if not re.match(r"n_|.*_seconds", name)}

    # Only its training rows have 100 events, so only those give a rate of counts.
    ranks = {f"{rows}_{figure}" for rows in ("train", "val", "local_val") for figure in ("auc", "auprc")}
    assert figures(large) == ranks | {"train_accuracy"}
    assert figures(small) == set()
    assert "own figures are withheld" in small.outputs["report"]
    assert ["adapted.json" in all_that_left(container) for container in (large, small)] == [True, False]

    rows = us130_app.load(files["b"]).cohort
    rows = rows.take(held_out(rows.patients, 0.2))
    auroc = roc_auc_score(rows.labels, Model.load(large.volumes / "output").probabilities(rows))
    assert f"the global model has AUROC {auroc:.2f}," in large.outputs["report"]
    assert [value for name, value in metrics_of(large) if name == "val_auc"][-1] == round(auroc, 2)


@pytest.fixture
def train(in_tool, tmp_path, monkeypatch):
    monkeypatch.setattr("us130_app.tool.outputs.render", lambda *arguments, **more: "<html>")
    logged = []
    socket = SimpleNamespace(send=lambda message: logged.append(str(message)))

    def run(files, **settings):
        members = [participant(name, tmp_path, file, SETTINGS | settings) for name, file in files.items()]
        run.apps = {name: ReadmissionTool() for name in files}
        return {name: result.error for name, result in runner_for(members, ws_client=socket).run(run.apps).items()}

    run.logged = logged
    return run


def test_evaluation_is_the_plain_one_although_a_clinic_lacks_a_group(train, files, tmp_path, monkeypatch):
    figures, finalize = [], MetricsAggregator.finalize
    monkeypatch.setattr(MetricsAggregator, "finalize", lambda *given: figures.append(finalize(*given)) or figures[-1])
    rows = pd.read_csv(files["c"], dtype=str, keep_default_na=False)
    rows[rows["gender"] == "Male"].to_csv(tmp_path / "men.csv", index=False)
    for settings in ({"federated_rounds": 27}, {"federated_rounds": 24, "secure": False}):
        errors = train(files | {"c": tmp_path / "men.csv"}, model="boosting", aggregator_options="", **settings)
        assert not any(errors.values())
    secure, plain = figures
    assert secure["groups"].keys() == plain["groups"].keys()
    for name in ("brier", "mean_probability"):  # a secure run takes these from the bins
        assert secure["overall"].pop(name) == pytest.approx(plain["overall"].pop(name), abs=2e-4)
    assert secure["overall"] == plain["overall"]
    for name, group in secure["groups"].items():
        assert group.pop("calibration", []) == []
        assert group.items() <= plain["groups"][name].items()
        assert group["suppressed"] or {"recall", "false_positive_rate", "event_rate"} < group.keys()
    assert sum(not group["suppressed"] for group in secure["groups"].values()) >= 2


def test_a_coordinator_with_a_bad_file_uploads_no_cell_and_still_publishes_the_model(train, files, tmp_path):
    (tmp_path / "bad.csv").write_text(files["a"].read_text().replace("[70-80)", "Jane Doe"))
    assert not any(train(files | {"a": tmp_path / "bad.csv", "d": files["a"]}).values())
    said = (tmp_path / "a/output/predictions.csv").read_text()
    assert ("bad.csv cannot be used" in said, "Jane" in said) == (True, False)
    assert train.apps["a"].model.to_json() == train.apps["b"].model.to_json()


def written(folder):
    return "".join(file.read_text() for file in folder.glob("*/output/*"))


@pytest.mark.parametrize("kind", [ValueError, InputError, RunError])
def test_the_text_of_an_error_in_training_stays_in_the_clinic(kind, train, files, tmp_path, monkeypatch):
    payload = LogisticLearner.payload

    def quoting(learner):
        if learner.job.client_id == "d":
            raise kind("Jane Doe")
        return payload(learner)

    monkeypatch.setattr(LogisticLearner, "payload", quoting)
    assert not any(train(files | {"d": files["a"]}).values())
    left = written(tmp_path) + "".join(train.logged)
    assert ("Jane" in left, f"{kind.__name__} (test_secure_tool.py, line" in left) == (False, True)


def test_the_text_of_a_baselines_error_stays_in_the_clinic(train, files, tmp_path, monkeypatch, caplog):
    weights = calibration._trusted_weights

    def quoting(this, trust):
        if this.ids == ["this clinic"]:
            raise ValueError("Jane Doe")
        return weights(this, trust)

    monkeypatch.setattr(calibration, "_trusted_weights", quoting)
    assert not any(train(files).values())
    left = written(tmp_path) + "".join(train.logged) + caplog.text
    assert ("Jane" in left, "the local baseline failed" in left) == (False, True)


def test_importances_are_rounded_and_withheld_for_few_rows(train, files, frame, tmp_path):
    frame[:300].to_csv(tmp_path / "few.csv", index=False)
    assert not any(train(files | {"c": tmp_path / "few.csv"}, model="mlp").values())
    large, small = (pd.read_csv(tmp_path / name / "output/coefficients.csv") for name in "bc")
    assert large["importance"].equals(large["importance"].round(3))
    assert large["importance"].max() > 0
    assert ("withheld" in small, "importance" in small) == (True, False)


def test_a_coordinator_without_rows_publishes_the_model(train, files, monkeypatch):
    models, rebuilt = [], archive.rebuilt
    monkeypatch.setattr(archive, "rebuilt", lambda *given: models.append(rebuilt(*given)) or models[-1])
    assert not any(train(files | {"a": None, "d": files["a"]}).values())
    assert [model.to_json() for model in models] == [train.apps["b"].model.to_json()]


def test_too_few_clinics_end_the_run_with_the_reason_everywhere(train, files):
    assert all("at least 9 clinics" in error for error in train(files, aggregator="median").values())
    errors = train({name: files[name] for name in "ab"})
    assert all("at least 3 clinics" in error for error in errors.values())
