"""Training in other processes changes nothing but the time that it takes."""

import gc
import os
import signal
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import us130_app
from clients.errors import InputError
from clients.learners.base import Learner
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from tests.helpers import plan_for
from us130_app.runtime.progress import quietly
from us130_app.simulation import baselines, training, workers
from us130_app.simulation.baselines import PendingBaselines
from us130_app.simulation.study import Study
from us130_app.simulation.workers import Workers


@pytest.fixture(scope="module")
def pool():
    with Workers(1) as started:
        yield started


def let_the_worker_finish(pool):
    """Asking for a result would make this process help. Returns the worker's process id."""
    return pool.add(os.getpid).future.result(timeout=200)


@pytest.fixture(scope="module")
def unequal(dataset):
    return us130_app.partition(dataset, 3, "age")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("logistic", {"rounds": 2, "attack": "sign-flip"}),
        ("svm", {"rounds": 2, "secure": True}),
        ("logistic-exact", {"rounds": 2}),
        ("forest", {"options": {"client.trees": 3}}),
        ("boosting", {"rounds": 5}),
        ("mlp", {"rounds": 1}),
    ],
)
def test_a_worker_trains_the_same_models(pool, unequal, model, settings, monkeypatch):
    here = us130_app.simulate(unequal, model, **settings)
    for module in (training, baselines):
        monkeypatch.setattr(module, "federate", lambda *arguments: pytest.fail("it was trained in this process"))
    plan = plan_for(model, **{name: value for name, value in settings.items() if name != "attack"})
    finish = Study.of(unequal, plan, None, settings.get("attack")).start(pool, quietly)
    pending = PendingBaselines(unequal, plan, pool)
    let_the_worker_finish(pool)
    there, their_baselines = finish(), pending.result(quietly)
    assert there.course == here.course
    np.testing.assert_array_equal(there.model.probabilities(unequal.test), here.scored.probabilities)
    np.testing.assert_array_equal(their_baselines.pooled.probabilities, here.baselines.pooled.probabilities)
    for name, scored in here.baselines.local.items():
        np.testing.assert_array_equal(their_baselines.local[name].probabilities, scored.probabilities)


def a_teams_function():
    return os.getpid()


def test_a_teams_code_stays_in_this_process(pool):
    job = pool.add(a_teams_function)
    assert let_the_worker_finish(pool) != os.getpid()
    assert pool.result(job) == os.getpid()


def test_an_error_of_the_user_comes_back_as_it_is(pool):
    job = pool.add(lambda: pytest.fail("it ran here"), partial(Plan.of, RunSpec(model="logistik")))
    let_the_worker_finish(pool)
    with pytest.raises(InputError, match="logistik"):
        pool.result(job)


def test_a_worker_leaves_ctrl_c_to_the_command(pool):
    assert pool.add(partial(signal.getsignal, signal.SIGINT)).future.result(timeout=200) == signal.SIG_IGN


def test_a_worker_that_dies_costs_no_result():
    with Workers(1) as pool:
        worker = psutil.Process(let_the_worker_finish(pool))
        fatal, later = pool.add(lambda: "done here", partial(os._exit, 1)), pool.add(os.getpid)
        worker.wait(timeout=200)
        assert (pool.result(fatal), pool.result(later)) == ("done here", os.getpid())


def test_a_command_that_is_interrupted_ends_its_busy_worker():
    found = []

    def command():
        with Workers(1) as pool:
            found.append(psutil.Process(let_the_worker_finish(pool)))
            pool.add(signal.pause)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        command()
    assert not found[0].is_running()


@pytest.mark.parametrize(
    ("rows", "cores", "free_gigabytes", "expected"),
    [(80_000, 2, 16, 1), (80_000, 8, 16, 7), (80_000, 8, 3, 2), (800_000, 8, 64, 0), (4000, 8, 16, 0)],
)
def test_the_processes_follow_the_cores_and_the_free_memory(rows, cores, free_gigabytes, expected, monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: cores)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_gigabytes * 1e9))
    assert Workers.for_table(rows, 244)._unstarted == expected


@pytest.mark.parametrize("model", ["logistic", "logistic-exact", "mlp"])
def test_a_finished_run_frees_its_learners_without_the_garbage_collector(unequal, model, monkeypatch):
    """Each holds a design matrix, and the collector may not come before the next run makes its own."""
    learners, build = [], Learner.__init__
    monkeypatch.setattr(
        Learner, "__init__", lambda one, *given: (learners.append(weakref.ref(one)), build(one, *given))[1]
    )
    gc.disable()
    try:
        us130_app.simulate(unequal, model, rounds=2, baselines=False)
        assert [learner() for learner in learners] == [None] * 3
    finally:
        gc.enable()
