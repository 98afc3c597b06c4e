"""The manual's three methods, against their papers' formulas written out on plain arrays.

Every step takes all of a clinic's rows, so no random numbers are involved.
"""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit

from us130_app import partition, simulate

BLOCKS = dict(
    re.findall(
        r"```python\n# (\w+)\.py\n(.*?)```", (Path(__file__).parents[2] / "docs/own-method.md").read_text(), re.S
    )
)
STEPS, LR, ROUNDS = 3, 0.2, 4
STEP_SIZES = LR * np.linspace(1, 0.1, ROUNDS)
OPTIONS = {"client.steps": STEPS, "client.epochs": STEPS, "client.lr": LR, "client.l2": 0}


def from_the_manual(name):
    assert len(BLOCKS[name].splitlines()) < 20
    exec(BLOCKS[name], names := {})
    return names


@pytest.fixture(scope="module")
def unequal(dataset):
    return partition(dataset, 3, "size-skew")


@pytest.fixture(scope="module")
def tables(unequal):
    """For each clinic: its rows with a last column of ones, its labels, and its share."""
    rows = sum(map(len, unequal.readable.values()))
    return [(np.c_[one.design(), np.ones(len(one))], one.labels, len(one) / rows) for one in unequal.readable.values()]


def first_weights(unequal):
    return np.append(np.zeros(len(unequal.test.task.column_names)), unequal.test.task.first_guess)


def moved(start, x, y, steps, step_size):
    weights = start
    for _ in range(steps):
        weights = weights - step_size * (expit(x @ weights) - y) @ x / len(y)
    return weights - start


def trained(unequal, method):
    model = simulate(unequal, "logistic", method, rounds=ROUNDS, options=OPTIONS, baselines=False).model.predictor
    return np.append(model.weights, model.bias)


def test_fednova_averages_the_updates_per_step(unequal, tables):
    weights, steps = first_weights(unequal), [round(len(y) ** 0.5) for _, y, _ in tables]
    assert max(steps) > 3 * min(steps)
    for step_size in STEP_SIZES:
        direction = sum(p * moved(weights, x, y, n, step_size) / n for (x, y, p), n in zip(tables, steps, strict=True))
        weights = weights + sum(p * n for (_, _, p), n in zip(tables, steps, strict=True)) * direction
    np.testing.assert_allclose(trained(unequal, from_the_manual("nova")["FEDNOVA"]), weights, rtol=0, atol=1e-6)


def test_top_k_sends_a_tenth_and_makes_up_for_the_rest_later(unequal, tables):
    weights, errors = first_weights(unequal), [0, 0, 0]
    for step_size in STEP_SIZES:
        total = 0
        for place, (x, y, share) in enumerate(tables):
            wanted = moved(weights, x, y, STEPS, step_size) + errors[place]
            sent = wanted * (np.abs(wanted) >= np.sort(np.abs(wanted))[-(len(wanted) // 10 + 1)])
            total, errors[place] = total + share * sent, wanted - sent
        weights = weights + total
    assert (weights == 0).mean() > 0.4
    np.testing.assert_allclose(trained(unequal, from_the_manual("sparse")["TOP_K"]), weights, rtol=0, atol=1e-6)


def test_fedbn_averages_all_but_the_normalization(unequal, tables):
    manual = from_the_manual("fedbn")
    torch.manual_seed(0)
    start = manual["Net"](len(unequal.test.task.column_names))
    networks = [copy.deepcopy(start) for _ in tables]
    for step_size in STEP_SIZES:
        for network, (x, y, _) in zip(networks, tables, strict=True):
            optimizer = torch.optim.SGD(network.parameters(), step_size)
            for _ in range(STEPS):
                optimizer.zero_grad()
                logits = network(torch.tensor(x[:, :-1]).float())[:, 0]
                torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(y).float()).backward()
                optimizer.step()
        shared = [name for name in start.state_dict() if not name.startswith("norm")]
        mean = {
            n: sum(p * one.state_dict()[n] for one, (_, _, p) in zip(networks, tables, strict=True)) for n in shared
        }
        for network in networks:
            network.load_state_dict(mean, strict=False)

    result = simulate(unequal, start, manual["FEDBN"], rounds=ROUNDS, options=OPTIONS, baselines=False)
    for clinic, network in zip(unequal.readable, networks, strict=True):
        torch.testing.assert_close(
            result.adapted(clinic).predictor.module.state_dict(), network.state_dict(), rtol=0, atol=1e-5
        )
