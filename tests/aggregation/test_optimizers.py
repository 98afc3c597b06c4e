import numpy as np
import pytest
import torch
from helpers import aggregate, column, result_of

import aggregators

SIZES = (1, 3, 4)


def run(name, device, dtype="f4", field="delta", width=70_000, **options):
    """Yields each round's mean update, in float64, with the server's model."""
    aggregator, random = aggregators.create(name, device=device, **options), np.random.default_rng(0)
    for _ in range(4):
        updates = random.normal(size=(3, width)).astype(dtype)
        base = {"w": np.ones(width, dtype)}
        payloads = [{"n_samples": n, field: {"w": u}, "base_state": base} for n, u in zip(SIZES, updates, strict=True)]
        model = aggregator.aggregate(payloads, 3)["state_dict"]["w"]
        assert model.dtype == dtype
        yield np.average(updates.astype(float), axis=0, weights=SIZES), model


VARIANCES = {
    "fedadam": lambda v, d: 0.99 * v + 0.01 * d**2,
    "fedyogi": lambda v, d: v - 0.01 * d**2 * np.sign(v - d**2),
    "fedadagrad": lambda v, d: v + d**2,
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", VARIANCES)
def test_adaptive_optimizers_follow_the_paper(name, dtype, device):
    theta, m, v = 1, 0, 0
    for update, model in run(name, device, dtype, lr=0.1, tau=1e-2):
        m, v = 0.9 * m + 0.1 * update, VARIANCES[name](v, update)
        theta = theta + 0.1 * m / (np.sqrt(v) + 1e-2)
        np.testing.assert_allclose(model, theta, atol=1e-5 if dtype == "f4" else 1e-12, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "oracle"),
    [
        (
            "fedadam",
            {"bias_correction": True, "tau": 1e-3},
            lambda p: torch.optim.Adam(p, 0.1, (0.9, 0.99), 1e-3, maximize=True),
        ),
        (
            "fedadagrad",
            {"beta1": 0, "tau": 1e-3},
            lambda p: torch.optim.Adagrad(p, 0.1, eps=1e-3, maximize=True),
        ),
        ("fedavg_delta", {}, lambda p: torch.optim.SGD(p, 0.1, maximize=True)),
        ("fedavgm", {"momentum": 0.8}, lambda p: torch.optim.SGD(p, 0.1, momentum=0.8, maximize=True)),
        ("gradient_step", {"field": "gradient"}, lambda p: torch.optim.SGD(p, 0.1)),
    ],
)
def test_optimizers_agree_with_torchs(name, options, oracle, device):
    theta = torch.ones(50, dtype=torch.float64)
    optimizer = oracle([theta])
    for update, model in run(name, device, "f8", width=50, lr=0.1, **options):
        theta.grad = torch.tensor(update)
        optimizer.step()
        np.testing.assert_allclose(model, theta, atol=1e-12)


def test_batch_norm_statistics_and_counters_bypass_the_optimizer(device):
    base = {
        "bn.running_var": [0.05, 0.05],
        "bn.running_mean": [1.0],
        "bn.num_batches_tracked": 5,
        "frozen": [7.0],
    }
    payloads = [
        {"n_samples": 1, "base_state": base,
         "delta": {"bn.running_var": [0.001 - 0.05, -1], "bn.running_mean": [n], "bn.num_batches_tracked": n}}
        for n in (2, 4)
    ]  # fmt: skip
    state = aggregate("fedadam", payloads, lr=0.1, device=device)["state_dict"]
    assert state == {
        "bn.running_var": [pytest.approx(0.001), 0],
        "bn.running_mean": [4],
        "bn.num_batches_tracked": 9,
        "frozen": [7],
    }


@pytest.mark.parametrize("delta", [{"w": [1e308]}, {"w": [np.nan]}, {"w": [1.0], "extra": [1.0]}])
@pytest.mark.parametrize("spoiled", [0, 1])
def test_later_rounds_are_as_if_a_bad_delta_had_never_come(delta, spoiled):
    tested, clean = aggregators.create("fedadam"), aggregators.create("fedadam")
    for number in range(3):
        honest = [{"n_samples": 2, "delta": {"w": [v + number]}, "base_state": {"w": [0.0]}} for v in (1.0, -4.0)]
        extra = [honest[0] | {"delta": delta}] * (number == spoiled)
        assert result_of(tested.aggregate(extra + honest, 3)) == result_of(clean.aggregate(honest, 2))


def test_the_first_base_state_is_not_the_reference():
    payloads = [{"n_samples": 1, "delta": [1.0], "base_state": base} for base in ([9.0], [2.0], np.float32([2]), None)]
    reply = aggregate("fedavg_delta", payloads)
    assert reply["state_dict"] == [3.0]
    assert column(reply, "accepted") == [False, True, True, True]
    assert aggregate("fedavg_delta", payloads, base_state=[9.0])["state_dict"] == [10.0]


def test_a_base_state_with_nan_or_another_shape_costs_only_its_sender():
    for base in ([np.nan], [1.0, 2.0]):
        payloads = [{"n_samples": 1, "delta": [1.0], "base_state": one} for one in (base, [2.0])]
        assert aggregate("fedavg_delta", payloads)["state_dict"] == [3.0]


def test_a_robust_rule_runs_under_an_optimizer():
    payloads = [{"n_samples": 1, "delta": [v], "base_state": [0.0]} for v in (1, 1, 1, 1, -1000)]
    for rule in ("median", aggregators.Krum(f=1), aggregators.TrimmedMean(trim=1)):
        reply = aggregators.FedAdamDeltaAggregator(lr=0.1, tau=1e-3, rule=rule).aggregate(payloads, 5)
        assert reply["state_dict"] == pytest.approx([0.0990099], abs=1e-7)


@pytest.mark.parametrize(
    "name", ["bn/moving_variance", "bn/moving_variance:0", "batch_stats/BatchNorm_0/var", "bn._variance"]
)
@pytest.mark.parametrize("aggregator", VARIANCES)
def test_the_statistics_of_other_frameworks_bypass_it_too(aggregator, name):
    reply = aggregate(aggregator, [{"n_samples": 1, "base_state": {name: [0.002]}, "delta": {name: [-0.001]}}])
    assert (reply["state_dict"][name], reply["report"]["notes"]) == (pytest.approx([0.001]), [])


def test_buffers_without_telling_names_can_be_marked_and_are_asked_for():
    payloads = [{"n_samples": 1, "base_state": [np.array([0.002])] * 2, "delta": [np.array([-0.001])] * 2}]
    unmarked, marked = aggregate("fedadam", payloads), aggregate("fedadam", payloads, buffers=1)
    assert "no buffer could be found" in unmarked["report"]["notes"][0]
    assert (np.ravel(marked["state_dict"]), marked["report"]["notes"]) == (pytest.approx([-0.008, 0.001], 1e-3), [])
    assert "matches stats.*" in aggregate("fedadam", payloads, buffers="1, stats.*")["report"]["notes"][0]
    assert aggregate("fedadam", payloads, buffers="")["report"]["notes"] == []


def test_an_ignored_base_state_and_a_float16_that_is_cut_off_are_mentioned():
    aggregator = aggregators.create("fedavg_delta")
    payload = {"n_samples": 1, "delta": np.float16([30000]), "base_state": np.float16([30000])}
    first, second = (aggregator.aggregate([payload], 1) for _ in range(2))
    assert first["report"]["notes"] == column(first, "notes")[0] == []
    assert "largest float16" in second["report"]["notes"][0]
    assert "base_state was ignored" in column(second, "notes")[0][0]
