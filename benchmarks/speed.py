"""Our whole `aggregate` call against Flower, NVFlare, ByzFL and numpy: python benchmarks/speed.py [PART...]

A part is an operation in FLOORS, or first_call, wire, scaling or small; by default, all. The first run installs the
peers into .venv-peers. Exits 1 if a floor is missed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import NamedTuple

from contenders import MAIN_RULES, interleaved, our_round, ours, peak_bytes, workload
from floors import chosen, finish, verdict

import aggregators
from aggregators.sdk import FLNetSerializer

HERE = Path(__file__).resolve().parent
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
WORKLOADS = [(10, 2_000_000), (50, 1_000_000)]
REPEATS = 15
#: A call that takes longer than this many seconds varies little, so it sits out all laps but three.
SLOW = 0.3


class Floor(NamedTuple):
    operation: str
    #: It is held against the fastest of these.
    rivals: list[str]
    #: The least ratio for each workload, with the extra `fast` and without. With only one, it runs on the first alone.
    with_fast: tuple[float, ...]
    without: tuple[float, ...]


FLOORS = [
    Floor("mean", ["NVFlare (torch)"], (0.75, 0.75), (0.6, 0.6)),
    Floor("mean", ["Flower"], (2, 2), (1.6, 1.6)),
    Floor("median", ["numpy", "Flower", "ByzFL"], (30, 14), (10, 6)),
    Floor("trimmed_mean", ["numpy", "Flower", "ByzFL"], (14, 4), (4, 1.4)),
    Floor("krum", ["Flower", "Flower serverapp"], (3, 6), (2.2, 2.5)),
    Floor("geometric_median", ["ByzFL", "ByzFL (torch)"], (3, 4), (3, 4)),
    # On the second workload, ByzFL's mixing would take 9 GB, and Flower's Bulyan and secure sum minutes.
    Floor("bulyan", ["Flower"], (1,), (1,)),
    Floor("centered_clipping", ["ByzFL", "ByzFL (torch)"], (1,), (1,)),
    Floor("mixed_median", ["ByzFL", "ByzFL (torch)"], (1,), (1,)),
    Floor("masking", ["Flower"], (), (1,)),
    Floor("unmasking", ["Flower"], (), (1,)),
]


def peer_python():
    home = HERE.parent / ".venv-peers"
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not (home / "ready").exists():
        venv.create(home, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", HERE / "peers.txt"], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "byzfl==0.0.11"], check=True)
        (home / "ready").touch()
    return python


def start(python, script, size, **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([python, HERE / script, *map(str, size)], env=os.environ | QUIET | variables, **pipes)


def answer(worker):
    return json.loads(worker.stdout.readline() or sys.exit("A worker has stopped; its error is above."))


def ask(worker, measure, name):
    print(json.dumps([measure, name]), file=worker.stdin, flush=True)
    return answer(worker)


def timed(worker, name):
    time.sleep(0.15)  # the last contender's thread pool spins for a moment
    return ask(worker, "seconds", name)


def race(size, operations):
    """The median time and the peak memory of every contender in these operations. They all take turns."""
    with start(sys.executable, "contenders.py", size) as mine, start(peer_python(), "peers.py", size) as theirs:
        offered = {name: worker for worker in (mine, theirs) for name in answer(worker)}
        jobs = {name: offered[name] for one in operations for name in sorted(offered) if name.startswith(f"{one}/")}
        for name in jobs:
            if name.endswith("with fast"):
                ask(mine, "seconds", name)  # loading numba is measured by `first_call`
        peaks = {name: ask(worker, "peak", name) for name, worker in jobs.items()}  # also the warm-up
        laps = {name: [] for name in jobs}
        for lap in range(REPEATS):
            for name, worker in jobs.items():
                if lap % 5 == 0 or min(laps[name]) < SLOW:
                    laps[name].append(timed(worker, name))
    return {name: median(times) for name, times in laps.items()}, peaks


def against_peers(operations):
    for column, (clients, parameters) in enumerate(WORKLOADS):
        floors = [floor for floor in FLOORS if floor.operation in operations and column < len(floor.without)]
        if not floors:
            continue
        times, peaks = race((clients, parameters), list(dict.fromkeys(floor.operation for floor in floors)))
        print(f"\n{f'{clients} clients x {parameters:,} parameters':42}{'ms':>9}{'peak MB':>12}")
        for name, taken in times.items():
            print(f"  {name:40}{taken * 1e3:9.1f}{'not traced' if 'torch' in name else round(peaks[name] / 1e6):>12}")
        for floor in floors:
            theirs, rival = min((times[f"{floor.operation}/{rival}"], rival) for rival in floor.rivals)
            for path, least in (("ours with fast", floor.with_fast), ("ours", floor.without)):
                if least:
                    ratio = theirs / times[f"{floor.operation}/{path}"]
                    what = f"{floor.operation}, {path}: {ratio:.2f}x {rival}, floor {least[column]}x"
                    verdict(what, ratio >= least[column])


def first_call():
    print(f"\n{'Seconds for the first round of a process, with fast':54}{'compiling':>10}{'from the cache':>16}")
    for rule, size in (("mean", WORKLOADS[0]), ("krum", WORKLOADS[0]), *(("median", size) for size in WORKLOADS)):
        times = []
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(2):
                with start(sys.executable, "contenders.py", size, NUMBA_CACHE_DIR=folder) as worker:
                    answer(worker)
                    times.append(ask(worker, "seconds", f"{rule}/ours with fast"))
        print(f"  {f'{rule}, {size[0]} x {size[1]:,}':52}{times[0]:10.2f}{times[1]:16.2f}", flush=True)


def wire():
    models, sizes = workload(5, 1_000_000)
    serializer, sent = FLNetSerializer(), {}

    def carried(value, form):
        text = json.dumps(serializer.serialize(value), allow_nan=False).encode()
        sent[form] = len(text)
        return serializer.deserialize(json.loads(text))

    def whole_round(form):
        payloads = [carried({"n_samples": n, "state_dict": form(m)}, form) for m, n in zip(models, sizes, strict=True)]
        reply = aggregators.create("fedavg", device="cpu").aggregate(payloads, 5)
        aggregators.unpack(carried(reply, form)["state_dict"])

    lists, packed = interleaved([lambda: whole_round(dict), lambda: whole_round(aggregators.pack)], 3)
    share = sent[aggregators.pack] / sent[dict]
    print(f"\nA round through the serializer, 5 x 1M: {lists:.2f} s as lists, {packed:.3f} s packed")
    verdict(f"packed is {lists / packed:.0f}x faster, floor 40x", lists / packed >= 40)
    verdict(f"packed takes {share:.1%} of the bytes, at most 27%", share <= 0.27)


def scaling():
    print()
    short, long, crowded = workload(10, 2_000_000), workload(10, 20_000_000), workload(500, 200_000)
    for path, fast in (("with fast", True), ("without", False)):
        for rule in ("mean", "median"):
            once, tenfold = interleaved([our_round(*sent, rule, fast) for sent in (short, long)], 7)
            what = f"{rule}, {path}: ten times the parameters take {tenfold / once:.1f}x the time, at most 12x"
            verdict(what, tenfold <= 12 * once)
        for models, sizes in (long, crowded):
            our_round(*short, "krum", fast)()  # loading numba takes memory once, and is no part of a round
            worst = max(peak_bytes(our_round(models, sizes, rule, fast)) for rule in MAIN_RULES)
            output = sum(tensor.nbytes for tensor in models[0].values())
            what = f"{len(models)} x {output // 4:,}, {path}: the hungriest rule peaks at {worst / 1e6:.0f} MB"
            verdict(f"{what}, at most twice the output's {output / 1e6:.0f} MB plus 32", worst < 2 * output + 32e6)


def small():
    """In a small round, nearly all of our time goes into checks, votes and the report."""
    models, sizes = workload(5, 20_000)
    jobs = [ours(models, sizes)["median/numpy"](), *(our_round(models, sizes, rule, True) for rule in MAIN_RULES)]
    bare, *times = interleaved(jobs, 50)
    print(f"\n5 x 20k: the mean takes {times[0] * 1e3:.1f} ms, and the slowest rule {max(times) * 1e3:.1f} ms")
    verdict(
        f"the slowest rule takes {max(times) / bare:.2f}x numpy's bare median, at most 1.5x", max(times) <= 1.5 * bare
    )


if __name__ == "__main__":
    others = {part.__name__: part for part in (first_call, wire, scaling, small)}
    wanted = chosen([*dict.fromkeys(floor.operation for floor in FLOORS), *others])
    if find_spec("numba") is None:
        sys.exit('Half of the rows need the extra fast. Run make bench, or pip install ".[fast]".')
    against_peers(wanted)
    for name in wanted:
        if name in others:
            others[name]()
    finish()
