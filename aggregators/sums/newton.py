"""Exact logistic regression: Newton's method on the clients' summed statistics."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PlainValidator, StrictBool, ValidationInfo, model_validator

from aggregators.kernels.devices import Array
from aggregators.kernels.newton import is_possible_hessian, newton_step
from aggregators.payloads.envelope import Bounded, Layout, Payload, Samples, decoder_of
from aggregators.payloads.fields import NonNegative, Options
from aggregators.pipeline.round import Outcome
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.summing import Summands
from aggregators.pipeline.voting import most
from aggregators.sums.base import SumAggregator, Sums, Total

#: g' H^-1 g below this means that the step is under a millionth of a standard error.
_CONVERGED = 1e-12
#: Below this, and no longer falling, it is the rounding noise of the clients' sums.
_NOISE = 1e-6


def _doubles(value: Any, info: ValidationInfo) -> Array:
    decoder = decoder_of(info)
    tensor, bound = decoder.tensor(value), decoder.limits.max_magnitude
    if tensor.kind != "integer" and tensor.dtype != "float64":
        raise ValueError("must be float64, since narrower numbers hide collinear columns; sum in float64")
    if max(tensor.values.shape, default=0) > (size := decoder.limits.max_hessian_size):
        raise ValueError(f"has more than max_hessian_size={size} rows; use fewer features")
    if not tensor.within(-bound, bound):
        raise ValueError(f"holds NaN, infinity or a value beyond max_magnitude={bound:g}; scale the features down")
    return np.asarray(tensor.values, dtype=np.float64)


def _upper_triangle(size: int) -> Array:
    return np.tri(size, dtype=bool).T


class NewtonPayload(Payload):
    """Sums over a client's rows, at the last reply's `coefficients`; at zero in round 1."""

    n_samples: Samples
    gradient: Annotated[Array, PlainValidator(_doubles)]
    hessian: Annotated[Array, PlainValidator(_doubles)]
    loss: Annotated[Bounded, Field(ge=0)]

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        size = self.gradient.size
        if not size or self.gradient.shape != (size,) or self.hessian.shape != (size, size):
            raise ValueError("gradient and hessian: must be a vector X'(y - p), and a square matrix of its size")
        return self

    def layout(self) -> Layout:
        return {"gradient": f"of length {self.gradient.size}"}


class NewtonOptions(Options):
    l2: NonNegative = Field(0.0, description="the penalty l2/2 |b|^2 on the summed loss; scikit-learn's 1/C")
    intercept: StrictBool = Field(True, description="column 0 is the intercept, and is not penalized")


@dataclass(frozen=True)
class Search:
    """The best point so far, and the step from it that the clients are now trying."""

    origin: Array
    objective: float
    step: Array
    errors: Array
    first_errors: Array
    #: g' H^-1 g.
    decrement: float
    converged: bool
    #: Losses can be compared only among the same clients.
    cohort: list[tuple[str, float]]


class LogisticNewtonAggregator(SumAggregator[NewtonPayload, Search]):
    """The pooled logistic regression, with standard errors, for any features."""

    name = "logistic_newton"
    schema = NewtonPayload
    families = ("hessian",)
    option_kinds = (NewtonOptions,)
    needs_state = True

    def starts_a_run(self, payloads: list[NewtonPayload]) -> bool:
        """At zero, where a run starts, every row's loss is ln 2."""
        return most(p.round is None and math.isclose(p.loss / p.n_samples, math.log(2), rel_tol=1e-6) for p in payloads)

    def sums(self, payload: NewtonPayload, state: Search | None) -> dict[str, Array]:
        return {"gradient": payload.gradient, "hessian": payload.hessian, "loss": np.array(payload.loss)}

    def check(self, sums: Sums, state: Search | None) -> None:
        if not is_possible_hessian(sums["hessian"]):
            raise ValueError("hessian: must be symmetric and positive semi-definite, as X'WX is")

    def summands(self, payload: NewtonPayload, settings: Settings, first: bool) -> Summands:
        """The Hessian is symmetric, so its upper triangle is enough."""
        arrays = super().summands(payload, settings, first).arrays
        return Summands(arrays | {"hessian": payload.hessian[_upper_triangle(len(payload.gradient))]})

    def from_total(self, total: Summands) -> dict[str, Any]:
        gradient = total.arrays["gradient"]
        upper, hessian = _upper_triangle(len(gradient)), np.zeros((len(gradient),) * 2)
        hessian[upper] = hessian.T[upper] = total.arrays["hessian"]
        return {"gradient": gradient, "hessian": hessian, "loss": float(total.arrays["loss"])}

    def finalize(self, total: Total, state: Search | None) -> Outcome[Search]:
        options, last, cohort = total.settings[NewtonOptions], state, total.clients
        point = last.origin + last.step if last else np.zeros_like(total["gradient"])
        penalty = np.full(len(point), options.l2)
        if options.intercept:
            penalty[0] = 0
        objective = float(total["loss"] + penalty @ point**2 / 2)
        notes = []
        comparable = last if last and cohort == last.cohort else None
        if comparable and objective > comparable.objective * (1 + _NOISE):
            search = replace(comparable, step=comparable.step / 2)
            notes.append("the loss rose, so the step was halved")
        else:
            gradient = total["gradient"] - penalty * point
            step, errors = newton_step(gradient, total["hessian"] + np.diag(penalty))
            decrement = float(gradient @ step)
            stalled = comparable is not None and comparable.decrement / 2 < decrement < _NOISE
            first_errors = np.where(last.first_errors > 0, last.first_errors, errors) if last else errors
            search = Search(
                point, objective, step, errors, first_errors, decrement, stalled or decrement < _CONVERGED, cohort
            )
            if comparable and np.any(comparable.errors[errors == 0]):
                # A column had a standard error and has lost it: under separation, its rows' weights p(1 - p) have
                # fallen to 0. Stop at the last point, whose step still shows which coefficients keep growing.
                search = replace(comparable, converged=True)
        dropped = np.flatnonzero(search.errors == 0)
        # Steps shrink fast as the fit converges. A coefficient whose step stays long has no finite optimum.
        unsettled = np.flatnonzero(np.abs(search.step) > 1e-2 * search.first_errors)
        if len(dropped):
            notes.append(f"{len(dropped)} columns are empty or collinear with earlier ones, and were left out")
        if len(unsettled) and (search.converged or total.round >= 10):
            notes.append(f"{len(unsettled)} coefficients keep growing, which suggests separation; set l2 above 0")
        fields = {
            "coefficients": search.origin + search.step,
            "standard_errors": [error or None for error in search.errors.tolist()],
            "dropped": dropped,
            "unsettled": unsettled,
            "done": search.converged,
        }
        return Outcome(fields, state=search, notes=notes)
