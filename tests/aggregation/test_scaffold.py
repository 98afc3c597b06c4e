"""SCAFFOLD on the losses (x - t)^2 / 2, whose optimum under weights p is the weighted mean of the t."""

import numpy as np
import pytest
from helpers import column

import aggregators


def optimum_reached(targets, sizes, aggregator, takes_part=lambda number, client: True, named=True, **fields):
    model, control, own = 0.0, 0.0, np.zeros(len(targets))
    for number in range(1, 301):
        payloads, changes = [], {}
        for client, (target, size) in enumerate(zip(targets, sizes, strict=True)):
            local = model
            for _ in range(10):
                local -= 0.05 * (local - target - own[client] + control)
            changes[client] = (model - local) / (10 * 0.05) - control
            delta = local - model if takes_part(number, client) else np.nan
            payloads.append(
                {"n_samples": size, "delta": [delta], "control_delta": [changes[client]], "base_state": [0.0]}
                | {name: values[client] for name, values in fields.items()}
                | ({"client_id": client} if named else {})
            )
        reply = aggregator.aggregate(payloads, len(payloads))
        (model,), (control,) = reply["state_dict"], reply["control"]
        own += np.where(column(reply, "accepted"), list(changes.values()), 0)
    return model, column(reply, "weight")


@pytest.mark.parametrize("named", [True, False])
def test_it_reaches_the_pooled_optimum_on_unequal_clinics(named, device):
    model, _ = optimum_reached([0, 10], [900, 100], aggregators.create("scaffold", device=device), named=named)
    assert model == pytest.approx(1.0, abs=1e-9)


TARGETS, SIZES = np.array([0, 10, 4, -3]), [900, 100, 250, 50]


@pytest.mark.parametrize("options", [{"max_weight": 0.4}, {"weighting": aggregators.FedOUI()}])
def test_it_reaches_the_optimum_of_the_weights_that_it_reports(options):
    model, weights = optimum_reached(
        TARGETS, SIZES, aggregators.create("scaffold", **options), oui=[0.2, 0.5, 0.6, 0.5]
    )
    assert model == pytest.approx(weights @ TARGETS, abs=1e-9)
    assert model != pytest.approx(np.average(TARGETS, weights=SIZES), abs=0.3)


@pytest.mark.parametrize(("options", "weights"), [({}, SIZES), ({"max_weight": 0.4}, [0.4, 0.15, 0.375, 0.075])])
def test_clients_that_are_set_aside_now_and_then_keep_their_share(options, weights):
    model, _ = optimum_reached(
        TARGETS, SIZES, aggregators.create("scaffold", **options), lambda number, client: (number + client) % 3
    )
    assert model == pytest.approx(np.average(TARGETS, weights=weights), abs=1e-6)


@pytest.mark.parametrize("last_round", [0, 2])
def test_a_client_that_has_gone_for_good_loses_its_share(last_round):
    model, _ = optimum_reached(
        TARGETS, SIZES, aggregators.create("scaffold"), lambda number, client: client != 1 or number <= last_round
    )
    assert model == pytest.approx(np.average(TARGETS[[0, 2, 3]], weights=[900, 250, 50]), abs=1e-9)


def test_under_a_robust_rule_it_reaches_that_rules_optimum():
    model, _ = optimum_reached([0, 1, 3, 8, 1000], [9, 9, 1, 1, 1], aggregators.create("scaffold", rule="trimmed_mean"))
    assert model == pytest.approx(4, abs=1e-6)


def controls(changes):
    fields = {"n_samples": 1, "delta": [0.0], "base_state": [0.0]}
    return [fields | {"client_id": i, "control_delta": [change]} for i, change in enumerate(changes)]


def test_with_equal_sizes_the_control_is_the_mean_over_all_enrolled_clients(device):
    aggregator = aggregators.create("scaffold", device=device)
    assert aggregator.aggregate(controls([3, 6, np.nan]), 3)["control"] == [9 / 2]
    assert aggregator.aggregate(controls([1, 1, 10]), 3)["control"] == [(4 + 7 + 10) / 3]
    assert aggregator.aggregate(controls([3]), 1)["control"] == [(7 + 7 + 10) / 3]
    assert aggregators.create("scaffold", enrolled=4).aggregate(controls([3, 5]), 2)["control"] == [8 / 4]


def test_it_limits_how_many_controls_it_keeps():
    aggregator = aggregators.create("scaffold", max_clients=2)
    aggregator.aggregate(controls([1, 1]), 2)
    assert column(aggregator.aggregate(controls([1, 1, 1])[1:], 2), "accepted") == [True, False]
