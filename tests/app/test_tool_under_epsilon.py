"""Under epsilon, the tool uploads nothing that comes from a clinic's rows without noise."""

import numpy as np
import pytest
from platform_run import participant, runner_for

from aggregators.payloads.masked import MASKED
from clients import InputError, Number, Task
from clients.run.exchange import Exchange
from clients.tables.table import frame_rows, read_table
from clients.tasks.encoder import for_training
from tests.helpers import plan_for
from us130_app.tool import private
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.config import ToolConfig

pytestmark = pytest.mark.usefixtures("in_tool")


def run(folder, files, monkeypatch, **settings):
    """By clinic: the result, the app, and the metrics that it sent."""
    metrics = {name: [] for name in files}
    monkeypatch.setattr(ReadmissionTool, "send_metric", lambda app, *one: metrics[app.federated_client_id].append(one))
    settings = {"federated_rounds": 12, "epsilon": 30} | settings
    apps = {name: ReadmissionTool() for name in files}
    results = runner_for([participant(name, folder, file, settings) for name, file in files.items()]).run(apps)
    return results, apps, metrics


def uploaded(folder, clinic):
    """The SDK writes the coordinator's last reply beside its outputs. The record has each clinic's own hashes."""
    files = (file for file in (folder / clinic / "output").rglob("*") if file.is_file())
    return {file.name: file.read_text() for file in files if file.name not in ("aggregated.csv", "record.csv")}


@pytest.mark.parametrize(("model", "secure"), [("logistic", True), ("mlp", False)])
def test_clinics_with_different_rows_upload_the_very_same(files, tmp_path, monkeypatch, model, secure):
    results, _, metrics = run(tmp_path, files, monkeypatch, model=model, secure=secure, validation_share=0.5)
    assert [result.error for result in results.values()] == [None] * 3
    outputs = uploaded(tmp_path, "a")
    assert uploaded(tmp_path, "b") == uploaded(tmp_path, "c") == outputs
    assert metrics["a"] == metrics["b"] == metrics["c"]
    ((_, auroc, *_),) = metrics["a"]
    assert f"AUROC {auroc}, with noise" in outputs["explanation.html"]
    assert "epsilon 30 and delta 1e-06" in outputs["explanation.html"]
    assert "nothing about single rows" in outputs["predictions.csv"]


@pytest.mark.parametrize("secure", [True, False])
def test_a_coordinator_with_a_bad_file_quotes_no_cell_and_rebuilds_the_model(
    files, frame, tmp_path, monkeypatch, secure
):
    frame[:200].assign(readmitted="Jane Doe").to_csv(tmp_path / "bad.csv", index=False)
    results, apps, _ = run(
        tmp_path, {"a": tmp_path / "bad.csv"} | {n * 2: files[n] for n in files}, monkeypatch, secure=secure
    )
    assert [result.error for result in results.values()] == [None] * 4
    page = uploaded(tmp_path, "a")["explanation.html"]
    assert "not uploaded" in page
    assert "jane" not in page.lower()
    assert apps["a"].model.to_json() == apps["bb"].model.to_json()


def test_a_void_evaluation_is_not_made_again_and_costs_no_model(files, tmp_path, monkeypatch):
    round_trip = Exchange._round_trip

    def failing(exchange, payload, *address):
        spoiled = (exchange.client_id, exchange.used) == ("d", 10)
        return round_trip(exchange, payload | {MASKED: "!"} if spoiled else payload, *address)

    monkeypatch.setattr(Exchange, "_round_trip", failing)
    _, apps, metrics = run(tmp_path, files | {"d": files["a"]}, monkeypatch, secure=True)
    assert (apps["a"].model is None, metrics["a"]) == (False, [])
    assert "allows no second" in uploaded(tmp_path, "a")["explanation.html"]


def test_without_patient_ids_the_split_does_not_follow_from_the_file():
    def split(task):
        table = read_table(frame_rows(Task([Number("x")], "y").made_up(300)), "rows", task.header)
        return private.split(for_training(table, task), plan_for("logistic", task=task, epsilon=1), 0.5)

    (train, held_out), (again, _) = (split(Task([Number("x")], "y")) for _ in range(2))
    assert len({*train.encounters, *held_out.encounters}) == len(train) + len(held_out) == 300
    assert not np.array_equal(train.encounters, again.encounters)
    with pytest.raises(InputError, match="has no id"):
        split(Task([Number("x")], "y", patient="id"))


@pytest.mark.parametrize("epsilon", [0, 1])
def test_the_file_is_read_cell_by_cell_under_epsilon_alone(epsilon, files, monkeypatch):
    monkeypatch.setattr("us130_app.tool.app.for_training", lambda table, task, private=False: private)
    tool = ReadmissionTool()
    tool.config = ToolConfig(epsilon=epsilon)
    assert tool._read(files["a"]) is bool(epsilon)
