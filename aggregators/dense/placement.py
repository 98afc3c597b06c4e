"""Where a dense round runs, and where it runs next if that fails."""

from collections.abc import Callable

from aggregators.dense.families import Key
from aggregators.dense.stack import Stack
from aggregators.errors import AggregationError
from aggregators.kernels.columns import SuspectValuesError
from aggregators.kernels.compiled import device as compiled
from aggregators.kernels.devices import CPU, Device, TorchDevice, cuda_available
from aggregators.pipeline.round import Outcome, S

#: A linear model's tensors go by these names, also where they are sent as a `state_dict`.
_LINEAR = ("vector", "weights", "bias", "intercept")


def devices_for(asked: str | Device, stack: Stack[Key]) -> list[Device]:
    """The devices to try, the best first. The last is numpy, which needs nothing that could be missing."""
    devices: list[Device] = []
    if isinstance(asked, Device):
        devices.append(asked)
    elif asked == "cuda" or (asked == "auto" and _is_a_network(stack) and cuda_available()):
        devices.append(TorchDevice("cuda"))
    if compiled.is_wanted(stack.clients * sum(like.values.size for like in stack.floats.values())):
        devices.append(compiled.CompiledDevice())
    return [*devices, CPU]


def _is_a_network(stack: Stack[Key]) -> bool:
    return any(
        (key.field == "state_dict" and key.name not in _LINEAR) or sum(size > 1 for size in like.values.shape) > 1
        for key, like in stack.floats.items()
        if key.field not in _LINEAR
    )


def on_the_first_that_works(devices: list[Device], combine: Callable[[Device], Outcome[S]]) -> Outcome[S]:
    """`combine` changes nothing, and state is kept on the host. So a device that fails leaves no trace but a note."""
    notes = []
    for device in devices:
        try:
            outcome = combine(device)
            break
        except (AggregationError, SuspectValuesError):  # these are about the round, and no other device would help
            raise
        except Exception as error:
            if (note := device.fallback_note(error)) is None:
                raise
            notes.append(note)
    outcome.notes += [*notes, *device.notes]
    return outcome
