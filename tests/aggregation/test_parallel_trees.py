"""Boosting with several trees at once."""

import numpy as np
import pytest
import xgboost
from helpers import column, through_the_wire
from scipy.special import expit

import aggregators
from aggregators.errors import PayloadError
from aggregators.kernels.boosting import ROWS
from aggregators.kernels.histograms import Cells, Cuts, RowsInTrees
from clients.learners.trees.boosting import HistogramClient
from clients.targets.base import Outcomes
from clients.targets.binary import Binary

RANDOM = np.random.default_rng(1)
BINS = np.array([13, 5, 9, 13, 3, 7])
BINNED = RANDOM.integers(0, BINS[:, None], size=(6, 2400)).astype(np.uint8)
ODDS = np.sin(BINNED[0] / 2) + (BINNED[1] > 2) * (BINNED[2] - 4.0) / 2 + BINNED[3] / 9 - BINNED[4] / 2 - BINNED[5] / 7
LABELS = (RANDOM.random(2400) < expit(ODDS)).astype(int)
UNEQUAL = np.split(np.argsort(BINNED[0], kind="stable"), [150, 900])
OPTIONS = {"parallel_trees": 4, "exchanges": 7, "max_depth": 3, "lambda": 1, "colsample": 0.5}


def boost(parts=UNEQUAL, tamper=lambda number, payloads: payloads, **options):
    aggregator, replies = aggregators.create("boosting_histogram", **OPTIONS | options), []
    clients = [
        HistogramClient(BINNED[:, rows], Outcomes(LABELS[rows]), BINS, np.zeros(6, bool), Binary("y")) for rows in parts
    ]
    while not (replies and replies[-1]["done"]):
        payloads = [
            client.payload(options.get("min_bin_rows", 0)) | {"client_id": i, "n_samples": len(client.outcomes)}
            for i, client in enumerate(clients)
        ]
        replies.append(through_the_wire(aggregator.aggregate(tamper(len(replies) + 1, payloads))))
        for client in clients:
            client.receive(replies[-1])
    return clients[0].model(), replies


def feature_sets(reply):
    return [request["features"] for request in reply["requests"]]


def test_each_tree_is_the_one_that_xgboost_grows_from_its_stages_scores_and_its_own_features():
    model, replies = boost(learning_rate=0.2, min_child_weight=5)
    rows = np.where(BINNED == 0, np.nan, BINNED).T
    scores = np.full(2400, np.log(LABELS.mean() / (1 - LABELS.mean())))
    parameters = {"objective": "binary:logistic", "max_depth": 3, "eta": 0.2, "lambda": 1, "min_child_weight": 5}
    # XGBoost has no least number of rows in a leaf, but a summed Hessian of 5 takes at least 20 rows.
    for reply in (replies[0], replies[3]):
        tables = [xgboost.DMatrix(rows[:, features], LABELS, base_margin=scores) for features in feature_sets(reply)]
        trees = [xgboost.train(parameters | {"tree_method": "exact"}, table, 1) for table in tables]
        steps = [tree.predict(table, output_margin=True) - scores for tree, table in zip(trees, tables, strict=True)]
        scores = scores + sum(steps)
    assert len(model.trees) == 8
    np.testing.assert_allclose(model.binned_scores(BINNED), scores, atol=1e-5, rtol=0)


def test_any_partition_gives_the_same_trees_although_they_end_at_different_levels():
    options = {"max_depth": 4, "exchanges": 10, "gamma": 6, "parallel_trees": 8, "colsample": 0.3}
    model, replies = boost(**options)
    assert any(len({bool(request["nodes"]) for request in reply["requests"]}) == 2 for reply in replies)
    assert model == boost([np.arange(2400)], **options)[0]


def test_a_client_written_from_the_payloads_description_is_accepted():
    def by_hand(number, payloads):
        if number == 3:
            rows, rate, cells = UNEQUAL[1], LABELS.mean(), []
            sums = np.rint(2**24 * np.column_stack([rate - LABELS, np.full(2400, rate * (1 - rate))]))
            for level, request in zip(honest[1]["levels"], honest[1]["requests"], strict=True):
                (split,), (node,) = level["splits"], request["nodes"]
                inside = rows[np.isin(BINNED[split["feature"], rows], split["left_bins"]) == (node == 1)]
                in_bins = [inside[BINNED[f, inside] == b] for f in request["features"] for b in range(BINS[f])]
                cells += [[*sums[cell].sum(axis=0), len(cell)] for cell in in_bins]
            payloads[1]["histograms"] = cells
        return payloads

    model, honest = boost()
    again, replies = boost(tamper=by_hand)
    assert (again, column(replies[2], "accepted")) == (model, [True] * 3)


@pytest.mark.parametrize(("colsample", "width"), [(1, 1), (0.1, 6), (0.3, 15), (0.5, 16)])
def test_no_two_trees_of_a_stage_have_the_same_features(colsample, width):
    model, replies = boost(parallel_trees=16, colsample=colsample, exchanges=2)
    assert len({tuple(features) for features in feature_sets(replies[0])}) == len(model.trees) == width


def test_n_trees_narrows_the_last_stage():
    model, replies = boost(n_trees=6, exchanges=100)
    assert (len(model.trees), len(replies), len(replies[3]["requests"])) == (6, 7, 2)


def test_the_default_steps_of_many_trees_do_not_overshoot_and_long_ones_get_a_note():
    def loss(model):
        return np.logaddexp(0, model.binned_scores(BINNED) * (1 - 2 * LABELS)).mean()

    untrained = -np.log(np.where(LABELS, LABELS.mean(), 1 - LABELS.mean())).mean()
    (usual, quiet), (long, noted) = (boost(parallel_trees=20, learning_rate=rate) for rate in (None, 0.5))
    assert loss(usual) < untrained < loss(long)
    assert quiet[0]["report"]["notes"] == []
    assert "lower learning_rate to 0.062" in noted[0]["report"]["notes"][0]


