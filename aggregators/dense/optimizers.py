"""Server optimizers: how the combined update moves the global model."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictBool, StrictStr

from aggregators.dense.families import DensePayload
from aggregators.dense.parts import Part
from aggregators.dense.rules import Rule
from aggregators.errors import AggregationError
from aggregators.kernels import optimizers
from aggregators.kernels.devices import CPU, Array, Device, DeviceArray
from aggregators.payloads.fields import Positive, Real
from aggregators.payloads.limits import Limits
from aggregators.pipeline.promises import broken_by
from aggregators.pipeline.round import Round
from aggregators.pipeline.settings import Cap

Decay = Annotated[Real, Field(ge=0, lt=1)]
Moments = tuple[DeviceArray, ...]


def _as_text(value: Any) -> Any:
    """The command line reads `buffers=3` as a number."""
    return str(value) if type(value) is int else value


Patterns = Annotated[StrictStr, Field(max_length=10_000), BeforeValidator(_as_text)]


@dataclass(frozen=True)
class SteppedRound:
    """The round that has just moved the model, for an optimizer that sends more than the model."""

    round: Round[DensePayload]
    rule: Rule
    #: The clients' weights, to which `cap` is still to be applied.
    weights: Array
    cap: Cap
    dtype: str
    #: No value of the reply may be larger.
    bound: float
    device: Device = CPU


class Optimizer(Part):
    """How the combined update moves the global model. A subclass writes `step`, and its fields are its options.

    Args:
        buffers: Tensors to average and never step, beyond those that are named like running statistics:
            names, positions or patterns, with commas between them.

    >>> from aggregators import DenseAggregator
    >>> class SignStep(Optimizer):
    ...     lr: float = 0.5
    ...     def step(self, xp, update, moments, count):
    ...         return self.lr * xp.sign(update), ()
    >>> payload = {"n_samples": 1, "delta": {"weight": [3, -7]}, "base_state": {"weight": [0, 0]}}
    >>> DenseAggregator(optimizer=SignStep()).aggregate([payload])["state_dict"]
    {'weight': [0.5, -0.5]}
    """

    #: The payload field that holds the update.
    reads: ClassVar[str] = "delta"
    #: Further payload fields that it needs.
    requires: ClassVar[tuple[str, ...]] = ()
    #: How many arrays of the model's size it remembers.
    moments: ClassVar[int] = 0
    buffers: Patterns | None = Field(None, description="further tensors to average and never step, such as `stats.*,3`")

    @property
    def adds_update_as_it_is(self) -> bool:
        """If so, it treats buffers and parameters alike."""
        return False

    def step(self, xp: Any, update: DeviceArray, moments: Moments, count: int) -> tuple[DeviceArray, Moments]:
        """The change of the model in the `count`th step, and the new moments. They start at 0.

        It is called for one block of the model at a time, so it must treat each number by itself.
        `xp` is numpy or torch, whichever the arrays belong to.
        """
        raise AggregationError(f"the optimizer {self.name} needs a method step(self, xp, update, moments, count)")

    def why_not_summable(self) -> tuple[str, str] | None:
        """The reason and the fix, if it cannot take a secure total for one client's payload."""
        if broken_by(type(self), "why_not_summable", ["after_step"]):
            return f"the optimizer {self.name} reads single payloads in after_step", ""
        return None

    def admit(self, payload: DensePayload, kept: Any, limits: Limits) -> None:
        """Raise `PayloadError` for a payload that it cannot use. `kept` is what `after_step` last returned."""

    def after_step(self, step: SteppedRound, kept: Any) -> tuple[dict[str, Any], Any]:
        """Further fields of the reply, and what to keep for the next round."""
        return {}, None


class AddDelta(Optimizer):
    """theta += lr D."""

    name = "add_delta"
    lr: Positive = Field(1.0, description="the server's step size")

    @property
    def adds_update_as_it_is(self) -> bool:
        return self.lr == 1

    def step(self, xp: Any, update: DeviceArray, moments: Moments, count: int) -> tuple[DeviceArray, Moments]:
        return self.lr * update, ()


