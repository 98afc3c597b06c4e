"""Our own extremely randomized trees, and the two ways to their leaves, against scikit-learn and plain loops."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import ks_2samp
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from aggregators import unpack
from aggregators.payloads.trees import Tree
from clients import export_forest
from clients.learners.trees.extra_trees import MAX_DRAWS, ExtraTrees
from clients.learners.trees.leaves import Leaves
from clients.learners.trees.ranks import Ranks
from clients.messages import checked
from tests.helpers import plan_for
from us130_app.runtime.federate import federate


def table(rows, seed=0):
    """Two unevenly spaced counts, a constant, and levels from common to rare."""
    random = np.random.default_rng(seed)
    counts = np.column_stack([random.poisson(2, rows) ** 2, np.log2(1 + random.poisson(9, rows)) - 3, np.ones(rows)])
    features = np.hstack([counts, random.random((rows, 7)) < [0.7, 0.5, 0.4, 0.3, 0.2, 0.1, 0.01]]).astype(np.float32)
    scores = features @ [0.08, 1, -1, 0.9, -0.7, 0.5, 0.8, -1, 0.6, 1]
    return features, (random.logistic(size=rows) < scores).astype(np.int8)


def path(tree, row):
    nodes = [0]
    while tree["left"][node := nodes[-1]] != -1:
        goes_left = float(row[tree["feature"][node]]) <= tree["threshold"][node]
        nodes.append(tree["left" if goes_left else "right"][node])
    return nodes


def by_hand(tree, features):
    return np.array([tree["probability"][path(tree, row)[-1]] for row in features])


def test_on_levels_and_with_all_columns_tried_it_is_the_best_tree():
    features, labels = table(3000)
    levels, random = features[:, 3:], np.random.default_rng(1)
    draws = random.integers(3000, size=3000)
    ours = ExtraTrees(Ranks.of(levels), labels, 25, 5, share=1).grow(draws, random).tree
    theirs = DecisionTreeClassifier(criterion="entropy", min_samples_leaf=25, max_depth=5)
    theirs.fit(levels, labels, sample_weight=np.bincount(draws, minlength=3000))
    assert len(ours["left"]) == theirs.tree_.node_count > 30
    np.testing.assert_allclose(by_hand(ours, levels), theirs.predict_proba(levels)[:, 1], atol=1e-12)


@pytest.mark.parametrize(("draws", "min_leaf_rows", "max_depth"), [(500, 1, 40), (900, 20, 3), (MAX_DRAWS, 7, 24)])
def test_every_node_holds_the_event_rate_of_the_drawn_rows_that_reach_it(draws, min_leaf_rows, max_depth):
    features, labels = table(700)
    random = np.random.default_rng(2)
    drawn = random.integers(700, size=draws)
    grown = ExtraTrees(Ranks.of(features), labels, min_leaf_rows, max_depth, 0.3).grow(drawn, random)
    checked(Tree, grown.tree)
    times, reaches = np.bincount(drawn, minlength=700), np.zeros((len(grown.tree["left"]), 700), bool)
    for place in np.flatnonzero(times):
        reaches[path(grown.tree, features[place]), place] = True
    np.testing.assert_allclose(grown.tree["probability"], reaches @ (times * labels) / (reaches @ times), atol=1e-15)
    assert grown.smallest_leaf == reaches.sum(axis=1).min() >= min_leaf_rows
    assert 2 < reaches.sum(axis=0).max() <= max_depth + 1
    assert grown.bag.tolist() == np.flatnonzero(times).tolist()


def test_its_trees_are_distributed_as_scikit_learns():
    features, labels = table(600)
    random, grower = np.random.default_rng(3), ExtraTrees(Ranks.of(features), labels, 10, 6, 0.3)
    ours = [grower.grow(random.integers(600, size=600), random).tree for _ in range(400)]
    settings = {"criterion": "entropy", "min_samples_leaf": 10, "max_depth": 6, "max_features": 0.3, "bootstrap": True}
    forest = ExtraTreesClassifier(400, random_state=0, **settings).fit(features, labels)
    theirs = [unpack(tree) for tree in export_forest(forest)["trees"]]
    for measure in (
        lambda tree: [len(tree["left"])],
        lambda tree: tree["feature"][:1],
        lambda tree: tree["threshold"][tree["feature"] == 0][:1],
        lambda tree: tree["threshold"][tree["feature"] == 1][:1],
        lambda tree: [by_hand(tree, features[:8]).sum()],
    ):
        assert ks_2samp(*(np.concatenate(list(map(measure, trees))) for trees in (ours, theirs))).pvalue > 0.01


@pytest.mark.parametrize("rows", [0, 1, 13, 400])
@pytest.mark.parametrize("continuous", [False, True])
def test_rows_reach_the_leaves_that_scikit_learn_finds(rows, continuous):
    features, labels = table(900)
    new = table(rows, seed=5)[0]
    new[:, 0] = new[:, 0] * 1.5 - 1 + continuous * np.random.default_rng(0).random(rows)
    leaves = Leaves(new)
    assert (leaves.sets is None) == (rows == 0 or (continuous and rows > 256))
    forest = RandomForestClassifier(3, random_state=0).fit(features, labels)
    for tree, theirs in zip(export_forest(forest)["trees"], forest.estimators_, strict=True):
        expected = theirs.predict_proba(new)[:, 1] if rows else []
        np.testing.assert_allclose(leaves.probabilities(unpack(tree)), expected, atol=1e-15)


def test_a_row_at_a_threshold_goes_left():
    stump = {"left": [1, -1, -1], "right": [2, -1, -1], "feature": [1, -2, -2], "probability": [0, 0.25, 0.75]}
    leaves = Leaves(np.array([[9, 1], [9, 2], [0, 3]], np.float32))
    for threshold, going_left in ((0, 0), (1, 1), (2, 2), (3, 3), (1e30, 3)):
        tree = {name: np.array(values) for name, values in (stump | {"threshold": [threshold, 0, 0]}).items()}
        assert leaves.probabilities(tree).tolist() == [0.25] * going_left + [0.75] * (3 - going_left)


def test_a_baseline_is_the_mean_of_its_trees_and_is_calibrated_out_of_bag(clinics):
    rows, learners = clinics.readable["clinic_001"].take(slice(200)), []
    plan = plan_for("forest", options={"client.trees": 3, "client.min_leaf_rows": 5})
    run = federate({"pooled": rows}, replace(plan, baseline_of=4), on_round=lambda step: learners.append(step.learner))
    grown, features = learners[0].grown, rows.design()
    assert len(grown) == 12
    risks = np.array([by_hand(one.tree, features) for one in grown])
    np.testing.assert_allclose(run.model.predictor.probabilities(features), risks.mean(axis=0), atol=1e-12)
    unseen = np.array([~np.isin(np.arange(200), one.bag) for one in grown])
    expected = np.average(risks, axis=0, weights=unseen | ~unseen.any(axis=0))
    np.testing.assert_allclose(expit(learners[0].training_scores()), expected, atol=2e-6)
