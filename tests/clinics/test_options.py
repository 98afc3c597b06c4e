"""An option has one value in a run, however it was set."""

import numpy as np
import pytest

import aggregators
from aggregators import unpack
from clients import InputError
from us130_app import partition, simulate

BOOSTING = {"exchanges": 4, "n_trees": 1, "max_depth": 2, "learning_rate": 0.2, "lambda": 5, "gamma": 0.1,
            "min_child_weight": 2, "min_leaf_rows": 30, "colsample": 0.8, "min_bin_rows": 10, "seed": 7}  # fmt: skip


@pytest.mark.parametrize(
    ("model", "name", "options"),
    [
        ("logistic-exact", "logistic_newton", {"l2": 1}),
        ("boosting", "boosting_histogram", BOOSTING),
        ("forest", "forest_union", {"max_weight": 0.5, "min_clients": 2}),
        ("logistic", "fedadam", {"lr": 0.2, "beta1": 0.1, "tau": 0.1, "rule": "trimmed_mean", "trim": 0}),
        ("svm", "crowd", {"horizon": 5, "guard": 0}),
    ],
)
def test_a_pinned_option_equals_one_that_is_sent(model, name, options, dataset):
    clinics, own = partition(dataset, 2, "size-skew"), {"client.trees": 3} if model == "forest" else {}
    rounds = 3 if model in ("logistic", "svm") else None
    pinned = simulate(clinics, model, aggregators.create(name, **options), options=own, rounds=rounds)
    sent = simulate(clinics, model, name, options=options | own, rounds=rounds)
    assert pinned.settings() == sent.settings()
    assert pinned.settings()["options"].items() >= options.items() <= pinned.rounds[1]["report"]["options"].items()
    assert pinned.metrics | {"cost": None} == sent.metrics | {"cost": None}


def test_a_wish_against_a_pinned_option_is_overruled_everywhere_and_noted(clinics):
    result = simulate(clinics, "logistic-exact", aggregators.create("logistic_newton", l2=1), options={"l2": 500})
    assert result.settings()["options"]["l2"] == result.model.predictor.l2 == 1
    assert result.metrics["pooled"]["log_loss"] == pytest.approx(result.metrics["federated"]["log_loss"])
    assert any("fixed by the coordinator" in remark for remark in result.remarks())


@pytest.mark.parametrize(
    ("model", "name", "options"),
    [
        ("logistic-exact", "logistic_newton", {"intercept": False}),
        ("boosting", "boosting_histogram", {"exchanges": 50}),
    ],
)
def test_a_pinned_option_that_cannot_hold_is_refused_as_a_sent_one_is(model, name, options, clinics):
    with pytest.raises(InputError, match=f"option {min(options)}"):
        simulate(clinics, model, aggregators.create(name, **options), rounds=9)


@pytest.mark.parametrize("told", [True, False])
def test_under_a_pinned_min_bin_rows_no_smaller_bin_leaves_a_clinic(told, clinics):
    counts = []

    class Spy(type(aggregators.create("boosting_histogram"))):
        def aggregate(self, data, n_clients=None, meta=None):
            counts.extend(unpack(p["histograms"])[..., 2].ravel() for p in data if "histograms" in p)
            if not told:  # as on the platform, where the coordinator may have pinned what no clinic knows of
                self.pinned = {"min_bin_rows": 10}
            return super().aggregate(data, n_clients, meta)

    result = simulate(clinics, "boosting", Spy(min_bin_rows=10 if told else None), rounds=6, baselines=False)
    assert (min(np.setdiff1d(np.concatenate(counts), [0])), result.metrics["set_aside"]) == (10, [])
