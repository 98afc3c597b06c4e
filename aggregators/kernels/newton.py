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


def invert(hessian: Array) -> Array:
    """H^-1, with zeros in the row and the column of each feature that is empty or collinear."""
    diagonal = np.diag(hessian)
    scale = np.where(diagonal > 1e-30, 1 / np.sqrt(np.maximum(diagonal, 1e-30)), 0)
    unit = (hessian + hessian.T) / 2 * np.outer(scale, scale)
    kept = _independent_columns(unit)
    inverse: Array = np.zeros_like(unit)
    inverse[np.ix_(kept, kept)] = np.linalg.inv(unit[np.ix_(kept, kept)]) * np.outer(scale[kept], scale[kept])
    return inverse


def newton_step(gradient: Array, inverse: Array) -> tuple[Array, Array]:
    """H^-1 g, and the standard errors. Both are 0 for a column that is empty or collinear."""
    step = inverse @ gradient
    return step / max(np.abs(step).max() / _MAX_STEP, 1), np.sqrt(np.abs(np.diag(inverse)))


def clustered_errors(inverse: Array, products: Array, penalty: Array) -> Array:
    """The roots of the diagonal of B (M + P) B, where B = (H + P)^-1 and P is the penalty.

    B M B alone is how far the estimate varies. A penalty makes that small for a rare column by pulling the estimate
    to 0, so an interval from it would miss the truth. B P B adds the pull's expected square. Where the rows are
    independent, M is about H, and the sum is B, as in `newton_step`.
    """
    errors: Array = np.sqrt(np.abs((inverse @ (products + np.diag(penalty)) * inverse).sum(axis=1)))
    return errors
