import numpy as np
import oracles
import pytest
from helpers import Registry, aggregate, column

import aggregators
from aggregators.testing.scenarios import honest_runs

SIZES, LOSSES = np.array([30, 400, 90, 10]), np.array([0.3, 0.2, 0.9, 0.5])
ROWS = np.random.default_rng(0).normal(0, 0.002, (4, 70_001))


def payloads(rows=ROWS, losses=LOSSES):
    return [
        {"n_samples": n, "delta": row, "loss": loss, "base_state": np.zeros_like(row)}
        for n, row, loss in zip(SIZES, rows, losses, strict=True)
    ]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("q", "lipschitz"), [(0, 1), (0.5, 10), (3, 0.2)])
def test_it_follows_the_paper_and_explains_its_weights(q, lipschitz, dtype, device):
    aggregator, theta = aggregators.create("qfedavg", q=q, lipschitz=lipschitz, device=device), 0
    for losses in (LOSSES, LOSSES[::-1]):
        reply = aggregator.aggregate(payloads(ROWS.astype(dtype), losses))
        step = oracles.qfedavg(ROWS, SIZES, losses, q, lipschitz)
        theta += step
        np.testing.assert_allclose(reply["state_dict"], theta, atol=1e-8 if dtype == "f4" else 1e-15, rtol=0)
        np.testing.assert_allclose(column(reply, "weight") @ ROWS, step, atol=1e-8, rtol=0)


@pytest.mark.parametrize("q", [1, 100])
def test_a_client_that_claims_a_huge_loss_dictates_the_step(q):
    reply = aggregate("qfedavg", payloads(losses=[*LOSSES[:3], 1e12]), q=q)
    np.testing.assert_allclose(reply["state_dict"], ROWS[3], atol=1e-10)


def test_a_client_that_claims_no_loss_can_stall_the_model():
    reply = aggregate("qfedavg", payloads(losses=[*LOSSES[:3], 0]), q=0.1)
    assert 0 < sum(column(reply, "weight")) < 1e-4


def test_a_bad_loss_or_value_sets_its_sender_aside(device):
    sent = payloads(losses=[0.3, -1, 0.9, 0.5])
    sent[2]["delta"] = np.append(ROWS[2][1:], np.nan)
    del sent[3]["loss"]
    assert column(aggregate("qfedavg", sent, device=device), "accepted") == [True, False, False, False]


def test_calibration_counts_the_clinics_by_size_and_not_by_loss():
    def slope(name):
        registered, meta = Registry(), {"communication_id": f"run-{'a' * 16}-2"}
        for aggregator in (name, "calibration"):
            sent = next(honest_runs(lambda aggregator=aggregator: aggregators.create(aggregator)))[1][0]
            reply = registered[aggregator].aggregate(sent, 8, meta)
        return reply["slope"]

    assert slope("qfedavg") == slope("fedavg_delta")
