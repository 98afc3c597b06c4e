"""The clients' tensors side by side, and the way from a flat result back to named tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np

from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, Device
from aggregators.payloads.codec import Form, Tensor, commonest, commonest_form, value_range

K = TypeVar("K")


def pattern(tensors: list[Tensor]) -> Tensor:
    """The shape, type and form that most of them have, without any values. Ties go to the wider type."""
    kinds = {(tensor.values.shape, tensor.dtype, tensor.form) for tensor in tensors}
    if len(kinds) == 1:
        return _without_values(*kinds.pop())
    shape = commonest([tensor.values.shape for tensor in tensors], lambda shape: (-sum(shape), shape))
    dtype = commonest([tensor.dtype for tensor in tensors], lambda name: (value_range(name)[1], name))
    return _without_values(shape, dtype, commonest_form(tensors))


@lru_cache(4096)
def _without_values(shape: tuple[int, ...], dtype: str, form: Form) -> Tensor:
    return Tensor(np.ndarray(shape, bool, b"\0", strides=(0,) * len(shape)), dtype, form)


def working_type(patterns: Iterable[Tensor]) -> str:
    return "float64" if any(tensor.dtype == "float64" for tensor in patterns) else "float32"


def split(flat: Array, patterns: Mapping[K, Tensor], is_finite: bool = False) -> dict[K, Tensor]:
    """Cut a flat result, which the caller must own, into tensors like the patterns.

    `is_finite` says that all of it is known to be finite in float32.
    """
    tensors, start = {}, 0
    for key, like in patterns.items():
        values = flat[start : start + like.values.size].reshape(like.values.shape)
        if like.dtype.endswith("float16") and np.isfinite(values).all():
            np.clip(values, *value_range(like.dtype), out=values)
        tensors[key] = Tensor(values, like.dtype, like.form, is_finite)
        start += like.values.size
    return tensors


class Stack(Generic[K]):
    """Several clients' tensors of one layout."""

    def __init__(self, models: list[dict[K, Tensor]]) -> None:
        self.clients = len(models)
        self.tensors = {key: [model[key] for model in models] for key in models[0]}
        self.patterns = {key: pattern(tensors) for key, tensors in self.tensors.items()}
        # Sorted, so that the order of a client's dict cannot change a sum or misplace the state.
        self.floats = {
            key: self.patterns[key] for key in sorted(self.patterns, key=str) if self.patterns[key].kind == "float"
        }

    def columns(self, device: Device, limit: float | None, dtype: str | None = None) -> Columns:
        rows = [[tensor.values.reshape(-1) for tensor in self.tensors[key]] for key in self.floats]
        return Columns(rows, self.clients, dtype or working_type(self.floats.values()), device, limit)

    def counters(self, robust: bool) -> dict[K, Tensor]:
        """Integer and bool tensors take the maximum; under a robust rule, the lower middle value."""
        counters = {}
        for key, like in self.patterns.items():
            if like.kind != "float":
                rows = [tensor.values.reshape(-1).astype(like.dtype) for tensor in self.tensors[key]]
                chosen = np.sort(rows, axis=0)[(self.clients - 1) // 2 if robust else -1]
                counters[key] = replace(like, values=chosen.reshape(like.values.shape).copy())
        return counters

    def integer_notes(self, robust: bool) -> list[str]:
        """A counter is one number. More integers may be quantized weights, which users expect to be averaged."""
        differing = [
            str(key)
            for key, tensors in self.tensors.items()
            if key not in self.floats
            and tensors[0].values.size > 1
            and not all(np.array_equal(tensors[0].values, other.values) for other in tensors)
        ]
        if not differing:
            return []
        chosen = "lower middle value" if robust else "maximum"
        return [
            f"warning: integer and bool tensors take the {chosen}, and are not averaged: "
            f"{', '.join(sorted(differing)[:5])}; send weights as floats"
        ]
