"""Today's rounds against an earlier commit's, taking turns in one run: python benchmarks/against_release.py [COMMIT]

Exits 1 if any round takes over a tenth longer than the commit's.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "25b09a0"
REPEATS = 9
NAMES = ["mean", "median", "trimmed_mean", "krum", "geometric_median"]
#: Clients and parameters.
WORKLOADS = [(10, 2_000_000), (50, 1_000_000), (5, 20_000)]


def serve():
    """In a worker: answers each line with the CPU seconds of one round. CPU time is little moved by other programs."""
    from contenders import workload

    import aggregators

    models_for = cache(workload)
    for line in sys.stdin:
        name, clients, parameters = json.loads(line)
        payloads = [{"state_dict": m, "n_samples": n} for m, n in zip(*models_for(clients, parameters), strict=True)]
        aggregator, started = aggregators.create(name, device="cpu"), time.process_time()
        aggregator.aggregate(payloads, clients)
        print(time.process_time() - started, flush=True)


def worker(source):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Idle BLAS threads spin, which would count as CPU time.
    environment = os.environ | {"PYTHONPATH": str(source), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, __file__, "--serve"], env=environment, **pipes)


def ask(process, *question):
    print(json.dumps(question), file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main(commit):
    worst = 0
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", commit, "aggregators"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(earlier, filter="data")
        with worker(ROOT) as today, worker(earlier) as before:
            for clients, parameters in WORKLOADS:
                for name in NAMES:
                    repeats = REPEATS * (20 if parameters < 100_000 else 1)
                    turns = [[ask(one, name, clients, parameters) for one in (today, before)] for _ in range(repeats)]
                    ours, theirs = map(min, zip(*turns, strict=True))
                    worst = max(worst, ours / theirs)
                    print(
                        f"{clients} x {parameters:,}, {name}: {1e3 * ours:.2f} ms, {ours / theirs:.2f} times {commit}'s"
                    )
    return int(worst > 1.1)


if __name__ == "__main__":
    sys.exit(serve() if sys.argv[1:] == ["--serve"] else main(sys.argv[1] if sys.argv[1:] else RELEASE))
