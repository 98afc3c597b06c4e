"""Whole runs on unequal clinics, against the same mathematics written out here.

With one full-batch step a round, a clinic's update is its gradient times the step size. The mean by
size is then gradient descent on the pooled rows, and every other rule is a few lines of numpy.
"""

import numpy as np
import oracles
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from clients import COLUMN_NAMES
from clients.learners.catalogue import LEARNERS
from clients.run.aggregating import fitting_aggregators
from clients.tasks.cohort import Cohort
from tests.helpers import plan_for
from us130_app.runtime.federate import federate

SIZES = np.array([40, 400, 80, 200, 130, 60, 90])
COLUMNS, HIDDEN = len(COLUMN_NAMES), 3
LR, L2 = 0.1, 50.0
SERVER_LR, BETA1, BETA2, TAU = 0.02, 0.5, 0.9, 0.01
SERVER_OPTIONS = {
    "gradient_step": {"lr": SERVER_LR},
    "fedavgm": {"lr": 0.7, "momentum": BETA1},
    "qfedavg": {"q": 2.0, "lipschitz": 5.0},
    "fedadagrad": {"lr": SERVER_LR, "beta1": BETA1, "tau": TAU},
    "fedadam": {"lr": SERVER_LR, "beta1": BETA1, "beta2": BETA2, "tau": TAU},
    "fedyogi": {"lr": SERVER_LR, "beta1": BETA1, "beta2": BETA2, "tau": TAU},
}


@pytest.fixture(scope="module")
def parts(dataset):
    ends = np.cumsum([0, *SIZES])
    return {f"clinic {i}": dataset.cohort.take(slice(ends[i], ends[i + 1])) for i in range(len(SIZES))}


def forward(model, theta, cohort):
    """The rows' scores and labels, and the parameters that are penalized."""
    rows, labels = torch.tensor(cohort.design()).double(), torch.tensor(cohort.labels).double()
    if model == "mlp":
        first, first_bias, second, bias = theta.split([HIDDEN * COLUMNS, HIDDEN, HIDDEN, 1])
        scores = (rows @ first.reshape(HIDDEN, COLUMNS).T + first_bias).relu() @ second + bias
        penalized = torch.cat([first, second])
    else:
        penalized, bias = theta.split([COLUMNS, 1])
        scores = rows @ penalized + bias
    return scores, labels, penalized


def log_loss(model, theta, cohort):
    scores, labels, _ = forward(model, torch.tensor(theta), cohort)
    return torch.nn.functional.binary_cross_entropy_with_logits(scores, labels).item()


def gradient(model, theta, cohort):
    """Of the mean loss on these rows, plus the penalty's share of one row among all clinics'."""
    theta = torch.tensor(theta, requires_grad=True)
    scores, labels, penalized = forward(model, theta, cohort)
    if model == "svm":
        losses = 4.5 * labels * (1 - scores).relu() ** 2 + 0.5625 * (1 - labels) * (1 + scores).relu() ** 2
    else:
        losses = scores.exp().log1p() - labels * scores
    (losses.mean() + L2 / 2 * penalized.square().sum() / SIZES.sum()).backward()
    return theta.grad.numpy()


def geometric_median(updates):
    point = updates.mean(axis=0)
    for _ in range(2000):
        point = np.average(updates, axis=0, weights=1 / np.linalg.norm(updates - point, axis=1).clip(1e-15))
    return point


def by_krum_score(updates):
    return updates[oracles.krum_scores(updates, 1).argsort()]


def clipped_mean(updates):
    norms = np.linalg.norm(updates, axis=1, keepdims=True)
    return (updates * np.minimum(1, np.median(norms) / norms)).mean(axis=0)


ROBUST_RULES = {
    "median": lambda updates: np.median(updates, axis=0),
    "trimmed_mean": lambda updates: np.sort(updates, axis=0)[1:-1].mean(axis=0),
    "geometric_median": geometric_median,
    "krum": lambda updates: by_krum_score(updates)[0],
    "multi_krum": lambda updates: by_krum_score(updates)[:-1].mean(axis=0),
    "clipped_mean": clipped_mean,
    "bulyan": oracles.bulyan,
    "centered_clipping": oracles.centered_clipping,
}
VARIANCES = {
    "fedadagrad": lambda variance, squared: variance + squared,
    "fedadam": lambda variance, squared: BETA2 * variance + (1 - BETA2) * squared,
    "fedyogi": lambda variance, squared: variance - (1 - BETA2) * squared * np.sign(variance - squared),
}


