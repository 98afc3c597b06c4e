"""The simulator's informed attacks, seen from the coordinator."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from aggregators import DenseAggregator, unpack
from clients.learners.linear.averaged import LogisticLearner
from us130_app import simulate


def last_round(clinics, attack):
    """The two forged updates, and the honest ones."""
    updates = {}

    class Spy(DenseAggregator):
        def aggregate(self, data, n_clients=None, meta=None):
            updates.clear()
            updates.update({p["client_id"]: np.hstack(list(unpack(p["delta"]).values())) for p in data if "delta" in p})
            return super().aggregate(data, n_clients, meta)

    simulate(clinics, "logistic", Spy(), rounds=3, attack=attack, attackers=2, baselines=False)
    rows = np.array([updates[name] for name in sorted(updates)])
    return rows[:2], rows[2:]


def test_inner_product_points_against_the_honest_mean(clinics):
    forged, honest = last_round(clinics, "inner-product")
    np.testing.assert_allclose(forged, [-0.1 * honest.mean(axis=0)] * 2, atol=1e-15)


def test_min_max_goes_exactly_as_far_as_the_honest_lie_apart(clinics):
    forged, honest = last_round(clinics, "min-max")
    mean = honest.mean(axis=0)
    assert cdist(forged, honest).max(axis=1) == pytest.approx([pdist(honest).max()] * 2)
    assert cdist(forged - mean, [-mean], "cosine").ravel() == pytest.approx([0, 0], abs=1e-9)


@pytest.mark.timeout(60)
def test_mimic_copies_an_honest_clinic_and_does_not_wait_for_one_that_has_failed(clinics, monkeypatch):
    descend, calls = LogisticLearner.descend, []

    def fragile(self, *arguments):
        if self.job.client_id == "clinic_005" and (calls.append(1) or len(calls) == 2):
            raise MemoryError
        return descend(self, *arguments)

    monkeypatch.setattr(LogisticLearner, "descend", fragile)
    forged, honest = last_round(clinics, "mimic")
    np.testing.assert_array_equal(forged, [honest[1]] * 2)
    assert len(honest) == 2


def test_a_lie_in_calibration_leaves_training_alone_and_flattens_only_the_mean(clinics):
    def model(aggregator, **attack):
        return simulate(clinics, "logistic", aggregator, rounds=4, baselines=False, **attack).model

    clean, attacked = model("median"), model("median", attack="calibration")
    np.testing.assert_array_equal(clean.predictor.weights, attacked.predictor.weights)
    assert attacked.calibration.slope == pytest.approx(clean.calibration.slope, rel=0.25)
    assert model("mean", attack="calibration").calibration.slope < 0.2


def test_krum_finishes_when_a_clinic_that_it_needs_sends_nan(clinics):
    result = simulate(clinics, "logistic", "krum", rounds=2, attack="nan", baselines=False)
    assert any("only 4 clients were usable" in remark for remark in result.remarks())
