"""Exact logistic regression: the pooled fit, with standard errors."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field
from scipy.special import expit, ndtri

from aggregators import pack
from aggregators.errors import PayloadError
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Reals, Schema, Wholes
from aggregators.payloads.fields import NonNegative, Real
from clients.errors import InputError
from clients.learners.base import Job, Learner
from clients.learners.linear import Linear
from clients.messages import Message, Reply, checked
from clients.tables.cohort import Cohort
from clients.tables.task import Task

_ROWS_AT_ONCE = 4096
#: l2 x SE^2 is the share by which the penalty shrinks a coefficient that is independent of the others.
_NOTABLE_SHRINKAGE = 0.1


def newton_statistics(features: Array, labels: Array, coefficients: Array) -> dict[str, Any]:
    """The payload of `logistic_newton` for any features, with its arrays packed.

    Args:
        features: One row a case, without a column of ones.
        labels: 0 or 1 for each row.
        coefficients: The last reply's, or zeros in round 1. The intercept comes first.

    >>> payload = newton_statistics(np.array([[1.0], [3.0]]), np.array([0, 1]), np.zeros(2))
    >>> payload["n_samples"], round(payload["loss"], 3)
    (2, 1.386)
    """
    payload: dict[str, Any] = pack(_statistics(features, labels, coefficients))
    return payload


def _statistics(features: Array, labels: Array, coefficients: Array) -> Message:
    size = len(coefficients)
    gradient, hessian, loss = np.zeros(size), np.zeros((size, size)), 0.0
    for start in range(0, len(labels), _ROWS_AT_ONCE):
        outcomes = np.asarray(labels[start : start + _ROWS_AT_ONCE], dtype=np.float64)
        rows = np.column_stack([np.ones(len(outcomes)), features[start : start + _ROWS_AT_ONCE]])
        scores = rows @ coefficients
        gradient += (outcomes - expit(scores)) @ rows
        loss += float(np.logaddexp(0, np.where(outcomes, -scores, scores)).sum())
        rows *= np.sqrt(expit(scores) * expit(-scores))[:, None]
        hessian += rows.T @ rows
    return {"n_samples": len(labels), "gradient": gradient, "hessian": hessian, "loss": loss}


def _zero_for_null(value: Any) -> Any:
    return [0.0 if item is None else item for item in value] if isinstance(value, list) else value


class _Reply(Schema):
    coefficients: Reals
    standard_errors: Annotated[list[Annotated[Real, Field(ge=0)]], BeforeValidator(_zero_for_null)]
    unsettled: Wholes

    def require_size(self, size: int) -> None:
        if self.coefficients.shape != (size,) or len(self.standard_errors) != size:
            raise PayloadError(f"coefficients and standard_errors: must be {size} numbers each")


class ExactLinear(Linear):
    kind = "exact-linear"
    #: The intercept's first. 0 for a column that was left out or has not settled.
    standard_errors: list[Annotated[Real, Field(ge=0)]]
    unsettled: Wholes
    l2: NonNegative

    def require_fit(self, task: Task) -> None:
        super().require_fit(task)
        if len(self.standard_errors) != 1 + len(self.weights):
            raise PayloadError(f"standard_errors: must be {1 + len(self.weights)} numbers")

    def odds_ratios(self, task: Task) -> pd.DataFrame:
        """With 95% Wald intervals. A column that cannot be estimated has a note in place of figures."""
        errors = np.array(self.standard_errors[1:])
        unsettled = np.isin(np.arange(1, 1 + len(errors)), self.unsettled)
        # An empty column's error is exactly the penalty's, and says nothing of the data.
        empty = (errors == 0) | np.isclose(errors**2 * self.l2, 1, rtol=1e-9, atol=0)
        weights, errors = (np.where(empty | unsettled, np.nan, values) for values in (self.weights, errors))
        margin = ndtri(0.975) * errors
        with np.errstate(over="ignore"):
            ratios = {
                "odds_ratio": np.exp(weights),
                "ci_low": np.exp(weights - margin),
                "ci_high": np.exp(weights + margin),
            }
        notes = np.select(
            [unsettled, empty, errors**2 * self.l2 > _NOTABLE_SHRINKAGE],
            ["not settled: separation, or too few rounds", "no rows, or collinear", "shrunk by the penalty; see l2=0"],
            "",
        )
        return pd.DataFrame(
            {
                "feature": task.column_names,
                **ratios,
                "coefficient": weights,
                "standard_error": errors,
                "note": notes,
            }
        )

    def caveat(self, task: Task) -> str:
        text = f"The intervals are too narrow: they treat a patient's repeat {task.words.row}s as independent."
        if task.patient is None:
            text = "The intervals take each row for another patient, and are too narrow if patients recur."
        shrunk = (
            f" The penalty (l2={self.l2:g}) pulls odds ratios towards 1, those of rare levels by more than their"
            " intervals show; before quoting one, rerun with the option l2=0."
        )
        return text + shrunk * (self.l2 > 0)


class ExactLearner(Learner):
    """Logistic regression that equals the pooled fit, with odds ratios."""

    name = "logistic-exact"
    unpacks_replies = True
    default_aggregator = "logistic_newton"
    families = ("hessian",)
    #: Its probabilities are the pooled fit's own.
    calibration = {"fit": False}
    default_rounds, min_rounds = 12, 8

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        self.features = cohort.design()
        self.size = 1 + self.features.shape[1]
        self.last = checked(
            _Reply, {"coefficients": [0] * self.size, "standard_errors": [0] * self.size, "unsettled": []}
        )
        self.l2 = job.contract.options.get("l2", 0.0)

    @classmethod
    def check_options(cls, options: Mapping[str, Any], rounds: int) -> None:
        if options.get("intercept") is False:
            raise InputError("option intercept: our model always has one; leave the option out")

    def payload(self) -> Message:
        return _statistics(self.features, self.cohort.labels, self.last.coefficients)

    def receive(self, reply: Reply) -> None:
        self.last = checked(_Reply, reply)
        self.last.require_size(self.size)
        self.l2 = reply.options.get("l2", self.l2)
        unsettled = len(self.last.unsettled)
        note = f"{unsettled} coefficients have not settled; run more rounds, or under separation set l2 above 0"
        self.notes = [note] if unsettled else []

    def predictor(self) -> ExactLinear:
        coefficients = self.last.coefficients
        return checked(
            ExactLinear,
            vars(self.last) | {"weights": coefficients[1:], "bias": coefficients[0], "l2": self.l2},
        )
