import numpy as np
import pytest
import xgboost
from helpers import aggregate, column, through_the_wire
from hypothesis import given
from scipy.special import expit
from sklearn.ensemble import ExtraTreesClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

import aggregators
from aggregators import AggregationError, pack, unpack
from aggregators.testing.mutations import mutated
from clients import InputError, export_forest, predict_forest
from clients.learners.trees.boosting import HistogramClient
from clients.targets.base import Outcomes
from clients.targets.binary import Binary

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 5))
Y = (X[:, 0] + X[:, 1] * X[:, 2] + RANDOM.normal(size=600) > 0).astype(int)


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(15, class_weight="balanced"),
        ExtraTreesClassifier(15, min_samples_leaf=20),
        DecisionTreeClassifier(),
    ],
)
def test_an_exported_forest_predicts_as_scikit_learn_does(estimator):
    forest = estimator.set_params(random_state=0).fit(X, Y)
    thresholds = getattr(forest, "estimators_", [forest])[0].tree_.threshold
    rows = np.vstack(
        [RANDOM.normal(size=(500, 5)), np.repeat(thresholds[:, None], 5, axis=1)]
    )  # some right on the edge
    reply = through_the_wire(aggregate("forest_union", [through_the_wire(export_forest(forest) | {"n_samples": 600})]))
    np.testing.assert_allclose(predict_forest(reply, rows), forest.predict_proba(rows)[:, 1], atol=1e-9, rtol=0)


def test_more_trees_buy_no_more_weight_and_one_class_is_enough():
    many = RandomForestClassifier(30, random_state=0).fit(X, Y)
    negative = RandomForestClassifier(2).fit(X, 0 * Y)
    reply = aggregate(
        "forest_union",
        [export_forest(many) | {"n_samples": 100}, export_forest(negative) | {"n_samples": 300}],
    )
    np.testing.assert_allclose(predict_forest(reply, X), many.predict_proba(X)[:, 1] / 4, atol=1e-9)


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(),
        GradientBoostingClassifier(n_estimators=2).fit(X, Y),
        DecisionTreeClassifier().fit(X, np.arange(600) % 3),
    ],
)
def test_what_is_no_binary_forest_is_not_exported(estimator):
    with pytest.raises(InputError, match="export_forest takes"):
        export_forest(estimator)


TREE = {"left": [1, -1, 3, -1, -1], "right": [2, -1, 4, -1, -1], "feature": [0, -2, 1, -2, -2],
        "threshold": [0.0] * 5, "probability": [0.5, 0.1, 0.5, 0.2, 0.9]}  # fmt: skip


def forest_of(tree, **limits):
    return aggregate("forest_union", [{"n_samples": 1, "n_features": 2, "trees": [tree]}], **limits)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"left": [1, -1, 9, -1, -1]}, "exactly one"),
        ({"left": [1, -1, 0, -1, -1]}, "exactly one"),
        ({"right": [2, -1, 3, -1, -1]}, "exactly one"),
        ({"left": [1, -1, 2, -1, -1], "right": [3, -1, 4, -1, -1]}, "cycle"),
        ({"right": [2, 4, 4, -1, -1]}, "two children"),
        ({"left": [1.5, -1, 3, -1, -1]}, "indices"),
        ({"feature": [2, -2, 1, -2, -2]}, "below n_features"),
        ({"feature": [-1, -2, 1, -2, -2]}, "a feature"),
        ({"threshold": [np.nan] * 5}, "NaN"),
        ({"probability": [0.5, 1.1, 0.5, 0.2, 0.9]}, "between 0 and 1"),
        ({"probability": [0.5]}, "each node"),
    ],
)
def test_a_malformed_tree_is_refused(change, reason):
    with pytest.raises(AggregationError, match=f"trees.0.*{reason}"):
        forest_of(TREE | change)


def test_trees_are_limited_in_depth_size_and_number():
    assert forest_of(TREE, max_tree_depth=2, max_nodes=5)["status"] == "ok"
    for limit in ({"max_tree_depth": 1}, {"max_nodes": 4}):
        with pytest.raises(AggregationError, match=next(iter(limit))):
            forest_of(TREE, **limit)
    with pytest.raises(AggregationError, match="max_trees"):
        aggregate("forest_union", [{"n_samples": 1, "n_features": 2, "trees": [TREE] * 2}], max_trees=1)


