"""Exact logistic regression: the pooled fit, with standard errors clustered by patient."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field
from scipy.special import ndtri

from aggregators import pack
from aggregators.errors import PayloadError
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Reals, Schema, Wholes
from aggregators.payloads.fields import NonNegative, Real
from clients.errors import InputError
from clients.learners.base import Job, Learner
from clients.learners.linear.averaged import Linear
from clients.learners.linear.newton_sums import NewtonSums
from clients.messages import Message, Reply, checked
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task

#: The penalty shrinks a coefficient that is independent of the others by the share l2 x SE^2.
#: Above this share, its odds ratio gets a note.
_NOTABLE_SHRINKAGE = 0.1


def newton_statistics(
    features: Array, labels: Array, coefficients: Array, patients: Array | None = None
) -> dict[str, Any]:
    """The payload of `logistic_newton` for any features, with its arrays packed.

    Args:
        features: One row a case, without a column of ones.
        labels: 0 or 1 for each row.
        coefficients: The last reply's, or zeros in round 1. The intercept comes first.
        patients: Each row's patient. If every client gives them, the reply has `clustered_errors` too.

    >>> payload = newton_statistics(np.array([[1.0], [3.0]]), np.array([0, 1]), np.zeros(2))
    >>> payload["n_samples"], round(payload["loss"], 3)
    (2, 1.386)
    """
    if patients is not None and np.shape(patients) != (len(labels),):
        raise InputError(f"patients: give one id for each of the {len(labels)} rows")
    if np.shape(features) != (len(labels), len(coefficients) - 1):
        raise InputError("features: give a row for each label, and a column for each coefficient after the intercept")
    payload: dict[str, Any] = pack(NewtonSums(features, labels, patients).at(coefficients))
    return payload


def _zero_for_null(value: Any) -> Any:
    return [0.0 if item is None else item for item in value] if isinstance(value, list) else value


_Errors = Annotated[list[Annotated[Real, Field(ge=0)]], BeforeValidator(_zero_for_null)]


def _interval(weights: Array, errors: Array) -> tuple[Array, Array]:
    with np.errstate(over="ignore"):
        return np.exp(weights - ndtri(0.975) * errors), np.exp(weights + ndtri(0.975) * errors)


class _Reply(Schema):
    coefficients: Reals
    standard_errors: _Errors
    clustered_errors: _Errors | None = None
    unsettled: Wholes

    def require_size(self, size: int) -> None:
        if self.coefficients.shape != (size,) or len(self.standard_errors) != size:
            raise PayloadError(f"coefficients and standard_errors: must be {size} numbers each")
        if self.clustered_errors is not None and len(self.clustered_errors) != size:
            raise PayloadError(f"clustered_errors: must be {size} numbers")


class ExactLinear(Linear):
    kind = "exact-linear"
    #: The first is the intercept's. A column that was left out or has not settled has 0.
    standard_errors: list[Annotated[Real, Field(ge=0)]]
    unsettled: Wholes
    l2: NonNegative
    #: Like `standard_errors`, but clustered by patient. None unless every clinic sent what they need.
    clustered_errors: list[Annotated[Real, Field(ge=0)]] | None = None

    def require_fit(self, task: Task) -> None:
        super().require_fit(task)
        for name in ("standard_errors", "clustered_errors"):
            if (errors := getattr(self, name)) is not None and len(errors) != 1 + len(self.weights):
                raise PayloadError(f"{name}: must be {1 + len(self.weights)} numbers")

    def odds_ratios_and_caveat(self, task: Task) -> tuple[pd.DataFrame, str]:
        return self.odds_ratios(task), self.caveat(task)

    def odds_ratios(self, task: Task) -> pd.DataFrame:
        """With 95% Wald intervals: one that takes the rows as independent, and one that is clustered by patient.

        A column that cannot be estimated has a note in place of figures.
        """
        errors = np.array(self.standard_errors[1:])
        unsettled = np.isin(np.arange(1, 1 + len(errors)), self.unsettled)
        # Under a penalty, a column without rows is not dropped: its error is exactly 1/sqrt(l2), whatever the data.
        empty = (errors == 0) | np.isclose(errors**2 * self.l2, 1, rtol=1e-9, atol=0)
        by_patient = np.nan if self.clustered_errors is None else self.clustered_errors[1:]
        weights, errors, clustered = (
            np.where(empty | unsettled, np.nan, values) for values in (self.weights, errors, by_patient)
        )
        (low, high), (clustered_low, clustered_high) = _interval(weights, errors), _interval(weights, clustered)
        with np.errstate(over="ignore"):
            ratios = {"odds_ratio": np.exp(weights), "ci_low": low, "ci_high": high}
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
                "clustered_standard_error": clustered,
                "clustered_ci_low": clustered_low,
                "clustered_ci_high": clustered_high,
            }
        )

    def caveat(self, task: Task) -> str:
        """What a reader of the odds ratios must know. They are shown with the clustered interval, if there is one."""
        rows = f"{task.words.row}s"
        if task.patient is None:
            text = "The intervals take each row for another patient, and are too narrow if patients recur."
        elif self.clustered_errors is None:
            text = f"The intervals are too narrow: they treat a patient's repeat {rows} as independent."
        else:
            text = (
                f"The intervals are clustered by patient, so they allow for a patient's repeat {rows} at one clinic. "
                f"They are still too narrow where a patient's {rows} lie at several clinics, as under round-robin, "
                "or have no patient id, and they are rough for a level that few patients have."
            )
        if self.l2 > 0:
            text += (
                f" The penalty (l2={self.l2:g}) pulls odds ratios towards 1, those of rare levels by more than their"
                " intervals show; before quoting one, rerun with the option l2=0."
            )
        return text


class ExactLearner(Learner):
    """Logistic regression that equals the pooled fit, with odds ratios."""

    name = "logistic-exact"
    unpacks_replies = True
    default_aggregator = "logistic_newton"
    families = ("hessian",)
    #: The model equals the pooled fit, and Platt scaling would change that. So only the threshold is chosen.
    calibration = {"fit": False}
    default_rounds, min_rounds = 12, 8

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        # No clinic knows which round will be the last, so each round sends what the clustered errors need.
        self.sums = NewtonSums(cohort.design(), cohort.labels, cohort.patients)
        self.size = 1 + len(cohort.task.column_names)
        self.last = checked(
            _Reply, {"coefficients": [0] * self.size, "standard_errors": [0] * self.size, "unsettled": []}
        )
        self.l2 = job.contract.options.get("l2", 0.0)

    @classmethod
    def check_options(cls, options: Mapping[str, Any], rounds: int) -> None:
        if options.get("intercept") is False:
            raise InputError("option intercept: our model always has one; leave the option out")

    def payload(self) -> Message:
        return self.sums.at(self.last.coefficients)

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
