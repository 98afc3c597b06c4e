"""Time and peak memory of whole commands on the real data: python benchmarks/commands.py [PATH|uci]

Linux or macOS. The last line repeats the table ten times, under new patient ids.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(title, *arguments):
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "us130_app", *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"us130 {' '.join(map(str, arguments))} failed")
    seconds, megabytes = (
        time.perf_counter() - start,
        usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
    )
    print(f"{title:44} {seconds:6.1f} s {megabytes:6.0f} MB", flush=True)
    return seconds, megabytes


def repeat(source, target, times):
    header, *lines = source.read_text().splitlines()
    with target.open("w") as file:
        print(header, file=file)
        for copy in range(times):
            for line in lines:
                encounter, patient, rest = line.split(",", 2)
                print(int(encounter) + copy * 10**9, int(patient) + copy * 10**9, rest, sep=",", file=file)


if __name__ == "__main__":
    data = (
        sys.argv[1]
        if len(sys.argv) > 1
        else os.environ.get("US130_DATA") or sys.exit("Give the real data's path, or 'uci'.")
    )
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        measure("split into one file", "split", "--data", data, "--clinics", 1, "--out", scratch)
        table, out = scratch / "clinic_001.csv", ["--out", scratch / "run"]
        once = measure("run, logistic", "run", "--data", table, *out)
        measure(
            "run, logistic, 130 round-robin clinics",
            "run",
            "--data",
            table,
            "--clinics",
            130,
            "--partition",
            "round-robin",
            *out,
        )
        measure("compare, six models", "compare", "--data", table, *out)
        repeat(table, scratch / "large.csv", 10)
        tenfold = measure("run, logistic, ten times the rows", "run", "--data", scratch / "large.csv", *out)
        print(f"ten times the rows: {tenfold[0] / once[0]:.1f}x the time, {tenfold[1] / once[1]:.1f}x the memory")
