"""Exact regression: Newton's method on the clients' summed statistics."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, PlainValidator, StrictBool, ValidationInfo, model_validator

from aggregators.kernels.devices import Array
from aggregators.kernels.newton import clustered_errors, invert, is_possible_hessian, newton_step
from aggregators.kernels.screening import resting_on_two
from aggregators.kernels.testimony import NewtonTestimony
from aggregators.payloads.envelope import Bounded, Layout, Payload, Samples, decoder_of
from aggregators.payloads.fields import Count, NonNegative, Options
from aggregators.pipeline.round import Outcome, Round
from aggregators.pipeline.screening import Case, Screens, mode_of
from aggregators.pipeline.settings import Settings
from aggregators.pipeline.summing import Summands
from aggregators.pipeline.voting import most
from aggregators.sums.base import SumAggregator, Sums, Total

#: g' H^-1 g below this means that the step is under a millionth of a standard error.
_CONVERGED = 1e-12
#: Below this, and no longer falling, it is the rounding noise of the clients' sums.
_NOISE = 1e-6
#: These are symmetric, so a secure sum needs only their upper triangles.
_MATRICES = ("hessian", "patient_products")
#: Under separation a column's products are as small as a secure sum's rounding. Below this, their sign is not judged.
_NEGLIGIBLE = 1e-12
#: The residual variance is taken as at least this, since an error of zero stands for a column that was left out.
_PERFECT_FIT = 1e-24
#: A loss may be off by this share of itself. It is under `_NOISE`, so that no lie within it can halve a step.
_LOSS_ROUNDING = 2e-7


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
    #: The sum over patients of u u', where u is the gradient of one patient's rows.
    patient_products: Annotated[Array, PlainValidator(_doubles)] | None = None
    #: Under `site_effects`, how many intercepts the client has fitted and taken out.
    own_intercepts: Count | None = None

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        size = self.gradient.size
        if not size or self.gradient.shape != (size,) or self.hessian.shape != (size, size):
            raise ValueError("gradient and hessian: must be a vector X'(y - p), and a square matrix of its size")
        if self.patient_products is not None and self.patient_products.shape != (size, size):
            raise ValueError("patient_products: must have the shape of the hessian")
        if (self.own_intercepts or 0) > self.n_samples:
            raise ValueError("own_intercepts: must not exceed n_samples")
        return self

    def layout(self) -> Layout:
        return {"gradient": f"of length {self.gradient.size}"}


class NewtonOptions(Options):
    l2: NonNegative = Field(0.0, description="the penalty l2/2 |b|^2 on the summed loss; scikit-learn's 1/C")
    intercept: StrictBool = Field(True, description="column 0 is the intercept, and is not penalized")
    site_effects: StrictBool = Field(
        False, description="each client keeps an intercept of its own, so no column is one"
    )
    least_squares: StrictBool = Field(
        False, description="the loss is half the squared residuals, whose variance the errors need"
    )

    @property
    def has_intercept(self) -> bool:
        return self.intercept and not self.site_effects


class Tangent(NamedTuple):
    """One client's loss and its gradient, at one point."""

    rows: int
    point: Array
    gradient: Array
    loss: float

    def contradicts(self, earlier: "Tangent") -> bool:
        """The loss is convex, so it lies above each tangent. Two that break this cannot come from the same rows."""
        step, rise = self.point - earlier.point, self.loss - earlier.loss
        slack = _LOSS_ROUNDING * max(self.loss, earlier.loss, 1)
        possible = -earlier.gradient @ step - slack <= rise <= -self.gradient @ step + slack
        return self.rows == earlier.rows and not possible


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
    #: The errors clustered by patient, if every client sent its `patient_products`.
    clustered: Array | None = None
    #: Under least squares, that of the residuals.
    variance: float = 1.0
    #: For screening: by client, what it sent in the last round.
    tangents: dict[str, Tangent] = field(default_factory=dict)


def _point(search: Search | None, size: int) -> Array:
    """Where the clients have taken their sums."""
    return search.origin + search.step if search else np.zeros(size)


def _tangents(this: Round[NewtonPayload, Search]) -> dict[str, Tangent]:
    point = _point(this.state, len(this.payloads[0].gradient))
    return {str(p.client_id): Tangent(p.n_samples, point, p.gradient.copy(), p.loss) for p in this.payloads}


