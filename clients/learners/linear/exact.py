"""Exact logistic, linear, Poisson or Cox regression: the pooled fit, with standard errors clustered by patient."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field, StrictBool
from scipy.special import ndtri

from aggregators import pack
from aggregators.errors import PayloadError
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Reals, Schema, Wholes
from aggregators.payloads.fields import NonNegative, Real
from aggregators.pipeline.contract import Contract
from clients.errors import InputError
from clients.learners.base import Job, Learner
from clients.learners.linear.averaged import Linear
from clients.learners.linear.newton_sums import NewtonSums
from clients.learners.linear.stratified import StratifiedSums
from clients.messages import Message, Reply, checked
from clients.targets.base import Outcomes, Target
from clients.targets.binary import Binary
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task

#: The penalty shrinks a coefficient that is independent of the others by the share l2 x SE^2.
#: Above this share, its odds ratio gets a note.
_NOTABLE_SHRINKAGE = 0.1
#: The first steps start far from the fit, and take the target's cautious curvature. Standard errors need the true one.
_CAUTIOUS_ROUNDS = 3
#: Newton's method needs no scaled outcome, but a much larger loss would fit in no payload or secure sum.
_LARGEST_LOSS = 3e10
_Z = ndtri(0.975)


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
    payload: dict[str, Any] = pack(NewtonSums(features, Binary(""), Outcomes(labels), patients).at(coefficients))
    return payload


def _zero_for_null(value: Any) -> Any:
    return [0.0 if item is None else item for item in value] if isinstance(value, list) else value


_Errors = Annotated[list[Annotated[Real, Field(ge=0)]], BeforeValidator(_zero_for_null)]


class _Reply(Schema):
    coefficients: Reals
    standard_errors: _Errors
    clustered_errors: _Errors | None = None
    unsettled: Wholes
    variance: NonNegative | None = None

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
    #: Under least squares, that of the residuals.
    variance: NonNegative | None = None
    #: True if each clinic had an intercept of its own.
    site_effects: StrictBool | None = None

    left_out_if_none = ("variance", "site_effects")

    def require_fit(self, task: Task) -> None:
        super().require_fit(task)
        for name in ("standard_errors", "clustered_errors"):
            if (errors := getattr(self, name)) is not None and len(errors) != 1 + len(self.weights):
                raise PayloadError(f"{name}: must be {1 + len(self.weights)} numbers")

    def effects_and_caveat(self, task: Task) -> tuple[pd.DataFrame, str]:
        return self.odds_ratios(task), self.caveat(task)

    def odds_ratios(self, task: Task) -> pd.DataFrame:
        """Or the effects of another kind of outcome, with 95% Wald intervals.

        One interval takes the rows as independent, and one is clustered by patient. A column that cannot be estimated
        has a note in place of figures.
        """
        target, errors = task.target, np.array(self.standard_errors[1:])
        unsettled = np.isin(np.arange(1, 1 + len(errors)), self.unsettled)
        shrinkage = errors**2 * self.l2 / (self.variance or 1)
        # Under a penalty, a column without rows is not dropped: its shrinkage is exactly 1, whatever the data.
        empty = (errors == 0) | np.isclose(shrinkage, 1, rtol=1e-9, atol=0)
        by_patient = np.nan if self.clustered_errors is None else self.clustered_errors[1:]
        weights, errors, clustered = (
            np.where(empty | unsettled, np.nan, values) * target.reported_scale[1]
            for values in (self.weights, errors, by_patient)
        )
        notes = np.select(
            [unsettled, empty, shrinkage > _NOTABLE_SHRINKAGE],
            ["not settled: separation, or too few rounds", "no rows, or collinear", "shrunk by the penalty; see l2=0"],
            "",
        )
        return pd.DataFrame(
            {
                "feature": task.column_names,
                target.terms.effect.name: target.effects(weights),
                "ci_low": target.effects(weights - _Z * errors),
                "ci_high": target.effects(weights + _Z * errors),
                "coefficient": weights,
                "standard_error": errors,
                "note": notes,
                "clustered_standard_error": clustered,
                "clustered_ci_low": target.effects(weights - _Z * clustered),
                "clustered_ci_high": target.effects(weights + _Z * clustered),
            }
        )

    def caveat(self, task: Task) -> str:
        """What a reader of the effects must know. They are shown with the clustered interval, if there is one."""
        rows, effect = f"{task.words.row}s", task.target.terms.effect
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
        if self.site_effects and task.target.by_row:
            text += " Each clinic has an intercept of its own, so the effects compare patients of one clinic."
        if self.l2 > 0:
            text += (
                f" The penalty (l2={self.l2:g}) pulls {effect.title}s towards {effect.ideal:g}, those of rare levels by"
                " more than their intervals show; before quoting one, rerun with the option l2=0."
            )
        return f"{text} {task.target.assumptions()}".rstrip()


class ExactLearner(Learner):
    """Logistic, linear, Poisson or Cox regression that equals the pooled fit. Its general name is exact."""

    name = "logistic-exact"
    unpacks_replies = True
    default_aggregator = "logistic_newton"
    families = ("hessian",)
    needs_row_losses = False
    #: The model equals the pooled fit, and Platt scaling would change that. So only the threshold is chosen.
    calibration = {"fit": False}
    default_rounds, min_rounds = 12, 8

    def __init__(self, cohort: Cohort, job: Job) -> None:
        super().__init__(cohort, job)
        self.stratified, self.rounds_done = bool(job.contract.options.get("site_effects")), 0
        if cohort.task.target.losses(np.zeros(len(cohort)), cohort.outcomes).sum() > _LARGEST_LOSS:
            cohort.task.target.require_scale(cohort.outcomes)
        # No clinic knows which round will be the last, so each round sends what the clustered errors need.
        self.sums: NewtonSums | StratifiedSums
        if self.stratified:
            self.sums, self.calibration = StratifiedSums(cohort), {"fit": False, "shift": True}
        else:
            self.sums = NewtonSums(cohort.design(), cohort.task.target, cohort.outcomes, cohort.patients)
        self.size = len(cohort.task.column_names) + (not self.stratified)
        self.last = checked(
            _Reply, {"coefficients": [0] * self.size, "standard_errors": [0] * self.size, "unsettled": []}
        )
        self.l2 = job.contract.options.get("l2", 0.0)

    @classmethod
    def wishes(cls, contract: Contract, rounds: int, seed: int, template: Any, task: Task) -> dict[str, Any]:
        needed = {"site_effects": not task.target.by_row, "least_squares": task.target.has_free_variance}
        return {name: True for name, is_needed in needed.items() if is_needed}

    @classmethod
    def check_options(cls, options: Mapping[str, Any], rounds: int) -> None:
        if options.get("intercept") is False:
            raise InputError("option intercept: our model always has one; leave the option out")

    @classmethod
    def check_target(cls, options: Mapping[str, Any], target: Target) -> None:
        if not target.by_row and not options.get("site_effects"):
            raise InputError(
                "option site_effects: each clinic always has its own baseline hazard; leave the option out"
            )
        if bool(options.get("least_squares")) != target.has_free_variance:
            raise InputError("option least_squares: follows from the task's kind of outcome; leave the option out")

    def payload(self) -> Message:
        return self.sums.at(self.last.coefficients, cautious=self.rounds_done < _CAUTIOUS_ROUNDS)

    def receive(self, reply: Reply) -> None:
        self.last, self.rounds_done = checked(_Reply, reply), self.rounds_done + 1
        self.last.require_size(self.size)
        self.l2 = reply.options.get("l2", self.l2)
        unsettled = len(self.last.unsettled)
        note = f"{unsettled} coefficients have not settled; run more rounds, or under separation set l2 above 0"
        self.notes = [note] if unsettled else []

    def predictor(self) -> ExactLinear:
        # Where the clinics keep their intercepts, the reply has none, and the last stage finds an average one.
        last, start = self.last, [0.0] if self.stratified else []
        bias, *weights = start + list(last.coefficients)
        numbers = {
            "weights": np.array(weights),
            "bias": bias,
            "standard_errors": start + last.standard_errors,
            "clustered_errors": last.clustered_errors and start + last.clustered_errors,
            "unsettled": last.unsettled + len(start),
        }
        return checked(
            ExactLinear, numbers | {"l2": self.l2, "variance": last.variance, "site_effects": self.stratified or None}
        )

    def row_losses(self, scores: Array, rows: Cohort) -> Array:
        """Under site effects, the scores lack an intercept. The validation rows then get the one that fits them."""
        scores, target = scores.copy(), rows.task.target
        for own in rows.outcomes.strata() if self.stratified else ():
            scores[own] += target.own_intercept(scores[own], rows.outcomes.take(own)) or 0.0
        return super().row_losses(scores, rows)
