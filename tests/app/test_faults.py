"""What goes wrong on the platform. The SDK would wait ten minutes for each of these; the tests' limit is one."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from platform_run import participant, runner_for

import aggregators
from clients import RunError
from clients.learners.linear.averaged import LogisticLearner
from clients.run.plan import Plan
from us130_app.tool.app import ReadmissionTool
from us130_app.tool.monitor import Monitor

# isort: split
from pyfedappwrap.engine.config.system_config import system_settings
from pyfedappwrap.engine.tests.federated.runner import LocalFederatedRunner

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("in_tool")]


@pytest.fixture(autouse=True)
def _no_pages(monkeypatch):
    monkeypatch.setattr("us130_app.tool.outputs.render", lambda *arguments, **more: "<html>")


@pytest.fixture
def federation(files, tmp_path):
    def run(settings=None, own=None, replaced=None, extra=None, prepare=lambda runner: None):
        common = {"federated_rounds": 6} | (settings or {})
        members = [
            participant(n, tmp_path, f, common | (own or {}).get(n, {})) for n, f in (files | (replaced or {})).items()
        ]
        runner, run.apps = runner_for(members, extra), {name: ReadmissionTool(extra) for name in files}
        prepare(runner)
        return {name: result.error for name, result in sorted(runner.run(run.apps).items())}

    def only(errors, clinic):
        """Nobody reports an error, and only `clinic` has no results. Returns the cause that its outputs give."""
        assert errors == dict.fromkeys(files)
        tables = {name: pd.read_csv(tmp_path / name / "output/predictions.csv") for name in files}
        assert [name for name, table in tables.items() if "probability" not in table] == [clinic]
        # The coordinator's model is the one that the platform publishes.
        assert run.apps["a"].model.to_json() == run.apps["b" if clinic == "c" else "c"].model.to_json()
        return tables[clinic]["no_results"][1]

    run.only = only
    return run


def sent(runner, log):
    """Records every message on the wire."""
    for method in ("send_data_to_aggregator", "send_data_to_clients"):
        original = getattr(runner.controller, method)
        setattr(
            runner.controller,
            method,
            lambda *message, original=original: (log.append(message), original(*message))[1],
        )


@pytest.mark.parametrize("model", ["logistic", "logistic-exact", "forest", "boosting"])
@pytest.mark.parametrize("clinic", "ab")
def test_a_bad_file_costs_only_its_clinic_and_its_cells_stay_there(clinic, model, federation, files, tmp_path):
    (tmp_path / "bad.csv").write_text(files["a"].read_text().replace("[70-80)", "Jane Doe"))
    log = []
    errors = federation(
        {"model": model, "federated_rounds": 24},
        replaced={clinic: tmp_path / "bad.csv"},
        prepare=lambda r: sent(r, log),
    )
    assert "bad.csv, row" in federation.only(errors, clinic)
    assert not any(b"Jane" in data for *_, data in log)
    assert len({request.communication_id for _, request, _ in log}) == 24


@pytest.mark.parametrize("clinic", "ac")
def test_an_exception_in_training_costs_only_its_clinic(clinic, federation, monkeypatch):
    descend = LogisticLearner.descend

    def fragile(self, *arguments):
        if self.job.client_id == clinic and self.rounds_done == 1:
            raise MemoryError("too large")
        return descend(self, *arguments)

    monkeypatch.setattr(LogisticLearner, "descend", fragile)
    assert federation.only(federation(), clinic).startswith("Cause: MemoryError: too large")


def test_a_clinic_without_a_file_costs_only_itself(federation):
    assert "no file was given" in federation.only(federation(replaced={"b": None}), "b")


def test_outputs_that_cannot_be_made_cost_neither_the_model_nor_the_others(federation, monkeypatch, tmp_path):
    finish = Monitor.finish

    def fragile(self, *models):
        return sys.exit("<script>") if self.client_id == "a" else finish(self, *models)

    monkeypatch.setattr(Monitor, "finish", fragile)
    assert "SystemExit: <script>" in federation.only(federation(), "a")
    page = (tmp_path / "a/output/explanation.html").read_text()
    assert ("trained to the end" in page, "<script>" in page) == (True, False)


def test_when_every_clinic_drops_out_all_end_in_an_error(federation, files, tmp_path):
    errors = federation(replaced=dict.fromkeys(files, tmp_path / "absent.csv"))
    assert ["does not exist" in error for error in errors.values()] == [True] * 3


def test_in_test_mode_a_single_clinics_fault_is_an_error(federation, monkeypatch):
    monkeypatch.setattr(system_settings, "test_mode", True)
    assert [name for name, error in federation(replaced={"b": None}).items() if error] == ["b"]


def test_a_coordinator_that_encodes_otherwise_publishes_no_model(federation, monkeypatch, tmp_path):
    terms = Plan.terms

    def newer_at_the_coordinator(plan):
        return terms(plan) | ({"encoder_version": "99"} if "a::train" in threading.current_thread().name else {})

    monkeypatch.setattr(Plan, "terms", newer_at_the_coordinator)
    assert "the coordinator encodes rows unlike the clinics" in federation()["a"]


def test_a_failed_round_ends_everyone_at_once_with_the_cause(federation):
    log = []
    errors = federation(
        {"aggregator_options": "min_clients=4", "federated_rounds": 10_000}, prepare=lambda r: sent(r, log)
    )
    assert all("needs at least 4 clients, but has 3" in error for error in errors.values())
    assert len({request.communication_id for _, request, _ in log}) == 3


def test_an_aggregator_that_crashes_ends_everyone_with_its_error(federation):
    extra = {"mine": aggregators.DenseAggregator(rule=lambda updates, weights: {}["oops"])}
    assert all("KeyError: 'oops'" in error for error in federation({"aggregator": "mine"}, extra=extra).values())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "boosting", "federated_rounds": 10}, "needs at least 20 exchanges"),
        ({"federated_rounds": 1}, "needs at least 4 exchanges"),
        ({"model": "tree"}, "there is no model 'tree'"),
        ({"aggregator_options": "trim=1"}, "option trim: is not an option here"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_the_start(settings, cause, federation):
    assert all(cause in error for error in federation(settings).values())


@pytest.mark.parametrize("clinic", "ab")
@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"model": "svm"}, "model is svm here and logistic there"),
        ({"aggregator": "fedcrf"}, "aggregator is fedcrf here"),
        ({"model": "?"}, "no model"),
    ],
)
def test_a_clinic_that_disagrees_is_told_so_and_the_others_finish(clinic, own, cause, federation):
    assert cause in federation.only(federation(own={clinic: own}), clinic)


def test_another_encoder_version_is_told_so(federation, monkeypatch):
    terms = Plan.terms
    monkeypatch.setattr(Plan, "terms", lambda plan: terms(plan) | {"seed": "0", "encoder_version": str(1 + plan.seed)})
    assert "encoder_version is 2 here and 1 there" in federation.only(federation(own={"c": {"seed": 1}}), "c")


def test_clinics_without_a_majority_all_learn_what_they_disagree_on(federation):
    errors = federation(own={"a": {"model": "svm"}, "b": {"model": "mlp"}})
    assert all("no majority" in error for error in errors.values())


@pytest.mark.parametrize("count", [4, 9])
def test_another_number_of_exchanges(count, federation):
    assert "federated_rounds" in federation.only(federation(own={"b": {"federated_rounds": count}}), "b")
    errors = federation(own={"a": {"federated_rounds": count}})
    assert all(f"federated_rounds is {count} at the coordinator" in error for error in errors.values())


@pytest.mark.parametrize("switch", ["dp", "smpc"])
def test_with_a_privacy_switch_on_nothing_is_sent(switch, federation, monkeypatch):
    monkeypatch.setattr(getattr(system_settings, switch), "enabled", True)
    log = []
    with pytest.raises(RunError, match=f"{switch.upper()} switch is on"):
        federation(prepare=lambda runner: sent(runner, log))
    assert log == []


def tampering(change):
    """Changes the replies that clinic b gets in the second training round."""

    def prepare(runner):
        receive, held = runner.controller.receive_data_from_aggregator, []

        def tampered(receiver, request):
            status, message = held.pop() if receiver == "b" and held else receive(receiver, request)
            if receiver == "b" and message and message["data"]["round"] == 2 and not prepare.done:
                prepare.done = True
                return status, change(message, lambda: held.append((status, message)))
            return status, message

        prepare.done, runner.controller.receive_data_from_aggregator = False, tampered

    return prepare


@pytest.mark.parametrize(
    "change",
    [{"intercept": float("nan")}, {"coef": {"age": 1.0}}, {"intercept": [1, 2]}, {"round": 9}, {"report": 0}],
    ids=str,
)
def test_an_invalid_reply_is_not_used(change, federation):
    errors = federation(prepare=tampering(lambda message, keep: message | {"data": message["data"] | change}))
    assert "reply is invalid" in federation.only(errors, "b")


def test_a_reply_forged_by_another_clinic_is_passed_over(federation):
    def forge(message, keep):
        keep()
        return {"meta": message["meta"] | {"fromClientId": "c"}, "data": message["data"] | {"intercept": 1e6}}

    assert not any(federation(prepare=tampering(forge)).values())
    forged = federation.apps["b"].model.predictor
    federation()
    np.testing.assert_array_equal(forged.weights, federation.apps["b"].model.predictor.weights)


def test_runs_that_share_aggregators_do_not_affect_each_other(files, tmp_path):
    def members(seed):
        return [
            participant(n, tmp_path / str(seed), f, {"aggregator": "fedadam", "federated_rounds": 9, "seed": seed})
            for n, f in files.items()
        ]

    shared = runner_for(members(0))._aggregators

    def run(seed):
        apps = {name: ReadmissionTool() for name in files}
        LocalFederatedRunner(runner_for(members(seed)).config, shared).run(apps)
        return apps["b"].model.predictor.weights

    in_turn = [run(1), run(2)]
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(run, (1, 2))), in_turn)
