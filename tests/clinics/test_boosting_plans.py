"""How many trees boosting grows at once, and in how many exchanges."""

import numpy as np
import pandas as pd
import pytest

import aggregators
from clients import Number, Task
from tests.helpers import plan_for
from us130_app import load, partition, simulate
from us130_app.tool.config import ToolConfig

TOOL = {"exchanges": ToolConfig().federated_rounds, "evaluates": True}


@pytest.mark.parametrize(
    ("given", "width", "exchanges"),
    [
        ({}, 8, 59),
        ({"evaluates": True, "secure": True}, 8, 63),
        ({"options": {"max_depth": 3, "lambda": 5, "min_bin_rows": 5}}, 8, 59),
        ({"options": {"parallel_trees": 16}}, 16, 31),
        ({"options": {"parallel_trees": 8, "n_trees": 200}}, 8, 103),
        ({"options": {"parallel_trees": 8}, "rounds": 20}, 8, 23),
        ({"options": {"parallel_trees": 1}}, 1, 500),
        ({"aggregator": aggregators.create("boosting_histogram", parallel_trees=1)}, 1, 500),
        ({"rounds": 20}, 1, 23),
        ({"options": {"exchanges": 21}}, 1, 23),
        ({"options": {"n_trees": 120}}, 1, 500),
        ({"options": {"learning_rate": 0.3}}, 1, 500),
        ({"options": {"colsample": 1}}, 1, 500),
        (TOOL, 23, 24),
        (TOOL | {"secure": True}, 27, 24),
        (TOOL | {"exchanges": 60}, 8, 60),
        (TOOL | {"exchanges": 500}, 1, 500),
    ],
)
def test_the_width_and_the_exchanges_follow_from_what_is_given(given, width, exchanges):
    plan = plan_for("boosting", **given)
    assert (plan.contract.options["parallel_trees"], plan.exchanges) == (width, exchanges)
    assert (plan.alone().contract.options, plan.alone().rounds) == (
        plan.contract.options | {"min_bin_rows": 0},
        plan.rounds,
    )


def test_counted_rounds_of_one_tree_point_to_the_option(clinics):
    one, several = (
        simulate(clinics, "boosting", rounds=4, options=options, baselines=False)
        for options in ({}, {"parallel_trees": 3})
    )
    assert [len(result.model.predictor.trees) for result in (one, several)] == [1, 3]
    assert ["parallel_trees=8" in " ".join(result.remarks()) for result in (one, several)] == [True, False]


@pytest.mark.parametrize("features", ["a", "ab", "abc"])
def test_a_task_of_few_features_learns_their_interaction(features):
    random = np.random.default_rng(0)
    table = pd.DataFrame({name: random.normal(size=1500) for name in features})
    table["sick"] = (np.abs(table["a"]) > 0.7) ^ (table[features[-1]] > 0.4)
    task = Task([Number(name, centre=0, unit=1) for name in features], "sick")
    result = simulate(partition(load(table, task=task), 2), "boosting", baselines=False)
    assert result.metrics["federated"]["auroc"] > 0.97
