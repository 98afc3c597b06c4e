"""q-FedAvg (Li et al. 2020)."""

import numpy as np

from aggregators.kernels.devices import Array

#: The formula divides by the loss, and a model may fit a client's rows exactly.
_LOWEST_LOSS = 1e-10


def fair_weights(shares: Array, losses: Array, squared_norms: Array, q: float, lipschitz: float) -> Array:
    """p_k F_k^q / sum_j p_j (q F_j^(q-1) L |d_j|^2 + F_j^q). They add up to at most 1.

    >>> weights = fair_weights(np.array([0.5, 0.5]), np.array([1, 2]), np.array([1, 9]), q=1, lipschitz=1)
    >>> (13 * weights).round(9).tolist()
    [1.0, 2.0]
    """
    losses = np.maximum(losses, _LOWEST_LOSS)
    # A common factor of the powers cancels. Dividing by the largest loss keeps them from overflowing.
    pulls = shares * (losses / losses.max()) ** q
    weights: Array = pulls / (pulls * (1 + q * lipschitz * squared_norms / losses)).sum()
    return weights