def moved(histograms, cell, channel, amount, made_up_for=True):
    histograms[cell, channel] += amount
    histograms[cell - 1, channel] -= amount * made_up_for
    return histograms


LIES = {
    "one tree short": lambda histograms: histograms[:-20],
    "in one tree's shape": lambda histograms: histograms[None],
    "fractions": lambda histograms: histograms + 0.5,
    "scaled": lambda histograms: histograms * 30,
    "negative hessian in the last tree": lambda histograms: moved(histograms, -1, 1, -(2**40)),
    "huge gradient in the last tree": lambda histograms: moved(histograms, -1, 0, 2**40),
    "uneven totals in the last tree": lambda histograms: moved(histograms, -1, ROWS, 1, False),
}


@pytest.mark.parametrize("number", [2, 3])
@pytest.mark.parametrize("lie", LIES)
def test_a_bad_payload_is_set_aside_alone_and_its_sender_rejoins_at_the_next_stage(lie, number):
    def tamper(now, payloads):
        if now == number:
            payloads[2]["histograms"] = LIES[lie](payloads[2]["histograms"])
        return payloads

    model, replies = boost(tamper=tamper, exchanges=5)
    accepted = [[True, True, not number <= now <= 4] for now in range(1, 6)]
    assert [column(reply, "accepted") for reply in replies] == accepted
    assert model == boost(tamper=lambda now, payloads: payloads[: 2 if now == number else 3], exchanges=5)[0]


def test_roots_with_different_gradients_are_set_aside():
    def tamper(number, payloads):
        if number == 2:
            payloads[0]["histograms"][: BINS[first].sum(), 0] *= -1
        return payloads

    first = feature_sets(boost(exchanges=2)[1][0])[0]
    assert column(boost(tamper=tamper, exchanges=2)[1][1], "accepted") == [False, True, True]


def test_held_back_bins_stay_at_the_clinic():
    counts = []

    def look(number, payloads):
        counts.extend(payload["histograms"][:, ROWS] for payload in payloads if number > 1)
        return payloads

    replies = boost(tamper=look, min_bin_rows=10)[1]
    assert np.setdiff1d(np.concatenate(counts), [0]).min() == 10
    assert all(all(column(reply, "accepted")) for reply in replies)


def test_sizes_past_the_limits_are_refused_at_the_set_up():
    small = {"bins": [4] * 10, "categorical": [0] * 10, "positives": 5, "n_samples": 10}
    payloads = [small | {"client_id": i, "options": {"parallel_trees": 8}} for i in range(4)]
    payloads[0]["bins"], payloads[1]["options"] = [256] * 10, {"parallel_trees": 65}
    reasons = column(aggregators.create("boosting_histogram", max_elements=5000).aggregate(payloads), "reason")
    assert ("max_elements=5000" in reasons[0], "parallel_trees" in reasons[1], reasons[2:]) == (True, True, [None] * 2)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda reply: reply["levels"].pop(),
        lambda reply: reply["requests"].pop(),
        lambda reply: reply["requests"][3].update(nodes=[5]),
        lambda reply: reply["requests"][3].update(nodes=[1, 1]),
        lambda reply: reply["requests"][3].update(features=[6]),
        lambda reply: reply["requests"][3].update(features=[]),
        lambda reply: reply["levels"][3]["splits"][0].update(node=4),
        lambda reply: reply.update(tree_done=True),
    ],
)
def test_a_clinic_refuses_a_reply_that_does_not_fit_its_trees(spoil):
    set_up, roots, *_ = boost(exchanges=3)[1]
    client = HistogramClient(BINNED, Outcomes(LABELS), BINS, np.zeros(6, bool), Binary("y"))
    client.receive(set_up)
    spoil(roots)
    with pytest.raises(PayloadError):
        client.receive(roots)


def test_histograms_of_unlike_trees_on_more_rows_than_are_summed_at_once():
    rows, bins = RANDOM.integers(0, 3, size=(70_000, 3)).astype(np.uint8), np.array([3, 5, 4])
    gradients, hessians = RANDOM.integers(-(2**24), 2**24, size=(2, len(rows)))
    trees = RowsInTrees(rows, gradients * 1.0, hessians * 1.0, trees=3)

    def summed(*nodes):
        cells = [chosen & (rows[:, f] == b) for chosen, features in nodes for f in features for b in range(bins[f])]
        return [[gradients[cell].sum(), hessians[cell].sum(), cell.sum()] for cell in cells]

    assert trees.histograms(Cells([([], [1]), ([0], [2, 0]), ([0], [2])], bins)).tolist() == summed(
        (True, [2, 0]), (True, [2])
    )
    trees.split(Cuts([[(0, 1, [0, 2])], [], [(0, 0, [])]]))
    trees.split(Cuts([[(1, 2, [1])], [], []]))
    left, second = rows[:, 1] != 1, rows[:, 2] == 1
    expected = summed((left & ~second, [0, 2]), (~left, [0, 2]), (True, [1]), (False, [2]), (True, [2]))
    assert trees.histograms(Cells([([4, 2], [0, 2]), ([0], [1]), ([1, 2], [2])], bins)).tolist() == expected
    scores = np.zeros(len(rows))
    trees.add_leaves([{2: 1, 3: 2, 4: 4}, {0: 8}, {1: 16, 2: 32}], scores)
    assert (scores == np.select([~left, second], [1, 2], 4) + 8 + 32).all()
