"""Our whole `aggregate` call against Flower, NVFlare, ByzFL and numpy: python benchmarks/speed.py

The first run installs the peers from PyPI into .venv-peers. Exits 1 if a floor is missed.
"""

import json
import os
import subprocess
import sys
import time
import venv
from pathlib import Path
from statistics import median

from contenders import ours, peak_bytes, seconds, workload

import aggregators
from aggregators.sdk import FLNetSerializer

HERE = Path(__file__).resolve().parent
REPEATS = 7
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
#: By operation: whom it is held against (the fastest of them), and the floor for each workload.
FLOORS = {
    "mean": (["Flower"], 2, 1.5),
    "median": (["numpy", "Flower", "ByzFL"], 10, 6),
    "trimmed_mean": (["numpy", "Flower", "ByzFL"], 4, 1.4),
    "krum": (["Flower", "Flower serverapp"], 2.2, 2.5),
    "geometric_median": (["ByzFL", "ByzFL (torch)"], 3, 4),
}
missed = []


def verdict(what, holds):
    if not holds:
        missed.append(what)
    print(f"{'ok    ' if holds else 'MISSED'} {what}")


def peer_python():
    home = HERE.parent / ".venv-peers"
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not (home / "ready").exists():
        venv.create(home, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", HERE / "peers.txt"], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "byzfl==0.0.11"], check=True)
        (home / "ready").touch()
    return python


def ask(worker, measure, name):
    time.sleep(0.15)  # the last contender's thread pool spins for a moment
    print(json.dumps([measure, name]), file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def against_peers(clients, parameters, column):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | QUIET}
    arguments = [str(clients), str(parameters)]
    with (
        subprocess.Popen([sys.executable, HERE / "contenders.py", "ours", *arguments], **pipes) as mine,
        subprocess.Popen([peer_python(), HERE / "contenders.py", "peers", *arguments], **pipes) as theirs,
    ):
        jobs = dict(sorted((name, side) for side in (mine, theirs) for name in json.loads(side.stdout.readline())))
        peaks = {name: ask(worker, "peak", name) for name, worker in jobs.items()}  # also the warm-up
        laps = [{name: ask(worker, "seconds", name) for name, worker in jobs.items()} for _ in range(REPEATS)]
    times = {name: median(lap[name] for lap in laps) for name in jobs}
    print(f"\n{clients} clients x {parameters:,} parameters{'ms':>12}{'peak MB':>12}")
    for name in jobs:
        memory = "not traced" if "torch" in name or "CUDA" in name else f"{peaks[name] / 1e6:.0f}"
        print(f"  {name:36}{times[name] * 1e3:9.1f}{memory:>12}")
    for operation, (rivals, *floors) in FLOORS.items():
        ratio = min(times[f"{operation}/{rival}"] for rival in rivals) / times[f"{operation}/ours"]
        verdict(f"{operation}: {ratio:.1f}x, floor {floors[column]}x", ratio >= floors[column])
    print(f"       mean: {times['mean/NVFlare (torch)'] / times['mean/ours']:.2f}x NVFlare's unchecked sum")


def interleaved(jobs, repeats):
    laps = [[seconds(job) for job in jobs] for _ in range(repeats + 1)][1:]
    return [median(times) for times in zip(*laps, strict=True)]


def over_the_wire():
    models, sizes = workload(5, 1_000_000)
    serializer, sent = FLNetSerializer(), {}

    def wire(value, form):
        text = json.dumps(serializer.serialize(value), allow_nan=False).encode()
        sent[form] = len(text)
        return serializer.deserialize(json.loads(text))

    def whole_round(form):
        payloads = [wire({"n_samples": n, "state_dict": form(m)}, form) for m, n in zip(models, sizes, strict=True)]
        aggregators.unpack(wire(aggregators.create("fedavg", device="cpu").aggregate(payloads, 5), form)["state_dict"])

    lists, packed = interleaved([lambda: whole_round(dict), lambda: whole_round(aggregators.pack)], 3)
    share = sent[aggregators.pack] / sent[dict]
    print(f"\nA round through the serializer, 5 x 1M: {lists:.2f} s as lists, {packed:.3f} s packed")
    verdict(f"packed is {lists / packed:.0f}x faster, floor 40x", lists / packed >= 40)
    verdict(f"packed takes {share:.1%} of the bytes, at most 27%", share <= 0.27)


def scaling():
    print()
    small, large = (ours(*workload(10, parameters)) for parameters in (2_000_000, 20_000_000))
    for name in ("mean", "median"):
        short, long = interleaved([small[f"{name}/ours"], large[f"{name}/ours"]], REPEATS)
        verdict(
            f"{name}: ten times the parameters take {long / short:.1f}x the time, at most 12x",
            long <= 12 * short,
        )
    for clients, parameters in ((10, 20_000_000), (500, 200_000)):
        jobs = large if clients == 10 else ours(*workload(clients, parameters))
        worst, output = max(peak_bytes(jobs[f"{name}/ours"]) for name in FLOORS), 4 * parameters
        what = f"{clients} x {parameters:,}: the hungriest rule peaks at {worst / 1e6:.0f} MB"
        verdict(f"{what}, output {output / 1e6:.0f} MB", worst < 2 * output + 32e6)
    tiny = ours(*workload(5, 20_000))
    times = interleaved([tiny[f"{name}/ours"] for name in FLOORS], 50)
    verdict(
        f"5 x 20k: the mean takes {times[0] * 1e3:.1f} ms, the slowest rule {max(times) * 1e3:.1f} ms",
        max(times) <= 3e-3,
    )


if __name__ == "__main__":
    against_peers(10, 2_000_000, 0)
    against_peers(50, 1_000_000, 1)
    over_the_wire()
    scaling()
    sys.exit(bool(missed))
