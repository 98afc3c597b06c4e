import numpy as np
import pytest
import statsmodels.api as sm
from helpers import aggregate, column, through_the_wire
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import aggregators
from clients import newton_statistics

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3000, 4)) * [1, 100, 0.01, 1] + [0, 50, 0, 0]
Y = (RANDOM.random(3000) < expit(X @ [1, 0.005, 30, 0] - 2)).astype(int)


def fit(features, labels, clinics=5, rounds=10, **options):
    aggregator, coefficients = (
        aggregators.create("logistic_newton", **options),
        np.zeros(features.shape[1] + 1),
    )
    parts = np.array_split(labels.argsort(), clinics)  # most clinics have one class only
    for _ in range(rounds):
        reply = through_the_wire(
            aggregator.aggregate([newton_statistics(features[r], labels[r], coefficients) for r in parts], clinics)
        )
        coefficients = np.array(reply["coefficients"])
        if reply["done"]:
            break
    return reply


@pytest.mark.parametrize("clinics", [1, 5, 130])
def test_it_matches_statsmodels(clinics):
    reply, pooled = fit(X, Y, clinics), sm.Logit(Y, sm.add_constant(X)).fit(disp=0, tol=1e-12)
    assert reply["done"]
    np.testing.assert_allclose(reply["coefficients"], pooled.params, atol=1e-6, rtol=0)
    np.testing.assert_allclose(reply["standard_errors"], pooled.bse, atol=1e-6, rtol=0)


def test_the_penalty_is_added_once_and_spares_the_intercept():
    pooled = LogisticRegression(C=1 / 20, solver="newton-cholesky", tol=1e-12).fit(X, Y)
    np.testing.assert_allclose(
        fit(X, Y, l2=20)["coefficients"], [*pooled.intercept_, *pooled.coef_[0]], atol=1e-6, rtol=0
    )


def test_empty_and_collinear_columns_are_left_out_and_named():
    reply = fit(np.column_stack([X, np.zeros(3000), X[:, 0] - 2 * X[:, 3], np.ones(3000)]), Y)
    assert reply["dropped"] == [5, 6, 7]
    assert reply["coefficients"] == pytest.approx([*fit(X, Y)["coefficients"], 0, 0, 0])
    assert reply["standard_errors"][5:] == [None] * 3


def test_separation_is_named_and_a_penalty_ends_it():
    separated = np.column_stack([X, (Y == 0) & (np.arange(3000) < 40)])
    reply = fit(separated, Y, rounds=12)
    assert reply["unsettled"] == [5]
    assert "separation" in reply["report"]["notes"][0]
    assert fit(separated, Y, rounds=60)["unsettled"] == [5]
    assert fit(separated, Y, l2=1)["unsettled"] == []


def test_a_step_is_halved_while_the_loss_rises_among_the_same_clients():
    def payload(loss, rows=10):
        return [{"n_samples": rows, "gradient": [8.0], "hessian": [[1.0]], "loss": loss}]

    aggregator = aggregators.create("logistic_newton")
    steps = [
        aggregator.aggregate(p, 1)["coefficients"][0]
        for p in (payload(5), payload(6), payload(7), payload(4), payload(9, 20))
    ]
    assert steps == [8, 4, 2, 10, 18]


@pytest.mark.parametrize("hessian", [[[1, 0], [0, -1]], [[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[0, 1], [1, 1]], [1, 1]])
def test_an_impossible_hessian_is_set_aside(hessian):
    payloads = [{"n_samples": 5, "gradient": [1, 1], "hessian": h, "loss": 1} for h in (np.eye(2), hessian)]
    assert "hessian" in column(aggregate("logistic_newton", payloads), "reason")[1]


def test_a_separated_reference_level_is_not_taken_for_collinearity():
    level = np.repeat([0, 1, 2], [40, 300, 300])
    reply = fit(np.eye(3)[level, 1:], (level > 0) * (np.arange(640) % 2), rounds=60)
    assert (reply["done"], reply["dropped"], reply["unsettled"]) == (True, [], [0, 1, 2])
    assert min(reply["standard_errors"]) > 100
    assert "separation" in reply["report"]["notes"][0]


@pytest.mark.parametrize("seed", range(6))
def test_sums_with_float32_noise_still_end_the_search(seed):
    rows = np.random.default_rng(seed).permutation(3000)[:2000]
    features, labels = sm.add_constant(X[rows]).astype("f4"), Y[rows].astype("f4")
    aggregator, reply = aggregators.create("logistic_newton"), {"coefficients": [0] * 5, "done": False}
    while not reply["done"] and reply.get("round", 0) < 15:
        scores = features @ np.float32(reply["coefficients"])
        risks, loss = expit(scores), (np.logaddexp(0, scores) - labels * scores).sum()
        sums = {"gradient": (labels - risks) @ features, "hessian": features.T * risks * (1 - risks) @ features}
        reply = aggregator.aggregate([{"n_samples": 2000, "loss": loss} | {k: v.tolist() for k, v in sums.items()}], 1)
    assert reply["done"]
    np.testing.assert_allclose(reply["coefficients"], sm.Logit(labels, features).fit(disp=0).params, atol=1e-3)


@pytest.mark.parametrize(("hessian", "fix"), [(np.float32([[1]]), "sum in float64"), ([[1e13]], "scale the features")])
def test_statistics_that_cannot_give_an_exact_fit_are_refused_with_the_fix(hessian, fix):
    with pytest.raises(aggregators.AggregationError, match=fix):
        aggregate("logistic_newton", [{"n_samples": 5, "gradient": [1], "hessian": hessian, "loss": 1}])
