"""The dense aggregators: each is a preset of `DenseAggregator`."""

from typing import Any

from aggregators.dense.aggregator import DenseAggregator
from aggregators.dense.optimizers import Adagrad, Adam, AddDelta, GradientStep, Scaffold, Yogi
from aggregators.dense.weightings import Crowd, FedOUI


class DefaultAggregator(DenseAggregator):
    """The same as `mean`, under the name that the SDK falls back to."""

    name = "default"


class LinearCoefficientAggregator(DenseAggregator):
    """The weighted mean of named coefficients."""

    name = "linear"
    families = ("coef",)


class LinearSVMAggregator(DenseAggregator):
    """The weighted mean of a linear SVM's weights and bias."""

    name = "linear_svm"
    families = ("weights",)


class StateDictFedAvgAggregator(DenseAggregator):
    """FedAvg: the weighted mean of a state dict, tensor by tensor."""

    name = "fedavg"
    families = ("state_dict",)


class FedAvgDeltaAggregator(DenseAggregator):
    """Adds the mean update to the global model."""

    name = "fedavg_delta"
    optimizer_kind = AddDelta


class FedAdamDeltaAggregator(DenseAggregator):
    """Takes an Adam step along the mean update."""

    name = "fedadam"
    optimizer_kind = Adam

    def __init__(
        self,
        lr: float | None = None,
        beta1: float | None = None,
        beta2: float | None = None,
        tau: float | None = None,
        **options: Any,
    ) -> None:
        """What is left as None is 0.01, 0.9, 0.99 and 1e-8, unless the clients agree on another value."""
        super().__init__(lr=lr, beta1=beta1, beta2=beta2, tau=tau, **options)


class FedYogiAggregator(FedAdamDeltaAggregator):
    """Takes a Yogi step along the mean update."""

    name = "fedyogi"
    optimizer_kind = Yogi


class FedAdagradAggregator(DenseAggregator):
    """Takes an Adagrad step along the mean update."""

    name = "fedadagrad"
    optimizer_kind = Adagrad


class ScaffoldAggregator(DenseAggregator):
    """Adds the mean update, and keeps the control variate that corrects the clients' drift."""

    name = "scaffold"
    optimizer_kind = Scaffold


class GradientStepAggregator(DenseAggregator):
    """Takes one step against the mean gradient."""

    name = "gradient_step"
    optimizer_kind = GradientStep


class MedianVectorAggregator(DenseAggregator):
    """The median of each coordinate."""

    name = fixed_rule = "median"


class TrimmedMeanVectorAggregator(DenseAggregator):
    """The mean of each coordinate without its extremes. Needs 2 trim + 1 clients."""

    name = fixed_rule = "trimmed_mean"

    def __init__(self, trim: int | None = None, **options: Any) -> None:
        """None trims 1, unless the clients agree on another number."""
        super().__init__(trim=trim, **options)


class GeometricMedianAggregator(DenseAggregator):
    """The point with the least summed distance to the clients."""

    name = fixed_rule = "geometric_median"


class KrumAggregator(DenseAggregator):
    """The one client closest to its neighbours. Needs 2f + 3 clients."""

    name = fixed_rule = "krum"


class MultiKrumAggregator(DenseAggregator):
    """The mean of the n - f clients closest to their neighbours. Needs 2f + 3 clients."""

    name = fixed_rule = "multi_krum"


class ClippedMeanAggregator(DenseAggregator):
    """The mean of updates that are each scaled to at most the median norm."""

    name = fixed_rule = "clipped_mean"


class FedOUIAggregator(DenseAggregator):
    """Weighs down networks whose activations are unlike the others'."""

    name = "fedoui"
    weighting_kind = FedOUI


class CrowdAggregator(DenseAggregator):
    """Weighs down clients whose updates keep leaning one way."""

    name = "crowd"
    weighting_kind = Crowd
