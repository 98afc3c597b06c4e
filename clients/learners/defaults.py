"""Aggregators' options for a task that has none of its own, tuned on made-up tables of 500 rows.

They are listed by method, under the names in an aggregator's contract, and then by model. The learners' own general
defaults are those of their settings.
"""

from typing import Any

from clients.tasks.task import OptionTable


def adaptive_options(step_sizes: dict[str, float]) -> OptionTable:
    """For the three adaptive server optimizers, from each model's step size under Adam."""

    def scaled(factor: int) -> dict[str, dict[str, Any]]:
        return {model: {"lr": factor * lr, "beta1": 0.5, "tau": 1e-3} for model, lr in step_sizes.items()}

    # Adagrad's denominator only grows, so it needs longer steps.
    return {"adam": scaled(1), "yogi": scaled(1), "adagrad": scaled(5)}


AGGREGATOR_OPTIONS: OptionTable = adaptive_options({"logistic": 0.05, "svm": 0.02, "mlp": 0.01}) | {
    # Not tuned: the usual 0.9 remembers ten rounds, which is half of a run, and so it overshoots.
    "momentum": {model: {"momentum": 0.5} for model in ("logistic", "svm", "mlp")},
    "gradient_step": {"logistic": {"lr": 0.3}, "svm": {"lr": 0.03}},
    "logistic_newton": {"logistic-exact": {"l2": 1.0}},
    "boosting_histogram": {"boosting": {"lambda": 3.0, "max_depth": 3}},
}
