"""A folder holds one whole run, whatever fails while it is written."""

import errno
import itertools
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from clients import InputError, Model
from clients.storage import replace_files, restore
from us130_app import compare, simulate
from us130_app.simulation.folder import choose_folder

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture(scope="module")
def results(clinics):
    return [simulate(clinics, name, rounds=2, baselines=False) for name in ("logistic-exact", "logistic")]


def contents(folder):
    return {path.name: path.is_file() and path.read_text() for path in folder.iterdir()}


def fail_at(step, monkeypatch, failure):
    """Calls `failure` in place of the given one of the steps that change a folder."""
    steps = itertools.count()

    def counted(original):
        return lambda *arguments, **more: (failure if next(steps) == step else original)(*arguments, **more)

    for name in ("replace", "fsync"):
        monkeypatch.setattr(os, name, counted(getattr(os, name)))


def disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_failure_at_any_step_leaves_the_old_run(results, tmp_path, monkeypatch):
    (tmp_path / "mine.txt").write_text("mine")
    results[0].save(tmp_path)
    before, named = contents(tmp_path), set()
    for step in itertools.count():
        with monkeypatch.context() as patch:
            fail_at(step, patch, disk_full)
            try:
                results[1].save(tmp_path)
                break
            except OSError as error:
                named.add(error.filename)
        assert contents(tmp_path) == before
    assert {str(tmp_path / name) for name in before if name != "mine.txt"} <= named
    assert set(before) - set(contents(tmp_path)) == {"odds_ratios.csv"}


@needs_fork
def test_a_kill_at_any_step_mixes_nothing_and_is_undone(tmp_path, monkeypatch):
    old, new = {"a": "old", "b": "old", "c": "old"}, {"a": "new", "b": "new", "d": "new"}
    (tmp_path / "mine").write_text("mine")
    replace_files(tmp_path, old)
    for step in itertools.count():
        if not (child := os.fork()):
            try:
                fail_at(step, monkeypatch, lambda *_: os._exit(9))
                replace_files(tmp_path, new, lambda: old)
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        assert not {"old", "new"} <= set(contents(tmp_path).values())
        restore(tmp_path)
        assert contents(tmp_path) == old | {"mine": "mine"}
    assert step > 10
    assert contents(tmp_path) == new | {"mine": "mine"}


def test_loading_a_model_restores_a_run_that_was_killed_half_way(results, tmp_path, monkeypatch):
    results[0].save(tmp_path)
    before, replace = contents(tmp_path), os.replace

    def fail_once_the_model_is_placed(source, target):
        replace(source, target)
        if target == tmp_path / "model.json":
            disk_full()

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail_once_the_model_is_placed)
        patch.setattr("clients.storage._undo", lambda folder: None)  # a killed process cleans nothing up
        with pytest.raises(OSError, match="No space"):
            results[1].save(tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["name"] == "logistic"
    assert Model.load(tmp_path).name == "logistic-exact"
    assert contents(tmp_path) == before


def test_runs_into_one_folder_take_turns(results, tmp_path, monkeypatch):
    whole = [contents(result.save(tmp_path / str(place)).parent) for place, result in enumerate(results)]
    replace, start = os.replace, threading.Barrier(4)
    monkeypatch.setattr(os, "replace", lambda *paths: (time.sleep(0.005), replace(*paths)))

    def save(result):
        start.wait()
        result.save(tmp_path / "both")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, results * 2))
    assert contents(tmp_path / "both") in whole


def test_runs_that_start_together_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({choose_folder(None, "logistic", None) for _ in range(3)}) > 1


@pytest.fixture(scope="module")
def comparison(results):
    return compare(results[1].federation, rounds=1, baselines=False)


def test_someones_own_runs_csv_is_never_replaced_and_is_in_no_runs_way(results, comparison, tmp_path):
    (tmp_path / "runs.csv").write_text(mine := "model,aggregator,auroc")
    results[0].save(tmp_path)
    with pytest.raises(InputError, match="runs.csv is not from an earlier run"):
        comparison.save(tmp_path)
    assert (tmp_path / "runs.csv").read_text() == mine


def test_a_run_and_a_comparison_replace_each_other_and_nothing_else(results, comparison, tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    results[0].save(tmp_path)
    run = contents(tmp_path)
    comparison.save(tmp_path)
    assert set(contents(tmp_path)) == {"mine.csv", "report.json", "report.html", "runs.csv"}
    results[0].save(tmp_path)
    assert contents(tmp_path) == run
    (tmp_path / "odds_ratios.csv").write_text("my own")
    with pytest.raises(InputError, match="odds_ratios.csv is not from an earlier run"):
        results[1].save(tmp_path)
    assert contents(tmp_path) == run | {"odds_ratios.csv": "my own"}


def test_a_comparison_keeps_a_model_that_was_saved_on_its_own(results, comparison, tmp_path):
    results[0].model.save(tmp_path)
    comparison.save(tmp_path)
    assert Model.load(tmp_path).name == "logistic-exact"


def test_a_split_that_fails_names_the_file_and_can_be_repeated(us130, frame, tmp_path, monkeypatch):
    frame[:200].to_csv("rows.csv")
    with monkeypatch.context() as patch:
        fail_at(2, patch, disk_full)
        code, _, errors = us130("split", "--data", "rows.csv", "--out", "s")
    assert (code, contents(tmp_path / "s")) == (2, {})
    assert "clinic_003.csv: No space left on device; free some space" in errors
    assert us130("split", "--data", "rows.csv", "--out", "s")[0] == 0
