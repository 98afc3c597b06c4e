"""Slips that a team makes in its first hour. Each ends with its own cause, and loses nothing."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from clients import RunError
from us130_app import run_local
from us130_app.simulation.workers import Workers

pytestmark = pytest.mark.timeout(120)


def test_an_option_with_two_values_is_refused(us130):
    code, _, error = us130("run", "--model", "logistic-exact", "--option", "l2=3", "--option", "l2=300")
    assert (code, "option l2: is given twice, as 3 and as 300" in error) == (2, True)


@pytest.mark.parametrize("victim", ["t.toml", "team.py", "saved.model", "run/odds_ratios.csv"])
def test_predict_overwrites_none_of_its_inputs(us130, tmp_path, model, victim, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "team", raising=False)
    (tmp_path / "t.toml").write_text('format_version = 1\nextends = "us130"\n')
    (tmp_path / "team.py").write_text("Net = None\n")
    (tmp_path / "saved.model").write_bytes(model.save(tmp_path / "run").read_bytes())
    (tmp_path / "run/odds_ratios.csv").write_text("feature,odds_ratio\n")
    before, saved = (tmp_path / victim).read_bytes(), "saved.model" if victim == "saved.model" else "run"
    given = ("--model", saved, "--task", "t.toml", "--module", "team:Net", "--data", "synthetic")
    code, _, error = us130("predict", *given, "--out", victim)
    assert (code, (tmp_path / victim).read_bytes()) == (2, before)
    assert "choose another --out" in error


@pytest.mark.parametrize("name", ["clients", "aggregators"])
def test_a_file_that_hides_one_of_our_packages_is_named(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("")
    done = subprocess.run([sys.executable, "-m", "us130_app", "list"], cwd=tmp_path, capture_output=True, text=True)
    assert f"{name}.py hides the package {name}" in done.stderr
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_code_in_a_file_with_the_name_of_our_package_is_refused(us130, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "clients.py").write_text("Net = None\n")
    assert "clients.py hides the package clients" in us130("run", "--model", "clients:Net")[2]


def mean(session, value):
    return session.send("mean", {"n_samples": 1, "vector": [value]})["vector"][0]


@pytest.mark.parametrize("kind", [BaseException, KeyboardInterrupt, asyncio.CancelledError])
def test_any_exception_of_a_clinic_costs_only_that_clinic(kind):
    def work(session, value):
        if value == 9:
            raise kind("out of luck")
        return mean(session, value)

    with pytest.warns(UserWarning, match=rf"b dropped out.*{kind.__name__}: out of luck \(test_true_causes.py, line"):
        assert run_local(work, {"a": 1.0, "b": 9, "c": 3.0}) == {"a": 2, "c": 2}


def test_any_exception_of_a_rule_fails_the_round():
    def rule(updates, weights):
        raise asyncio.CancelledError("out of luck")

    with pytest.raises(RunError, match=r"CancelledError: out of luck \(test_true_causes.py, line"):
        run_local(mean, {"a": 1.0, "b": 2.0}, {"mean": rule})


@pytest.mark.parametrize("secure", [False, True])
def test_networks_that_start_from_different_weights_are_told_how_to_start_alike(secure):
    def work(session, seed):
        start = {"weight": np.random.default_rng(seed).normal(size=40)}
        session.send("fedadam", {"n_samples": 1, "delta": start, "base_state": start})

    with pytest.raises(RunError, match="start from the same weights.*manual_seed") as failed:
        run_local(work, [1, 2, 3], secure=secure)
    assert "__packed__" not in str(failed.value)


def test_a_replys_notes_are_shown_once(caplog):
    def work(session, value):
        for _ in range(2):
            payload = {"n_samples": 1, "state_dict": {"weight": np.int8([value, 0])}}
            session.send("fedavg", payload | ({"nsamples": 1} if value == 2 else {}))

    run_local(work, {"a": 1, "b": 2, "c": 3})
    assert caplog.text.count("integer and bool tensors take the maximum") == 1
    assert caplog.text.count("unknown fields were ignored: nsamples") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
def test_ctrl_c_does_not_reach_a_worker_that_is_still_starting(capfd):
    def workers():
        return [child for child in psutil.Process().children() if "LokyProcess" in " ".join(child.cmdline())]

    earlier = workers()
    with Workers(1) as pool:
        job = pool.add(os.getpid)
        while not (new := [child for child in workers() if child not in earlier]):
            time.sleep(0.005)
        new[0].send_signal(signal.SIGINT)
        assert job.future.result(timeout=60) == new[0].pid
    assert "Traceback" not in capfd.readouterr().err