@given(mutated(TREE))
def test_a_mutated_tree_is_refused_or_can_be_walked(tree):
    try:
        reply = forest_of(tree)
    except AggregationError:
        return
    assert set(predict_forest(reply, X[:, :2])) <= set(tree["probability"])


def test_predictions_are_averaged_by_probability_or_by_vote():
    payloads = [
        {"n_samples": n, "predictions": p} for n, p in ((1, [0.9, 0.2]), (3, [0.1, 0.6]), (9, [1.5, 0.0]), (9, [0.5]))
    ]
    assert aggregate("prediction_average", payloads)["predictions"] == pytest.approx([0.3, 0.5])
    assert aggregate("prediction_average", payloads, method="vote")["predictions"] == [0.25, 0.75]


def sums(g_left, h_left, g_right, h_right):
    return {"g_left": g_left, "h_left": h_left, "g_right": g_right, "h_right": h_right}


def test_one_split_with_its_options():
    payloads = [{"candidates": {"a:1": sums(-3, 1, 3, 9), "a:2": sums(-2, 5, 2, 5)}}]
    assert aggregate("boosting_split", payloads, **{"lambda": 3, "gamma": 0.5})["gain"] == pytest.approx(
        (9 / 4 + 9 / 12) / 2 - 0.5
    )
    assert aggregate("boosting_split", payloads, min_child_weight=2)["best_split"] == "a:2"
    assert aggregate("boosting_split", payloads, min_child_weight=6)["best_split"] is None


def test_equal_gains_go_to_the_first_feature_and_bin():
    assert (
        aggregate("boosting_split", [{"candidates": dict.fromkeys(["b:1", "a:10", "a:9"], sums(-1, 1, 1, 1))}])[
            "best_split"
        ]
        == "a:9"
    )


def test_impossible_split_statistics_are_set_aside():
    good = {"a:1": sums(-3, 1, 3, 9), "a:2": sums(-2, 5, 2, 5)}
    payloads = [
        {"candidates": good | change} for change in ({}, {"a:1": sums(0, -1, 0, 11)}, {"a:1": sums(-3, 1, 4, 9)})
    ]
    assert column(aggregate("boosting_split", payloads), "accepted") == [True, False, True]
    assert column(aggregate("boosting_split", payloads, check_totals=True), "accepted") == [
        True,
        False,
        False,
    ]


BINNED = RANDOM.integers(1, 13, size=(4, 3000)).astype(np.uint8)
BINNED[0, RANDOM.random(3000) < 0.15] = 0
LABELS = (RANDOM.random(3000) < expit(np.sin(BINNED[0] / 2) + (BINNED[1] > 6) * (BINNED[2] - 6.0) / 3 - 1)).astype(int)
BINS = np.full(4, 13)


def boost(parts, tamper=lambda number, payloads: payloads, categorical=(0, 0, 0, 0), labels=LABELS, **options):
    options = {"exchanges": 25, "max_depth": 3, "learning_rate": 0.3, "lambda": 1, "colsample": 1} | options
    aggregator, replies = aggregators.create("boosting_histogram", **options), []
    clients = [
        HistogramClient(BINNED[:, rows], Outcomes(labels[rows]), BINS, np.array(categorical), Binary("y"))
        for rows in parts
    ]
    while not (replies and replies[-1]["done"]):
        payloads = [
            client.payload(options.get("min_bin_rows", 0)) | {"client_id": i, "n_samples": len(client.outcomes)}
            for i, client in enumerate(clients)
        ]
        replies.append(through_the_wire(aggregator.aggregate(tamper(len(replies) + 1, payloads), len(clients))))
        for client in clients:
            client.receive(replies[-1])
    return clients[0].model(), replies


THIRDS = np.array_split(np.arange(3000), 3)


def leaf_rows(tree, rows=slice(None)):
    members = {0: np.arange(3000)[rows]}
    tree.route(BINNED, members)
    return members


