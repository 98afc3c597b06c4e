"""Aggregators' options that suit US-130, tuned on the training rows of the reference split.

They are listed by method, under the names in an aggregator's contract, and then by model.
"""

from typing import Any

Table = dict[str, dict[str, dict[str, Any]]]


def _adaptive(factor: int) -> dict[str, dict[str, Any]]:
    step_sizes = {"logistic": 0.03, "svm": 0.01, "mlp": 0.01}
    return {model: {"lr": factor * lr, "beta1": 0.5, "tau": 1e-3} for model, lr in step_sizes.items()}


AGGREGATOR_OPTIONS: Table = {
    "adam": _adaptive(1),
    "yogi": _adaptive(1),
    "adagrad": _adaptive(5),  # its denominator only grows, so it needs longer steps
    "gradient_step": {"logistic": {"lr": 2.0}, "svm": {"lr": 0.15}},
    "logistic_newton": {"logistic-exact": {"l2": 30.0}},
}
