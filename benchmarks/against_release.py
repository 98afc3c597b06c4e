"""Today's rounds against an earlier commit's, taking turns in one run: python benchmarks/against_release.py [COMMIT]

Exits 1 if a round on arrays takes over a tenth longer than the commit's, or a packed round misses its floor.
Wall time counts, since that is what the clinics wait for; CPU time would add up the work of a round's threads.
"""

import json
import os
import subprocess
import sys
import time
from functools import lru_cache
from importlib.util import find_spec
from statistics import median

from contenders import MAIN_RULES, workload
from floors import finish, verdict
from release import RELEASE, ROOT, checked_out

REPEATS = 9
#: Clients and parameters.
LARGE, SMALL = [(10, 2_000_000), (50, 1_000_000)], (5, 20_000)
#: How many times as fast as the release's a packed round must be. It is held for the mean, where decoding is nearly
#: all the work. The median is shown beside it.
PACKED_FLOOR = 1.3
#: No round may take over a tenth longer than before.
USUAL_FLOOR = 1 / 1.1


def serve():
    """In a worker: answers each line with the wall and the CPU seconds of one round."""
    import aggregators

    @lru_cache(1)
    def payloads_for(clients, parameters):
        models, sizes = workload(clients, parameters)
        return {
            form: [{"state_dict": write(model), "n_samples": n} for model, n in zip(models, sizes, strict=True)]
            for form, write in (("arrays", dict), ("packed", aggregators.pack))
        }

    for line in sys.stdin:
        name, form, clients, parameters = json.loads(line)
        payloads, aggregator = payloads_for(clients, parameters)[form], aggregators.create(name, device="cpu")
        wall, cpu = time.perf_counter(), time.process_time()
        aggregator.aggregate(payloads, clients)
        print(json.dumps({"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}), flush=True)


def worker(source, **settings):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Idle BLAS threads spin, which would count as CPU time.
    environment = os.environ | {"PYTHONPATH": str(source), "OPENBLAS_NUM_THREADS": "1"} | settings
    return subprocess.Popen([sys.executable, __file__, "--serve"], env=environment, **pipes)


def take_turns(workers, repeats, *question):
    """For each worker, its rounds' times. A first round may compile, so it is left out."""
    times = [[] for _ in workers]
    for _ in range(1 + repeats):
        for process, own in zip(workers, times, strict=True):
            print(json.dumps(question), file=process.stdin, flush=True)
            own.append(json.loads(process.stdout.readline()))
    return [own[1:] for own in times]


def hold(line, speed, floor):
    verdict(f"{line}, floor {floor:.2f}", speed >= floor)


def compared(ours, theirs):
    """Each turn gives a ratio, and the median one counts. Returns that of wall time, and a text with both."""
    wall, cpu = (
        median(earlier[clock] / one[clock] for one, earlier in zip(ours, theirs, strict=True))
        for clock in ("wall", "cpu")
    )
    return wall, f"{1e3 * median(one['wall'] for one in ours):.1f} ms, {wall:.2f} times as fast ({cpu:.2f} by CPU time)"


def on_arrays(today, before, clients, parameters):
    for name in MAIN_RULES:
        repeats = REPEATS * (20 if parameters < 100_000 else 1)
        speed, text = compared(*take_turns([today, before], repeats, name, "arrays", clients, parameters))
        hold(f"{clients} x {parameters:,}, {name} of arrays: {text}", speed, USUAL_FLOOR)


def packed(paths, before, clients, parameters, floor):
    for name in ("mean", "median"):
        *turns, theirs = take_turns([*paths.values(), before], REPEATS, name, "packed", clients, parameters)
        for path, ours in zip(paths, turns, strict=True):
            speed, text = compared(ours, theirs)
            line = f"{clients} x {parameters:,}, packed {name}, {path}: {text}"
            hold(line, speed, floor if name == "mean" else USUAL_FLOOR)


def main(commit):
    # A later commit may have the faster packed round already, so it need only be matched.
    floor = PACKED_FLOOR if commit == RELEASE else USUAL_FLOOR
    print(f"Against {commit}:")
    with (
        checked_out(commit) as earlier,
        worker(ROOT) as today,
        worker(ROOT, FLNET_FAST="0") as uncompiled,
        worker(earlier) as before,
    ):
        paths = {"with fast": today, "without": uncompiled} if find_spec("numba") else {"without fast": today}
        on_arrays(today, before, *SMALL)
        for size in LARGE:
            on_arrays(today, before, *size)
            packed(paths, before, *size, floor)
    finish()


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        main(sys.argv[1] if sys.argv[1:] else RELEASE)
