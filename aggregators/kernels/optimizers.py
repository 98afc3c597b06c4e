"""Adaptive server steps (Reddi et al. 2021). Each works on numpy arrays and torch tensors alike."""

from typing import Any

from aggregators.kernels.devices import DeviceArray


def adam_variance(variance: DeviceArray, squared: DeviceArray, beta2: float) -> DeviceArray:
    """v = b2 v + (1 - b2) D^2"""
    return beta2 * variance + (1 - beta2) * squared


def yogi_variance(xp: Any, variance: DeviceArray, squared: DeviceArray, beta2: float) -> DeviceArray:
    """v = v - (1 - b2) D^2 sign(v - D^2)"""
    return variance - (1 - beta2) * squared * xp.sign(variance - squared)


def adaptive_change(xp: Any, momentum: DeviceArray, variance: DeviceArray, lr: float, tau: float) -> DeviceArray:
    """The change of the model, lr m / (sqrt(v) + tau).

    >>> import math
    >>> round(adaptive_change(math, momentum=0.1, variance=0.01, lr=0.1, tau=0.001), 7)
    0.0990099
    """
    return lr * momentum / (xp.sqrt(variance) + tau)
