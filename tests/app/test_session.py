"""A team's own app. The SDK would wait ten minutes or more for each fault here; the tests' limit is one."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit

import aggregators
from clients import InputError, RunError, Session
from us130_app import run_local
from us130_app.runtime import sdk
from us130_app.runtime.runner import blank_app

pytestmark = pytest.mark.timeout(60)

APP = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/own-app.md").read_text(), re.S)[1]
ROWS = {"a": [1.0, 2.0, 3.0], "b": [10.0], "c": [4.0, 6.0]}


def pooled_descent(x, y, rows_after_two_rounds):
    x, weights = np.column_stack([np.ones(len(x)), (x - x.mean(axis=0)) / x.std(axis=0)]), np.zeros(31)
    for step in range(20):
        rows = rows_after_two_rounds if step >= 2 else slice(None)
        weights += 0.5 * (y[rows] - expit(x[rows] @ weights)) @ x[rows] / len(y[rows])
    return weights


def test_the_manuals_app_fits_in_25_lines_and_equals_pooled_descent():
    exec(APP, app := {})
    assert len(APP.splitlines()) <= 25
    for result in app["results"].values():
        np.testing.assert_allclose(result["weights"], pooled_descent(app["x"], app["y"], slice(None)), atol=1e-9)
        assert result["accuracy"] > 0.95


@pytest.mark.parametrize(("clinic", "rows"), [("north", range(100, 569)), ("south", range(250))])
def test_when_one_of_its_clinics_raises_in_round_3_the_others_finish_without_it(clinic, rows):
    fault = f"for step in range(20):\n        assert step < 2 or session.client_id != '{clinic}', 'disk on fire'"
    with pytest.warns(UserWarning, match=rf"{clinic} dropped out.*disk on fire \(app.py, line 15\)"):
        exec(compile(APP.replace("for _ in range(20):", fault), "app.py", "exec"), app := {})
    assert set(app["results"]) == {"north", "east", "south"} - {clinic}
    np.testing.assert_allclose(
        app["results"]["east"]["weights"], pooled_descent(app["x"], app["y"], list(rows)), atol=1e-9
    )


def mean(session, rows, name="mean"):
    return session.send(name, {"n_samples": len(rows), "vector": np.array([np.mean(rows)])})


def test_rounds_count_for_each_aggregator_and_tensors_keep_their_types():
    def train(session, rows):
        update = {"n_samples": len(rows), "delta": {"weight": torch.ones(2)}, "base_state": {"weight": torch.zeros(2)}}
        replies = [session.send("fedavg_delta", update), mean(session, rows), session.send("fedavg_delta", update)]
        return (
            [reply["round"] for reply in replies],
            replies[2]["state_dict"]["weight"],
            replies[1].weight,
            session.clients,
        )

    rounds, weight, share, clients = run_local(train, ROWS)["c"]
    np.testing.assert_array_equal(weight, np.float32([2, 2]), strict=True)
    assert (rounds, share, clients) == ([1, 1, 2], 0.33, 3)


def test_a_clinic_that_is_set_aside_is_told_why_and_goes_on(caplog):
    replies = run_local(mean, ROWS | {"b": [np.nan]})
    assert (replies["b"]["vector"], replies["b"].accepted, replies["a"].accepted) == (pytest.approx([3.2]), False, True)
    assert "NaN" in replies["b"].rejection
    assert "b was set aside by mean: vector: holds NaN" in caplog.text


def test_a_clinic_that_names_another_aggregator_costs_only_itself():
    with pytest.warns(UserWarning, match="c dropped out.*sent to median while the others sent to mean"):
        replies = run_local(lambda session, rows: mean(session, rows, "median" if len(rows) == 2 else "mean"), ROWS)
    assert replies["a"]["vector"] == [4]


@pytest.mark.parametrize("payload", [{"loss": np.nan}, {"extra": {1}}, {"vector": np.array(["a"])}], ids=str)
def test_a_payload_that_cannot_be_sent_costs_only_its_clinic(payload):
    def train(session, rows):
        return session.send("mean", {"n_samples": 1, "vector": rows[:1]} | (payload if rows == [10] else {}))["vector"]

    with pytest.warns(UserWarning, match=f"b dropped out.*{next(iter(payload))}"):
        assert run_local(train, ROWS) == {"a": [2.5], "c": [2.5]}


def test_clinics_may_stop_at_different_times_and_one_may_be_alone():
    def train(session, rows):
        return [float(mean(session, rows)["vector"][0]) for _ in rows]

    assert run_local(train, ROWS)["a"] == pytest.approx([26 / 6, 16 / 5, 2])
    assert run_local(train, [[5.0]]) == {"clinic_001": [5.0]}


class Draft:
    def __init__(self, cut=None):
        self.cut = cut

    def aggregate(self, data, n_clients, meta=None):
        return {"vector": np.repeat(max(payload["vector"][0] for payload in data), self.cut or 1).tolist()}


def test_a_teams_own_aggregators_are_registered_and_their_replies_checked():
    own = {"largest": Draft(), "smallest": lambda updates, weights: updates.min(axis=0), "wrong": Draft(cut=2)}
    found = run_local(
        lambda session, rows: [mean(session, rows, name)["vector"][0] for name in list(own)[:2]], ROWS, own
    )
    assert found["a"] == [10, 2]
    with pytest.raises(RunError, match=r"vector: has shape \(2,\), but was sent with \(1,\)"):
        run_local(lambda session, rows: mean(session, rows, "wrong"), ROWS, own)


@pytest.mark.parametrize(
    ("train", "exchanges", "cause"),
    [
        (lambda session, rows: mean(session, rows, "krum"), None, "krum needs at least 5"),
        (lambda session, rows: mean(session, rows, "maen"), None, "there is no aggregator 'maen'"),
        (lambda session, rows: [mean(session, rows) for _ in range(3)], 3, "raise federated_rounds"),
        (lambda session, rows: rows["x"], None, r"TypeError.*\(test_session.py, line"),
        (lambda session, rows: session.send({"vector": rows}, "mean"), None, "send takes a name and a dict"),
    ],
)
def test_a_run_that_nobody_can_finish_ends_at_once_with_the_cause(train, exchanges, cause):
    with pytest.raises(RunError, match=cause):
        run_local(train, ROWS, exchanges=exchanges)


@dataclass
class Config(sdk.AppConfig):
    federated_rounds: int = 6


class TutorialApp(sdk.BaseFederatedApp[Config, sdk.NoInputConfig, sdk.AppOutputConfig]):
    def run_train(self, data):
        def doubled(message, send):
            return send(message | {"vector": 2 * message["vector"]})

        with Session(self, mods=[doubled]) as session:
            self.means = [mean(session, ROWS[session.client_id])["vector"][0]]
            assert session.client_id != "b", "a patient's name"
            self.reply = mean(session, ROWS[session.client_id])
            self.means += [self.reply["vector"][0], session.exchanges_left]
        return sdk.AppOutputConfig()

    run_prediction = _save = _load = send_output = lambda *arguments: None


def test_any_app_works_with_a_plain_register_all_and_sits_out_the_spare_exchanges(tmp_path, monkeypatch):
    app_yml = str(Path(sdk.__file__).with_name("app.yml"))
    monkeypatch.setattr(sdk.system_settings, "config_settings_path", app_yml)
    monkeypatch.setattr(sdk.system_settings, "read_me_path", app_yml)
    monkeypatch.chdir(tmp_path)
    members = [
        sdk.FLNetLocalParticipantConfigDTO(
            participant_id=n, role="CLIENT" if n != "a" else "AGGREGATOR", base_dir=tmp_path
        )
        for n in ROWS
    ]
    runner = sdk.LocalFederatedRunner(sdk.FLNetLocalTestConfigDTO(participants=members, timeout=600, max_polls=10**9))
    aggregators.register_all(runner)
    apps = {name: TutorialApp() for name in ROWS}
    results = runner.run(apps)
    assert [name for name, result in results.items() if not result.success] == ["b"]
    assert apps["a"].means == apps["c"].means == pytest.approx([52 / 6, 32 / 5, 3])
    assert "its code raised AssertionError" in str(apps["c"].reply["report"])
    assert "patient" not in str(apps["c"].reply)
    with pytest.raises(InputError, match="in a federated run"):
        Session(blank_app())


def test_a_teams_reply_may_have_results_named_error_and_done():
    class Scoring:
        def aggregate(self, data, n_clients, meta=None):
            return {"error": 0.25, "done": 3}

    reply = run_local(lambda session, rows: mean(session, rows, "score"), ROWS, {"score": Scoring()})["b"]
    assert (reply["error"], reply["done"]) == (0.25, 3)
