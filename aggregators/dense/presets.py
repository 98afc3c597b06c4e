"""The dense aggregators: each is a preset of `DenseAggregator`."""

from typing import Any

from aggregators.dense.aggregator import DenseAggregator
from aggregators.dense.optimizers import Adagrad, Adam, AddDelta, GradientStep, Momentum, Yogi
from aggregators.dense.rules import (
    Bulyan,
    CenteredClipping,
    ClippedMean,
    GeometricMedian,
    Krum,
    Median,
    MultiKrum,
    QFedAvg,
    TrimmedMean,
)
from aggregators.dense.scaffold import Scaffold
from aggregators.dense.weightings import Crowd, FedOUI


class DefaultAggregator(DenseAggregator):
    """The same as `mean`, under the name that the SDK falls back to."""

    name = "default"


class LinearCoefficientAggregator(DenseAggregator):
    """The weighted mean of named coefficients.

    Args:
        **options: Those of `DenseAggregator`.

    >>> payloads = [{"n_samples": n, "coef": {"age": age}, "intercept": 0} for n, age in ((1, 0), (3, 4))]
    >>> LinearCoefficientAggregator().aggregate(payloads)["coef"]
    {'age': 3.0}
    """

    name = "linear"
    families = ("coef",)


class LinearSVMAggregator(DenseAggregator):
    """The weighted mean of a linear SVM's weights and bias.

    Args:
        **options: Those of `DenseAggregator`.

    >>> payloads = [{"n_samples": n, "weights": [1, 2], "bias": bias} for n, bias in ((1, 0), (3, 4))]
    >>> LinearSVMAggregator().aggregate(payloads)["bias"]
    3.0
    """

    name = "linear_svm"
    families = ("weights",)


class StateDictFedAvgAggregator(DenseAggregator):
    """FedAvg: the weighted mean of a state dict, tensor by tensor.

    Args:
        **options: Those of `DenseAggregator`.

    >>> payloads = [{"n_samples": n, "state_dict": {"weight": [value]}} for n, value in ((1, 0), (3, 4))]
    >>> StateDictFedAvgAggregator().aggregate(payloads)["state_dict"]
    {'weight': [3.0]}
    """

    name = "fedavg"
    families = ("state_dict",)


class FedAvgDeltaAggregator(DenseAggregator):
    """Adds the mean update to the global model."""

    name = "fedavg_delta"
    optimizer_kind = AddDelta


class FedAvgMAggregator(DenseAggregator):
    """Adds the mean update to the global model, with momentum.

    >>> aggregator, payload = FedAvgMAggregator(), {"n_samples": 1, "delta": [1], "base_state": [0]}
    >>> [aggregator.aggregate([payload])["state_dict"] for _ in range(2)]
    [[1.0], [2.9]]
    """

    name = "fedavgm"
    optimizer_kind = Momentum


class QFedAvgAggregator(DenseAggregator):
    """Adds a mean update in which clients with a high loss count more.

    >>> payloads = [{"n_samples": 1, "delta": [d], "loss": loss, "base_state": [0]} for d, loss in ((1, 1), (3, 2))]
    >>> round(13 * QFedAvgAggregator(q=1, lipschitz=1).aggregate(payloads)["state_dict"][0], 9)
    7.0
    """

    name = "qfedavg"
    rule_kind = QFedAvg
    optimizer_kind = AddDelta


class FedAdamDeltaAggregator(DenseAggregator):
    """Takes an Adam step along the mean update.

    Args:
        lr: The server's step size. If None, it is 0.01, unless the clients agree on another value.
        beta1: The decay of the momentum; likewise 0.9.
        beta2: The decay of the variance; likewise 0.99.
        tau: Added to the denominator; likewise 1e-8.
        **options: Those of `DenseAggregator`.

    >>> payload = {"n_samples": 1, "delta": {"weight": 1}, "base_state": {"weight": 0}}
    >>> round(FedAdamDeltaAggregator(lr=0.1).aggregate([payload])["state_dict"]["weight"], 6)
    0.1
    """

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
    """The median of each coordinate.

    Args:
        **options: Those of `DenseAggregator`.

    >>> MedianVectorAggregator().aggregate([{"vector": [value]} for value in (1, 2, 100)])["vector"]
    [2.0]
    """

    name = "median"
    rule_kind = Median


class TrimmedMeanVectorAggregator(DenseAggregator):
    """The mean of each coordinate without its extremes. Needs 2 trim + 1 clients.

    Args:
        trim: How many values are dropped at each end. If None, it is 1, unless the clients agree on another number.
        **options: `trim_fraction`, and those of `DenseAggregator`.

    >>> TrimmedMeanVectorAggregator(trim=1).aggregate([{"vector": [value]} for value in (1, 2, 6, 100)])["vector"]
    [4.0]
    """

    name = "trimmed_mean"
    rule_kind = TrimmedMean

    def __init__(self, trim: int | None = None, **options: Any) -> None:
        super().__init__(trim=trim, **options)


class GeometricMedianAggregator(DenseAggregator):
    """The point with the least summed distance to the clients."""

    name = "geometric_median"
    rule_kind = GeometricMedian


class KrumAggregator(DenseAggregator):
    """The one client closest to its neighbours. Needs 2f + 3 clients."""

    name = "krum"
    rule_kind = Krum


class MultiKrumAggregator(DenseAggregator):
    """The mean of the n - f clients closest to their neighbours. Needs 2f + 3 clients."""

    name = "multi_krum"
    rule_kind = MultiKrum


class BulyanAggregator(DenseAggregator):
    """The mean of each coordinate's middle values among the clients that Krum picks. Needs 4f + 3 clients.

    >>> BulyanAggregator(f=1).aggregate([{"vector": [value]} for value in (-50, 0, 1, 5, 6, 7, 100)])["vector"]
    [6.0]
    """

    name = "bulyan"
    rule_kind = Bulyan


class ClippedMeanAggregator(DenseAggregator):
    """The mean of updates that are each scaled to at most the median norm."""

    name = "clipped_mean"
    rule_kind = ClippedMean


class CenteredClippingAggregator(DenseAggregator):
    """Moves the last round's result towards the clients, each of which can pull only so far.

    >>> aggregator, payloads = CenteredClippingAggregator(radius=3, iterations=1), [{"delta": [1]}, {"delta": [100]}]
    >>> [round(aggregator.aggregate(payloads)["delta"][0], 9) for _ in range(2)]
    [2.0, 3.0]
    """

    name = "centered_clipping"
    rule_kind = CenteredClipping


class FedOUIAggregator(DenseAggregator):
    """Weighs down networks whose activations are unlike the others'.

    Args:
        **options: Those of `DenseAggregator`.

    >>> payloads = [{"n_samples": 1, "vector": [0], "oui": oui} for oui in (0.6, 0.62, 0.58, 0.3)]
    >>> round(FedOUIAggregator().aggregate(payloads)["report"]["clients"][3]["weight"], 2)
    0.07
    """

    name = "fedoui"
    weighting_kind = FedOUI


class CrowdAggregator(DenseAggregator):
    """Weighs down clients whose updates keep leaning one way.

    Args:
        **options: `horizon` and `guard`, as for `Crowd`, and those of `DenseAggregator`.

    >>> payloads = [{"client_id": name, "n_samples": 1, "vector": [1]} for name in "abc"]
    >>> CrowdAggregator(horizon=20).aggregate(payloads)["report"]["fallback"]
    'fewer than 3 clients have taken part in 3 rounds, or none of those is here'
    """

    name = "crowd"
    weighting_kind = Crowd
