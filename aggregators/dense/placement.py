"""Where a dense round runs, and where it runs next if that fails."""

from collections.abc import Callable

from aggregators.dense.families import Key
from aggregators.dense.rules import Rule
from aggregators.dense.stack import Stack
from aggregators.errors import AggregationError
from aggregators.kernels.columns import SuspectValuesError
from aggregators.kernels.compiled import device as compiled
from aggregators.kernels.devices import CPU, Device, TorchDevice, cuda_available
from aggregators.pipeline.round import Outcome, S

#: Clients times parameters. Starting CUDA takes seconds, and the CPU needs a fraction of one for a smaller round.
#: This is reasoned and not measured; `make gpu` measures it.
WORTH_A_GPU = 100_000_000


def devices_for(asked: str | Device, stack: Stack[Key], rule: Rule) -> list[Device]:
    """The devices to try, the best first. The last is numpy, which needs nothing that could be missing."""
    values = stack.clients * sum(like.values.size for like in stack.floats.values())
    devices: list[Device] = []
    if isinstance(asked, Device):
        devices.append(asked)
    elif asked == "cuda" or (asked == "auto" and _repays_a_gpu(values, stack, rule) and cuda_available()):
        devices.append(TorchDevice("cuda"))
    if compiled.is_wanted(values):
        devices.append(compiled.CompiledDevice())
    return [*devices, CPU]


def _repays_a_gpu(values: int, stack: Stack[Key], rule: Rule) -> bool:
    # Payloads arrive in host memory, and gathering them for a GPU takes longer than adding them up where they are.
    if values < WORTH_A_GPU or rule.promises("works_on_sums") == "total":
        return False
    return any(
        key.field == "state_dict" or sum(size > 1 for size in like.values.shape) > 1
        for key, like in stack.floats.items()
        if key.field not in ("vector", "weights", "bias", "intercept")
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
    outcome.details |= {"device": device.name, "kernels": device.kernels}
    return outcome
