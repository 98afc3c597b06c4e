"""The CUDA tests, then CUDA against the CPU, then what to record: python benchmarks/gpu.py [--rehearse]

With --rehearse, the CPU stands in for the GPU. That tries out this script, and says nothing about CUDA.
"""

import subprocess
import sys
from importlib.util import find_spec

import torch
from contenders import MAIN_RULES, interleaved, our_round, seconds, workload
from release import ROOT

from aggregators.kernels.cores import cores
from aggregators.kernels.devices import TorchDevice, cuda_available

#: Clients and parameters, by their product.
SIZES = [(10, 200_000), (10, 2_000_000), (50, 1_000_000), (10, 10_000_000), (50, 4_000_000), (50, 16_000_000)]
#: The GPU's start is paid once, and shared by a run of about so many rounds.
ROUNDS = 20


def tests_pass(*flags):
    command = [sys.executable, "-m", "pytest", "--quiet", "-m", "cuda", *flags]
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def race(size, device):
    """By rule, a round's seconds on the CPU and on the device. A round ends with its reply on the host."""
    models, sizes = workload(*size)
    return {
        rule: interleaved([our_round(models, sizes, rule, fast=True, device=on) for on in ("cpu", device)], 3)
        for rule in MAIN_RULES
    }


def threshold(times, start):
    """The fewest values from which the device always repays its start. The mean is left out, which hardly can."""
    found = None
    for (clients, parameters), rules in reversed(times.items()):
        if any(ROUNDS * (cpu - gpu) <= start for rule, (cpu, gpu) in rules.items() if rule != "mean"):
            break
        found = clients * parameters
    return found


def main(rehearse):
    if not rehearse and not cuda_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. It needs NVIDIA's driver, and a CUDA build of torch.")
    if not tests_pass(*(["-k", "oracle"] if rehearse else ["--gpu"])):
        sys.exit("The tests above failed, so no time was taken. Record their output.")
    device = TorchDevice("cpu") if rehearse else "cuda"
    start = seconds(our_round(*workload(*SIZES[0]), "median", fast=True, device=device))
    times = {size: race(size, device) for size in (SIZES[:2] if rehearse else SIZES)}

    name = (
        "torch on the CPU, as a rehearsal" if rehearse else f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    )
    print("\nA rehearsal: record nothing." if rehearse else "\nRecord the following in docs/gpu.md.")
    extra = "with" if find_spec("numba") else "without"
    print(f"\n{name}, torch {torch.__version__}, against {cores()} cores {extra} fast.")
    print(f"The tests passed. The first round took {start:.1f} s, beyond importing torch.\n")
    print("| ms on the CPU / on the device |", " | ".join(MAIN_RULES), "|\n" + "|---" * (1 + len(MAIN_RULES)) + "|")
    for (clients, parameters), rules in times.items():
        cells = (f"{cpu * 1e3:.0f} / {gpu * 1e3:.0f}" for cpu, gpu in rules.values())
        print(f"| {clients} x {parameters:,} |", " | ".join(cells), "|")
    least = threshold(times, start)
    found = f"from {least:,} values over all clients" if least else "at no size here"
    print(f"\nOver {ROUNDS} rounds of a robust rule, the device repaid its start {found}.")


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--rehearse"]):
        sys.exit(__doc__)
    main(rehearse=bool(sys.argv[1:]))
