"""Newton's method on summed gradients and Hessians."""

import numpy as np

from aggregators.kernels.devices import Array

_MAX_STEP = 1e6


def is_possible_hessian(hessian: Array) -> bool:
    """Whether it is symmetric and positive semi-definite, as X'WX is, up to float32 rounding."""
    scale = np.sqrt(np.maximum(np.diag(hessian), 1e-30))
    unit = hessian / np.outer(scale, scale)
    if not (np.abs(unit).max() <= 1.001 and np.abs(unit - unit.T).max() <= 1e-4):
        return False
    try:
        np.linalg.cholesky(unit + 1e-4 * np.eye(len(unit)))
    except np.linalg.LinAlgError:
        return False
    return True


def _independent_columns(unit: Array) -> Array:
    """Cholesky's elimination in column order, passing over each column that earlier ones explain."""
    factor = np.zeros_like(unit)
    for column in range(len(unit)):
        rest = unit[column:, column] - factor[column:, :column] @ factor[column, :column]
        if rest[0] > 1e-10:
            factor[column:, column] = rest / np.sqrt(rest[0])
    independent: Array = np.diag(factor) > 0
    return independent


def newton_step(gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """H^-1 g, and the standard errors. Both are 0 for a column that is empty or collinear."""
    diagonal = np.diag(hessian)
    scale = np.where(diagonal > 1e-30, 1 / np.sqrt(np.maximum(diagonal, 1e-30)), 0)
    unit = (hessian + hessian.T) / 2 * np.outer(scale, scale)
    kept = _independent_columns(unit)
    covariance = np.linalg.inv(unit[np.ix_(kept, kept)]) * np.outer(scale[kept], scale[kept])
    step, errors = np.zeros((2, len(gradient)))
    step[kept] = covariance @ gradient[kept]
    errors[kept] = np.sqrt(np.abs(np.diag(covariance)))
    return step / max(np.abs(step).max() / _MAX_STEP, 1), errors