def flat(tensors):
    return np.concatenate([np.ravel(values) for values in tensors], dtype=float)


@pytest.mark.parametrize(
    ("model", "aggregator"), [(m, a) for m in ("logistic", "svm", "mlp") for a in fitting_aggregators(LEARNERS[m])]
)
def test_full_batch_steps_match_the_mathematics(model, aggregator, parts):
    # SCAFFOLD corrects the steps from its second round on. CROWD weighs by size until its third.
    step_sizes = [LR] if aggregator == "scaffold" else [LR, LR / 10]
    own = {"hidden": HIDDEN, "dropout": 0} if model == "mlp" else {"weak_factor": 1}
    options = {f"client.{name}": value for name, value in (own | {"steps": 1, "lr": LR, "l2": L2}).items()}
    plan = plan_for(model, aggregator, options | SERVER_OPTIONS.get(aggregator, {}), rounds=len(step_sizes))
    run = federate(parts, plan)
    reports = [exchange["report"] for exchange in run.exchanges if exchange["aggregator"] == aggregator]

    pooled = Cohort.joined(list(parts.values()))
    job = plan.job()
    theta, momentum, variance = flat(plan.learner(pooled, job).initial().values()), 0, 0
    for lr, report in zip(step_sizes, reports[-len(step_sizes) :], strict=True):
        pooled_update = -lr * gradient(model, theta, pooled)
        updates = np.array([-lr * gradient(model, theta, part) for part in parts.values()])
        if aggregator == "centered_clipping":
            momentum = oracles.centered_clipping(updates, momentum)
            theta += momentum
        elif aggregator in ROBUST_RULES:
            theta += ROBUST_RULES[aggregator](updates)
        elif aggregator == "fedavgm":
            momentum = BETA1 * momentum + pooled_update
            theta += SERVER_OPTIONS["fedavgm"]["lr"] * momentum
        elif aggregator == "qfedavg":
            losses = np.array([log_loss(model, theta, part) for part in parts.values()])
            theta += oracles.qfedavg(updates, SIZES, losses, **SERVER_OPTIONS["qfedavg"])
        elif aggregator in ("fedoui", "fedcrf"):  # their weights have oracles in test_reweighting.py
            theta += np.array([line["weight"] for line in report["clients"]]) @ updates
        elif aggregator in VARIANCES:
            momentum = BETA1 * momentum + (1 - BETA1) * pooled_update
            variance = VARIANCES[aggregator](variance, pooled_update**2)
            theta += SERVER_LR * momentum / (np.sqrt(variance) + TAU)
        elif aggregator == "gradient_step":
            theta -= SERVER_LR * gradient(model, theta, pooled)
        else:
            theta += pooled_update
    np.testing.assert_allclose(flat(values for _, values in run.model.predictor), theta, rtol=0, atol=1e-6)


@pytest.mark.parametrize("aggregator", ["linear", "linear_svm", "fedavg", "mean", "fedavg_delta", *ROBUST_RULES])
def test_a_teams_linear_model_is_the_rule_on_each_clinics_own_fit(aggregator, parts):
    fits = [LogisticRegression(C=0.1).fit(part.design().astype(float), part.labels) for part in parts.values()]
    start = np.append(np.zeros(COLUMNS), -2)
    updates = np.array([flat([fit.coef_, fit.intercept_]) for fit in fits]) - start
    rule = ROBUST_RULES.get(aggregator, lambda updates: np.average(updates, axis=0, weights=SIZES))
    predictor = federate(parts, plan_for(LogisticRegression(C=0.1), aggregator)).model.predictor
    np.testing.assert_allclose(flat([predictor.weights, predictor.bias]), start + rule(updates), rtol=0, atol=1e-5)


def test_the_forest_is_the_mean_by_size_of_each_clinics_forest(parts, clinics):
    forests, features = {}, clinics.test.design()
    run = federate(
        parts,
        plan_for("forest", options={"client.trees": 3, "client.min_leaf_rows": 5}),
        on_round=lambda step: forests.update({step.learner.job.client_id: step.learner.fitted}),
    )
    expected = np.average([forests[name].predict_proba(features)[:, 1] for name in parts], axis=0, weights=SIZES)
    np.testing.assert_allclose(run.model.predictor.probabilities(features), expected, rtol=0, atol=1e-9)
