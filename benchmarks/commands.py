"""Whole commands on the real data, today's against the release's: python benchmarks/commands.py [PATH|uci]

Exits 1 if a floor is missed. It needs Linux or macOS, and a clone with its history.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from floors import finish, verdict
from release import RELEASE, ROOT, checked_out

MAX_MEGABYTES = 1500
#: A baseline counts as weakened if its AUROC is further than this below the release's. Seeds move a forest's as much.
AUROC_MARGIN = 0.002


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def resident_bytes(process):
    """Of a command and its workers together. Libraries that they share count once for each, so this errs upward."""
    with suppress(psutil.NoSuchProcess):
        return sum(one.memory_info().rss for one in (process, *process.children(recursive=True)))
    return 0


def measure(source, folder, *arguments):
    command = [sys.executable, "-m", "us130_app", *map(str, arguments)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    start, together = time.perf_counter(), 0
    process = psutil.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(source)}, **quiet)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        together = max(together, resident_bytes(process))
        time.sleep(0.1)
    _, status, usage = ended
    if status:
        sys.exit(f"us130 {' '.join(command[3:])} failed, with the code in {source}")
    # Sampling can miss a short peak. The system knows each process's exactly, though not that of their sum.
    largest_alone = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.perf_counter() - start, max(together, largest_alone) / 1e6)


def show(title, cost):
    print(f"       {title:48} {cost.seconds:6.1f} s {cost.megabytes:6.0f} MB", flush=True)
    return cost


def race(title, floor, release, folder, *arguments):
    """The results of the two are left in the folders `release` and `today`."""
    before = show(f"{title}, release", measure(release, folder, *arguments, "--out", f"release/{arguments[0]}"))
    today = show(f"{title}, today", measure(ROOT, folder, *arguments, "--out", f"today/{arguments[0]}"))
    speed = before.seconds / today.seconds
    verdict(f"{title}: {speed:.2f} times as fast, floor {floor}", speed >= floor)
    verdict(f"{title}: {today.megabytes:.0f} MB, at most {MAX_MEGABYTES}", today.megabytes <= MAX_MEGABYTES)


def aurocs(report):
    """By model, those of the two baselines. The local one is the clinics' mean."""
    runs = json.loads(report.read_text())["runs"]
    seeds = {run["model"]: run["seeds"][0] for run in runs}
    return {
        model: {"local": sum(seed["local"].values()) / len(seed["local"]), "pooled": seed["pooled"]}
        for model, seed in seeds.items()
    }


def baselines_are_as_strong(folder):
    before, today = (aurocs(folder / side / "compare/report.json") for side in ("release", "today"))
    for model, baselines in before.items():
        for kind, auroc in baselines.items():
            what = f"{model}, {kind} baseline: AUROC {today[model][kind]:.4f}, and {auroc:.4f} in the release"
            verdict(what, today[model][kind] >= auroc - AUROC_MARGIN)


def repeat(source, target, times):
    """The table several times over, under new patient ids."""
    header, *lines = source.read_text().splitlines()
    with target.open("w") as file:
        print(header, file=file)
        for copy in range(times):
            for line in lines:
                encounter, patient, rest = line.split(",", 2)
                print(int(encounter) + copy * 10**9, int(patient) + copy * 10**9, rest, sep=",", file=file)


def main(data, release, folder):
    measure(ROOT, folder, "split", "--data", data, "--clinics", 1, "--out", folder)
    table = ["--data", folder / "clinic_001.csv"]
    for source in (release, ROOT):  # so that neither side is timed while Python compiles its modules
        measure(source, folder, "run", "--data", "synthetic", "--rounds", 1, "--out", f"warm/{source.name}")
    race("compare, six models", 1.7, release, folder, "compare", *table)
    baselines_are_as_strong(folder)
    race("run, 130 clinics", 1.5, release, folder, "run", *table, "--clinics", 130, "--partition", "round-robin")
    show("run, 5 clinics, today", measure(ROOT, folder, "run", *table, "--out", "five"))
    repeat(folder / "clinic_001.csv", folder / "large.csv", 10)
    show("run, ten times the rows, today", measure(ROOT, folder, "run", "--data", "large.csv", "--out", "large"))


if __name__ == "__main__":
    given = sys.argv[1] if sys.argv[1:] else os.environ.get("US130_DATA")
    if not given:
        sys.exit("Give the real data's path, or 'uci'.")
    with checked_out(RELEASE) as earlier, tempfile.TemporaryDirectory() as scratch:
        main(given if given == "uci" else Path(given).resolve(), earlier, Path(scratch))
    finish()
