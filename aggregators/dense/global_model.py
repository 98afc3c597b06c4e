"""The global model that a server optimizer keeps from round to round."""

from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aggregators.dense.buffers import is_buffer, is_variance
from aggregators.dense.families import Bundle, Key
from aggregators.dense.optimizers import Moments, Optimizer
from aggregators.dense.stack import Stack, split, working_type
from aggregators.errors import AggregationError, PayloadError, defined_at
from aggregators.kernels.columns import Columns
from aggregators.kernels.devices import Array, DeviceArray, to_host
from aggregators.payloads.codec import Tensor, commonest_form, value_range
from aggregators.payloads.replies import require_real


def check_fit(part: Bundle, field: str, whole: Bundle, whole_field: str) -> None:
    """Each tensor of `part` needs its like in `whole`, which may hold more (frozen layers, buffers)."""
    for name, tensor in part.items():
        if name not in whole or whole[name].layout != tensor.layout:
            raise PayloadError(f"{Key(field, name)}: has no tensor of the same shape and kind in {whole_field}")


def same_values(first: Bundle, second: Bundle) -> bool:
    return first.keys() == second.keys() and all(
        tensor.layout == second[name].layout and np.array_equal(tensor.values.ravel(), second[name].values.ravel())
        for name, tensor in first.items()
    )


@dataclass(frozen=True)
class GlobalModel:
    #: Every tensor by name. Those that updates move are patterns only: their values are in `flat`.
    tensors: Bundle
    moved: list[Any]
    #: These are kept on the host, where a GPU that fails cannot lose them.
    flat: Array
    moments: Moments = ()
    steps: int = 0

    @classmethod
    def start(cls, bases: list[Bundle], moved: list[Any]) -> "GlobalModel":
        """From the equal `base_state`s that the clients sent; nothing of them is kept."""
        patterns = Stack(bases).patterns
        dtype = working_type(patterns[name] for name in moved)
        flat = np.concatenate([np.zeros(0), *(bases[0][name].values.ravel() for name in moved)], dtype=dtype)
        still = {
            name: replace(like, values=bases[0][name].values.reshape(like.values.shape).copy())
            for name, like in patterns.items()
            if name not in moved
        }
        return cls(patterns | still, moved, flat)

    @property
    def dtype(self) -> str:
        return working_type(self.tensors[name] for name in self.moved)

    def stepped(
        self, optimizer: Optimizer, update: DeviceArray, counters: Bundle, columns: Columns, bound: float
    ) -> "GlobalModel":
        """After one step along `update`. Counters stop at `bound`."""
        device = columns.device
        flat = columns.output()
        moments = tuple(columns.output() for _ in range(optimizer.moments))
        width = device.block_bytes() // 16  # a step holds about eight arrays at once
        for start in range(0, len(flat), width):
            span = slice(start, start + width)
            previous = tuple(device.put(moment[span]) for moment in self.moments) or (0 * update[span],) * len(moments)
            stepped = optimizer.step(device.xp, update[span], previous, self.steps + 1)
            if not _is_a_step(stepped, update[span], len(moments)):
                raise AggregationError(
                    f"the optimizer {optimizer.name}{defined_at(type(optimizer).step)} must return the change and a "
                    f"tuple of its {len(moments)} moments; the class attribute moments sets their number, "
                    "and the change has the update's shape"
                )
            change, current = stepped
            for values in (change, *current):
                require_real(values, f"the step of the optimizer {optimizer.name}")
            flat[span] = device.put(self.flat[span]) + change
            for moment, values in zip(moments, current, strict=True):
                moment[span] = values
        for name, span in zip(self.moved, columns.spans, strict=True):
            if is_buffer(name, optimizer.buffers):
                values = device.put(self.flat[span]) + update[span]
                flat[span] = values.clip(0, None) if is_variance(name) else values
        counted = {name: _advanced(self.tensors[name], change.values, bound) for name, change in counters.items()}
        flat, moments = to_host(flat), tuple(map(to_host, moments))
        return replace(self, tensors=self.tensors | counted, flat=flat, moments=moments, steps=self.steps + 1)

    def reply(self, flat: Array, updates: Bundle) -> Bundle:
        """The model in the form that the updates came in, around `flat`, a copy of its moved values."""
        moved = split(flat, {name: self.tensors[name] for name in self.moved})
        usual = commonest_form(updates.values())
        return {
            name: replace(
                tensor,
                values=moved[name].values if name in moved else tensor.values.copy(),
                form=updates[name].form if name in updates else usual,
            )
            for name, tensor in self.tensors.items()
        }


def _is_a_step(stepped: Any, update: DeviceArray, moments: int) -> bool:
    if not (isinstance(stepped, tuple) and len(stepped) == 2 and isinstance(stepped[1], Sized)):
        return False
    return len(stepped[1]) == moments and getattr(stepped[0], "shape", ()) in (update.shape, ())


def _advanced(counter: Tensor, change: Array, bound: float) -> Tensor:
    """An integer's delta is added, up to `bound` or the end of its type's range; a bool's replaces it."""
    change = change.reshape(counter.values.shape)
    if counter.kind == "bool":
        return replace(counter, values=change)
    low, high = value_range(counter.dtype)
    most = int(min(bound, 2**62))
    total = np.clip(counter.values.astype(np.int64) + change.astype(np.int64), max(low, -most), min(high, most))
    return replace(counter, values=np.asarray(total, counter.dtype))