class Momentum(Optimizer):
    """FedAvgM (Hsu et al. 2019): v = momentum v + D; theta += lr v.

    Args:
        lr: The server's step size.
        momentum: The decay of the velocity v. A steady update ends up 1 / (1 - momentum) times as long.
    """

    name = "momentum"
    moments = 1
    lr: Positive = Field(1.0, description="the server's step size")
    momentum: Decay = Field(0.9, description="decay of the velocity")

    def step(self, xp: Any, update: DeviceArray, moments: Moments, count: int) -> tuple[DeviceArray, Moments]:
        velocity = self.momentum * moments[0] + update
        return self.lr * velocity, (velocity,)


class GradientStep(Optimizer):
    """theta -= lr G."""

    name = "gradient_step"
    reads = "gradient"
    lr: Positive = Field(0.1, description="the server's step size")

    def step(self, xp: Any, update: DeviceArray, moments: Moments, count: int) -> tuple[DeviceArray, Moments]:
        return -self.lr * update, ()


class Adagrad(Optimizer):
    """FedAdagrad (Reddi et al. 2021): m = b1 m + (1 - b1) D; v += D^2; theta += lr m / (sqrt(v) + tau).

    Args:
        lr: The server's step size.
        beta1: The decay of the momentum m.
        tau: Added to the denominator; a larger one makes the step less adaptive.

    >>> from aggregators import DenseAggregator
    >>> payload = {"n_samples": 1, "delta": [5], "base_state": [0]}
    >>> round(DenseAggregator(optimizer=Adagrad(lr=0.1, beta1=0)).aggregate([payload])["state_dict"][0], 6)
    0.1
    """

    name = "adagrad"
    moments = 2
    lr: Positive = Field(0.01, description="the server's step size")
    beta1: Decay = Field(0.9, description="decay of the momentum")
    tau: Positive = Field(1e-8, description="added to the denominator")

    def variance(self, xp: Any, previous: DeviceArray, squared: DeviceArray) -> DeviceArray:
        return previous + squared

    def rate(self, count: int) -> tuple[float, float]:
        """The `lr` and `tau` of this step."""
        return self.lr, self.tau

    def step(self, xp: Any, update: DeviceArray, moments: Moments, count: int) -> tuple[DeviceArray, Moments]:
        momentum = self.beta1 * moments[0] + (1 - self.beta1) * update
        variance = self.variance(xp, moments[1], update * update)
        return optimizers.adaptive_change(xp, momentum, variance, *self.rate(count)), (momentum, variance)


class Adam(Adagrad):
    """FedAdam: as Adagrad, with v = b2 v + (1 - b2) D^2.

    Args:
        lr, beta1, tau: As for `Adagrad`.
        beta2: The decay of the variance v.
        bias_correction: Divide m and v by 1 - beta^t, as torch's Adam does and the paper's does not.

    >>> from aggregators import DenseAggregator
    >>> payload = {"n_samples": 1, "delta": [1], "base_state": [0]}
    >>> round(DenseAggregator(optimizer=Adam(lr=0.1, tau=1e-3)).aggregate([payload])["state_dict"][0], 6)
    0.09901
    """

    name = "adam"
    beta2: Decay = Field(0.99, description="decay of the variance")
    bias_correction: StrictBool = Field(False, description="divide m and v by 1 - beta^t")

    def variance(self, xp: Any, previous: DeviceArray, squared: DeviceArray) -> DeviceArray:
        return optimizers.adam_variance(previous, squared, self.beta2)

    def rate(self, count: int) -> tuple[float, float]:
        if not self.bias_correction:
            return self.lr, self.tau
        root = (1 - self.beta2**count) ** 0.5
        return self.lr * root / (1 - self.beta1**count), self.tau * root


class Yogi(Adam):
    """FedYogi: as Adam, and with its arguments, but v -= (1 - b2) D^2 sign(v - D^2).

    >>> from aggregators import DenseAggregator
    >>> payload = {"n_samples": 1, "delta": [1], "base_state": [0]}
    >>> round(DenseAggregator(optimizer=Yogi(lr=0.1, tau=1e-3)).aggregate([payload])["state_dict"][0], 6)
    0.09901
    """

    name = "yogi"

    def variance(self, xp: Any, previous: DeviceArray, squared: DeviceArray) -> DeviceArray:
        return optimizers.yogi_variance(xp, previous, squared, self.beta2)
