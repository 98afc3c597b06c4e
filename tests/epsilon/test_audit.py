"""An audit of a training release: can a coordinator tell whether a planted patient of 40 encounters took part?

It follows the clinics' own code from the rows to the payload. An audit finds faults; it proves nothing.
"""

import math
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from aggregators.payloads.masked import Roster
from clients.messages import Reply
from clients.privacy import gaussian, noise
from clients.privacy import learners as private
from clients.privacy.clipping import Patients
from clients.privacy.noise import UNITS, Ledger
from clients.privacy.releases import Releases
from clients.privacy.settings import Privacy
from clients.tasks.cohort import Cohort
from clients.tasks.features import Number
from clients.tasks.task import Task
from tests.helpers import plan_for
from us130_app import load

TASK = Task([Number("x")], "y", patient="id")
PRIVACY, SHARE, TRIALS = Privacy(True, epsilon=8), Fraction(9, 400), 10_000
RHO = float(SHARE) * 1.052358
ROSTER = Roster("", tuple("abcde"), tuple("abcde"), 1)


def with_a_planted_patient(cohort, value, rows=40):
    planted = cohort.take(np.zeros(rows, int))
    changes = {"patients": np.full(rows, 10**15), "labels": np.ones(rows, np.int8)}
    return Cohort.joined([cohort, replace(planted, values=np.full_like(planted.values, value), **changes)])


def payloads(total):
    """One clinic's payloads in `TRIALS` runs. Each number has its own noise, so one long release stands for all."""
    sent = []

    def release(purpose, make, share, mods):
        sent.append(make(ROSTER)["sums"]["training"])
        return Reply({"sums": {"training": sent[0]}, "receipt": {}})

    releases = Releases(SimpleNamespace(release=release), PRIVACY, Ledger(PRIVACY.rho), {})
    releases.send("training", replace(total, total=np.tile(total.total, TRIALS)), SHARE)
    return sent[0].reshape(TRIALS, -1)


def audit(cohort):
    """What is wrong. The coordinator is a clinic too, so it takes its own payload out, and four remain."""
    plan = plan_for("logistic", task=TASK, secure=True, epsilon=PRIVACY.epsilon)
    others = [cohort.take(cohort.patients % 4 == place) for place in range(4)]
    worlds = [others, [with_a_planted_patient(others[0], 3), *others[1:]]]
    totals = [[plan.learner(rows, plan.job()).gradient() for rows in world] for world in worlds]
    change = totals[1][0].total - totals[0][0].total
    without, planted = (sum(map(payloads, world)) @ change / np.linalg.norm(change) for world in totals)
    deviation = math.sqrt((without.var() + planted.var()) / 2)
    checks = {
        "shift": abs((planted.mean() - without.mean()) / deviation - math.sqrt(2 * RHO)) < 0.05,
        "sensitivity": np.linalg.norm(change) <= 1 + 1e-9,
        "variance": abs(deviation / UNITS * math.sqrt(2 * RHO) - 1) < 0.02,
    }
    return {name for name, passed in checks.items() if not passed}


@pytest.fixture(scope="module")
def cohort():
    return load("synthetic", rows=200, task=TASK).cohort


@pytest.fixture(autouse=True)
def _seeded_system(monkeypatch):
    monkeypatch.setattr(gaussian, "urandom", np.random.default_rng(0).bytes)


def test_the_audit_passes(cohort):
    assert audit(cohort) == set()


def test_the_audit_catches_clipping_by_encounter(cohort, monkeypatch):
    monkeypatch.setattr(private, "Patients", lambda ids: Patients(np.arange(len(ids))))
    assert audit(cohort) == {"shift", "sensitivity"}


@pytest.mark.parametrize(
    ("faulty", "found"),
    [
        pytest.param(lambda rho, sharers: (rho, 25), {"shift", "variance"}, id="shares of sigma over n"),
        pytest.param(lambda rho, sharers: (rho / SHARE, sharers), {"shift", "variance"}, id="an unsplit budget"),
        pytest.param(lambda rho, sharers: (rho, sharers + 1), {"variance"}, id="counting the coordinator's share"),
    ],
)
def test_the_audit_catches_too_little_noise(cohort, monkeypatch, faulty, found):
    sigma_for = noise.sigma_for
    monkeypatch.setattr(noise, "sigma_for", lambda length, *budget: sigma_for(length, *faulty(*budget)))
    assert audit(cohort) >= found


@pytest.mark.parametrize("model", ["logistic", "mlp"])
@pytest.mark.parametrize(("value", "rows"), [(3, 40), (-3e38, 2), (np.inf, 1), (np.nan, 5), (50, 3000)])
def test_no_patient_moves_a_total_past_its_bound(cohort, model, value, rows):
    plan = plan_for(model, task=TASK, secure=True, epsilon=PRIVACY.epsilon)

    def totals(rows):
        learner = plan.learner(rows, plan.job())
        learner.set_up(np.array([200.0, 90.0]), 0.01)
        learner.step(np.linspace(-99, 99, len(learner.parameters)))
        return learner.moments(), learner.gradient(), learner.patients.histogram(learner.cohort.labels, 2, 3.0)

    for without, planted in zip(totals(cohort), totals(with_a_planted_patient(cohort, value, rows)), strict=True):
        assert np.linalg.norm(planted.total - without.total) <= planted.bound * (1 + 1e-9)