class LogisticNewtonAggregator(Screens[NewtonPayload, Search], SumAggregator[NewtonPayload, Search]):
    """The pooled regression, logistic or other, with standard errors, for any features."""

    name = summed_as = "logistic_newton"
    reads_in_threads = True
    schema = NewtonPayload
    families = ("hessian",)
    option_kinds = (NewtonOptions,)
    needs_state = screens = True

    def starts_a_run(self, payloads: list[NewtonPayload]) -> bool:
        """At zero, where a run starts, every row's loss is ln 2."""
        return most(p.round is None and math.isclose(p.loss / p.n_samples, math.log(2), rel_tol=1e-6) for p in payloads)

    def sums(self, payload: NewtonPayload, state: Search | None) -> dict[str, Array]:
        sums = {"gradient": payload.gradient, "hessian": payload.hessian, "loss": np.array(payload.loss)}
        if payload.patient_products is not None:
            sums |= {"patient_products": payload.patient_products, "clustered_rows": np.array(payload.n_samples)}
        if payload.own_intercepts is not None:
            sums["own_intercepts"] = np.array(payload.own_intercepts)
        return sums

    def check(self, sums: Sums, state: Search | None) -> None:
        if not is_possible_hessian(sums["hessian"]):
            raise ValueError("hessian: must be symmetric and positive semi-definite, as X'WX is")
        products = sums.get("patient_products")
        if products is not None and not is_possible_hessian(products + _NEGLIGIBLE * np.eye(len(products))):
            raise ValueError("patient_products: must be symmetric and positive semi-definite, as a sum of u u' is")

    def summands(self, payload: NewtonPayload, settings: Settings, first: bool) -> Summands:
        arrays, upper = super().summands(payload, settings, first).arrays, _upper_triangle(len(payload.gradient))
        return Summands(arrays | {name: arrays[name][upper] for name in _MATRICES if name in arrays})

    def from_total(self, total: Summands) -> dict[str, Any]:
        gradient = total.arrays["gradient"]
        upper = _upper_triangle(len(gradient))
        matrices = {name: np.zeros(upper.shape) for name in _MATRICES if name in total.arrays}
        for name, matrix in matrices.items():
            matrix[upper] = matrix.T[upper] = total.arrays[name]
        own = {"own_intercepts": int(total.arrays["own_intercepts"])} if "own_intercepts" in total.arrays else {}
        return {"gradient": gradient, **matrices, "loss": float(total.arrays["loss"]), **own}

    def case(self, this: Round[NewtonPayload, Search]) -> Case:
        options, gradients = this.settings[NewtonOptions], np.array([payload.gradient for payload in this.payloads])
        # Without a penalty, a column that is rare at some clinics would make their fits wild.
        penalty = np.full(gradients.shape[1], max(options.l2, 1))
        if options.has_intercept:
            penalty[0] = _NOISE
        hessians, point = [payload.hessian for payload in this.payloads], _point(this.state, len(penalty))
        testimony = NewtonTestimony(this.sizes, gradients, hessians, point, penalty, options.has_intercept)
        earlier, now = this.state.tangents if this.state else {}, _tangents(this)
        false = [k for k, name in enumerate(this.ids) if name in earlier and now[name].contradicts(earlier[name])]
        if this.state:
            return Case(testimony, early=False, false_losses=false)
        if options.intercept:  # at zero, every p is a half
            testimony.event_rates = gradients[:, 0] / this.sizes + 0.5
        return Case(testimony, early=True, unchecked=np.flatnonzero(resting_on_two(testimony.diagonals, options.l2)))

    def state_after_drop(self, state: Search, remaining: Collection[str]) -> Search:
        """The optimum does not depend on the way there, so only the errors of the first round must be forgotten."""
        return replace(state, first_errors=np.zeros_like(state.first_errors))

    def combine(self, this: Round[NewtonPayload, Search]) -> Outcome[Search]:
        outcome = super().combine(this)
        if outcome.state and mode_of(this.settings) != "off":
            outcome.state = replace(outcome.state, tangents=_tangents(this))
        return outcome

    def finalize(self, total: Total, state: Search | None) -> Outcome[Search]:
        options, last, cohort = total.settings[NewtonOptions], state, total.clients
        point = _point(last, len(total["gradient"]))
        penalty = np.full(len(point), options.l2)
        if options.has_intercept:
            penalty[0] = 0
        objective = float(total["loss"] + penalty @ point**2 / 2)
        notes = []
        comparable = last if last and cohort == last.cohort else None
        if comparable and objective > comparable.objective * (1 + _NOISE):
            search = replace(comparable, step=comparable.step / 2)
            notes.append("the loss rose, so the step was halved")
        else:
            gradient = total["gradient"] - penalty * point
            inverse = invert(total["hessian"] + np.diag(penalty))
            step, errors = newton_step(gradient, inverse)
            variance = _residual_variance(total, errors) if options.least_squares else 1.0
            errors, decrement = errors * math.sqrt(variance), float(gradient @ step) / variance
            stalled = comparable is not None and comparable.decrement / 2 < decrement < _NOISE
            first_errors = np.where(last.first_errors > 0, last.first_errors, errors) if last else errors
            converged = stalled or decrement < _CONVERGED
            search = Search(point, objective, step, errors, first_errors, decrement, converged, cohort, None, variance)
            if total.get("clustered_rows") == total.n_samples:
                clustered = clustered_errors(inverse, total["patient_products"], variance * penalty)
                search = replace(search, clustered=clustered)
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
        if search.clustered is not None:
            fields["clustered_errors"] = [error or None for error in search.clustered.tolist()]
        if options.least_squares:
            fields["variance"] = search.variance
        return Outcome(fields, state=search, notes=notes)


def _residual_variance(total: Total, errors: Array) -> float:
    """Each coefficient that was estimated, and each client's own intercept, takes one degree of freedom."""
    freedom = total.n_samples - np.count_nonzero(errors) - total.get("own_intercepts", 0)
    return max(float(2 * total["loss"] / max(freedom, 1)), _PERFECT_FIT)