def test_boosting_matches_xgboost_with_missing_values():
    model, _ = boost(THIRDS, min_child_weight=5, n_trees=8)
    data = xgboost.DMatrix(np.where(BINNED == 0, np.nan, BINNED).T, LABELS)
    parameters = {"objective": "binary:logistic", "max_depth": 3, "eta": 0.3, "lambda": 1, "min_child_weight": 5,
                  "base_score": LABELS.mean(), "tree_method": "exact"}  # fmt: skip
    expected = xgboost.train(parameters, data, 8).predict(data)
    np.testing.assert_allclose(expit(model.binned_scores(BINNED)), expected, atol=1e-5, rtol=0)


def test_categories_are_grouped_by_outcome_not_by_code():
    labels = np.isin(BINNED[3], (2, 7, 11)).astype(int)
    (split,) = boost(THIRDS, categorical=(0, 0, 0, 1), labels=labels, exchanges=2)[0].trees[0].splits
    assert (split.feature, split.left_bins) == (3, [2, 7, 11])


@pytest.mark.parametrize("exchanges", [2, 3, 9])
def test_boosting_fits_itself_to_the_exchanges_and_broadcasts_no_statistics(exchanges):
    model, replies = boost(THIRDS, exchanges=exchanges, max_depth=6, min_child_weight=0)
    assert len(replies) == exchanges
    assert replies[-1]["tree_done"]
    assert min(len(rows) for tree in model.trees for rows in leaf_rows(tree).values()) >= 20
    envelope = {"status", "round", "communication_id", "aggregator", "report", "done", "tree_done", "request"}
    assert {name for reply in replies for name in reply} - envelope == {"splits", "leaves", "base_score"}
    assert {name for reply in replies for node in reply["splits"] + reply["leaves"] for name in node} == {
        "node",
        "feature",
        "left_bins",
        "value",
    }


def test_only_the_smaller_sibling_is_sent():
    assert [len(reply["request"]["nodes"]) for reply in boost(THIRDS, exchanges=4)[1]] == [1, 1, 2, 0]


def test_a_clinic_that_drops_out_mid_tree_leaves_the_others_tree_and_rejoins():
    model, replies = boost(THIRDS, lambda number, payloads: payloads[:2] if number == 3 else payloads, exchanges=7)
    assert [column(reply, "accepted")[2:] for reply in replies[2:5]] == [[], [False], [True]]
    tree, rate = model.trees[0], LABELS.mean()
    members = leaf_rows(tree, slice(2000))
    assert len(tree.leaves) == 8
    for leaf in tree.leaves:
        labels = LABELS[members[leaf.node]]
        assert leaf.value == pytest.approx(
            0.3 * (labels - rate).sum() / (rate * (1 - rate) * len(labels) + 1), abs=1e-6
        )


@pytest.mark.parametrize("number", [2, 3])
@pytest.mark.parametrize("lie", ["negative hessian", "huge gradient", "uneven totals", "scaled"])
def test_impossible_histograms_are_set_aside(lie, number):
    def tamper(now, payloads):
        if now == number:
            histograms = unpack(payloads[0]["histograms"])
            moves = {
                "negative hessian": (1, -(2**40)),
                "huge gradient": (0, 2**40),
                "uneven totals": (0, 1),
                "scaled": (0, 0),
            }
            channel, amount = moves[lie]
            histograms[0, 18, channel] += amount
            histograms[0, 19, channel] -= amount * (lie != "uneven totals")
            payloads[0]["histograms"] = pack(histograms * (3 if lie == "scaled" else 1))
        return payloads

    assert column(boost(THIRDS, tamper, exchanges=4)[1][number - 1], "accepted") == [False, True, True]


def test_held_back_bins_cost_little_and_a_client_that_sends_them_is_set_aside():
    model, replies = boost(THIRDS, min_bin_rows=10)
    assert all(all(column(reply, "accepted")) for reply in replies)
    assert min(len(rows) for tree in model.trees for rows in leaf_rows(tree).values()) >= 20
    assert np.corrcoef(model.binned_scores(BINNED), boost(THIRDS)[0].binned_scores(BINNED))[0, 1] > 0.9

    def careless(number, payloads):
        if number == 2:
            histograms = unpack(payloads[0]["histograms"])
            histograms[0, 1] = [0, 0, 3]
            payloads[0]["histograms"] = pack(histograms)
        return payloads

    assert "min_bin_rows=10" in column(boost(THIRDS, careless, min_bin_rows=10, exchanges=2)[1][1], "reason")[0]
