"""Server optimizers: how the combined update moves the global model."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictBool, StrictStr

from aggregators.kernels import optimizers
from aggregators.kernels.devices import DeviceArray
from aggregators.payloads.fields import Options, Positive, PositiveCount, Real

Decay = Annotated[Real, Field(ge=0, lt=1)]
Moments = tuple[DeviceArray, ...]


def _as_text(value: Any) -> Any:
    """The command line reads `buffers=3` as a number."""
    return str(value) if type(value) is int else value


Patterns = Annotated[StrictStr, Field(max_length=10_000), BeforeValidator(_as_text)]


class Optimizer(Options):
    #: The payload field that holds the update.
    reads: ClassVar[str] = "delta"
    requires: ClassVar[tuple[str, ...]] = ()
    #: How many arrays of the model's size it remembers.
    moments: ClassVar[int] = 0
    buffers: Patterns | None = Field(None, description="further tensors to average and never step, such as `stats.*,3`")

    @property
    def adds_update_as_it_is(self) -> bool:
        """If so, it treats buffers and parameters alike."""
        return False

    def step(self, xp: Any, update: DeviceArray, moments: Moments, count: int) -> tuple[DeviceArray, Moments]:
        """The change of the model in the `count`th step, and the new moments."""
        raise NotImplementedError


class AddDelta(Optimizer):
    """theta += lr D."""

    lr: Positive = Field(1.0, description="the server's step size")

    @property
    def adds_update_as_it_is(self) -> bool:
        return self.lr == 1

    def step(self, xp: Any, update: DeviceArray, moments: Moments, count: int) -> tuple[DeviceArray, Moments]:
        return self.lr * update, ()


class Scaffold(AddDelta):
    """theta += lr D, and c = sum_k p_k c_k, with the weights of the updates."""

    requires = ("control_delta",)
    enrolled: PositiveCount | None = Field(None, description="clients in the run; those seen so far if unset")


class GradientStep(Optimizer):
    """theta -= lr G."""

    reads = "gradient"
    lr: Positive = Field(0.1, description="the server's step size")

    def step(self, xp: Any, update: DeviceArray, moments: Moments, count: int) -> tuple[DeviceArray, Moments]:
        return -self.lr * update, ()


class Adagrad(Optimizer):
    """m = b1 m + (1 - b1) D; v += D^2; theta += lr m / (sqrt(v) + tau)."""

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
    """As Adagrad, with v = b2 v + (1 - b2) D^2."""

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
    """As Adam, with v -= (1 - b2) D^2 sign(v - D^2)."""

    def variance(self, xp: Any, previous: DeviceArray, squared: DeviceArray) -> DeviceArray:
        return optimizers.yogi_variance(xp, previous, squared, self.beta2)
