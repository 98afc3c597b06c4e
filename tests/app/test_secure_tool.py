"""The deployed tool with the hyperparameter `secure`."""

import json
import shutil
from collections import defaultdict

import pandas as pd
import pytest
from platform_run import participant, runner_for
from readable import readable
from stand_in import running_platform

import us130_app
from aggregators.sums.metrics import MetricsAggregator
from clients.tasks.cohort import held_out
from us130_app.tool import archive
from us130_app.tool.app import ReadmissionTool

# isort: split
from pyfedappwrap.engine.tests.federated.controller import FLNetInMemoryController

pytestmark = pytest.mark.timeout(200)
SETTINGS = {"federated_rounds": 8, "aggregator_options": "client.steps=10", "secure": "true"}


def test_across_processes_nothing_of_a_clinic_reaches_the_coordinator(tool, files, tmp_path, monkeypatch):
    exchanges, relay = defaultdict(list), FLNetInMemoryController.send_data_to_aggregator

    def listening(self, sender, request, data):
        exchanges[request.communication_id].append(json.loads(data))
        return relay(self, sender, request, data)

    monkeypatch.setattr(FLNetInMemoryController, "send_data_to_aggregator", listening)
    with running_platform(tmp_path / "volumes") as platform:
        everyone = [platform.start(name, shutil.copytree(tool, tmp_path / name)) for name in files]
        platform.wait(lambda container: container.said("DATA_LIST_CLIENT_SEND"), everyone)
        platform.train(files, SETTINGS)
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


@pytest.fixture
def train(in_tool, tmp_path, monkeypatch):
    monkeypatch.setattr("us130_app.tool.outputs.render", lambda *arguments, **more: "<html>")

    def run(files, **settings):
        members = [participant(name, tmp_path, file, SETTINGS | settings) for name, file in files.items()]
        run.apps = {name: ReadmissionTool() for name in files}
        return {name: result.error for name, result in runner_for(members).run(run.apps).items()}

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
    assert secure == plain
    assert sum(not group["suppressed"] for group in secure["groups"].values()) >= 2


def test_a_coordinator_with_a_bad_file_uploads_no_cell_and_still_publishes_the_model(train, files, tmp_path):
    (tmp_path / "bad.csv").write_text(files["a"].read_text().replace("[70-80)", "Jane Doe"))
    assert not any(train(files | {"a": tmp_path / "bad.csv", "d": files["a"]}).values())
    said = (tmp_path / "a/output/predictions.csv").read_text()
    assert ("bad.csv cannot be used" in said, "Jane" in said) == (True, False)
    assert train.apps["a"].model.to_json() == train.apps["b"].model.to_json()


def test_a_coordinator_without_rows_publishes_the_model(train, files, monkeypatch):
    models, rebuilt = [], archive.rebuilt
    monkeypatch.setattr(archive, "rebuilt", lambda *given: models.append(rebuilt(*given)) or models[-1])
    assert not any(train(files | {"a": None, "d": files["a"]}).values())
    assert [model.to_json() for model in models] == [train.apps["b"].model.to_json()]


def test_too_few_clinics_end_the_run_with_the_reason_everywhere(train, files):
    assert all("at least 9 clinics" in error for error in train(files, aggregator="median").values())
    errors = train({name: files[name] for name in "ab"})
    assert all("at least 3 clinics" in error for error in errors.values())
