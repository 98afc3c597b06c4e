"""Whole rounds through the SDK, today's against a release's: python benchmarks/rounds.py [PART...]

The parts are plain, secure, boosting, clinics and large; by default, all. Simulations use the real table if US130_DATA
is set, and else as many made-up rows. Exits 1 if a floor is missed. It needs Linux or macOS, a clone with its history,
and 12 GB of free memory for the part large.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from floors import chosen, finish, verdict
from release import ROOT, checked_out

RELEASE = "fd30137"
#: Clinics and parameters: about a ResNet-18, and the largest model that is promised to fit a laptop.
NETWORK, LARGE = (4, 12_000_000), (3, 80_000_000)
TURNS, ROUNDS = 2, 3
MAX_MEGABYTES = 12_000


def measure(source, *job):
    command = [sys.executable, Path(__file__).resolve().with_name("round_workloads.py"), json.dumps(job)]
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(source)}, text=True)
    return json.loads(printed.splitlines()[-1])


def in_turns(*jobs):
    """For each job: the median time, and of everything else the largest."""
    runs = [[measure(*job) for job in jobs] for _ in range(TURNS)]
    return [
        {name: (median if name == "seconds" else max)(run[name] for run in own) for name in own[0]}
        for own in zip(*runs, strict=True)
    ]


def race(title, today, before, floor):
    speed = before["seconds"] / today["seconds"]
    times = f"{today['seconds']:.2f} s against {before['seconds']:.2f} s"
    verdict(f"{title}: {times}, {speed:.2f} times as fast, floor {floor}", speed >= floor)
    verdict(f"{title}: the model is the release's, bit for bit", today["model"] == before["model"])


def network(release, secure, floor, most_memory):
    title, job = f"{'secure' if secure else 'plain'}, {NETWORK[0]} x {NETWORK[1]:,}", (*NETWORK, secure, ROUNDS)
    carriages = [(ROOT, "carriage", *job, carried) for carried in (False, True)]
    today, before, bare, carried = in_turns((ROOT, "session", *job), (release, "session", *job), *carriages)
    race(title, today, before, floor)
    share = today["extra"] / before["extra"]
    memory = f"{today['extra']:.0f} MB extra against {before['extra']:.0f} MB"
    verdict(f"{title}: {memory}, {share:.2f} of it, at most {most_memory}", share <= most_memory)
    for how, alone in (("by itself", bare), ("in recycled memory", carried)):
        ratio = f"takes {alone['seconds']:.2f} s, and a round {today['seconds'] / alone['seconds']:.2f} times that"
        print(f"       {title}: the SDK alone, {how}, {ratio}", flush=True)


def plain(release):
    network(release, secure=False, floor=1.25, most_memory=1.1)


def secure(release):
    network(release, secure=True, floor=2, most_memory=0.5)


def boosting(release):
    """Each side runs once, since the release takes minutes."""
    runs = [measure(source, "simulation", "boosting", 130) for source in (ROOT, release)]
    race("boosting, 130 clinics", *runs, floor=3)


def clinics(release):
    few, many = in_turns(*((ROOT, "simulation", "logistic", count) for count in (130, 390)))
    for name, unit in (("seconds", 1), ("bytes", 1e6)):
        ratio, both = many[name] / few[name], f"{many[name] / unit:.1f} against {few[name] / unit:.1f}"
        what = f"logistic, 390 clinics against 130: {both} {'MB' if name == 'bytes' else 's'}"
        verdict(f"{what}, {ratio:.2f} times as much, at most 3.3", ratio <= 3.3)
    same = measure(release, "simulation", "logistic", 130)["model"] == few["model"]
    verdict("logistic, 130 clinics: the model is the release's, bit for bit", same)


def large(release):
    for masked in (False, True):
        run = measure(ROOT, "session", *LARGE, masked, 1)
        title = f"{'secure' if masked else 'plain'}, {LARGE[0]} x {LARGE[1]:,}"
        cost = f"{run['seconds']:.1f} s a round, {run['megabytes']:.0f} MB in all, at most {MAX_MEGABYTES}"
        verdict(f"{title}: {cost}", run["megabytes"] <= MAX_MEGABYTES)


PARTS = {part.__name__: part for part in (plain, secure, boosting, clinics, large)}

if __name__ == "__main__":
    wanted = chosen(list(PARTS))
    print(f"Whole rounds against {RELEASE}, on {'the real' if os.environ.get('US130_DATA') else 'made-up'} rows:")
    with checked_out(RELEASE) as earlier:
        for name in wanted:
            PARTS[name](earlier)
    finish()
