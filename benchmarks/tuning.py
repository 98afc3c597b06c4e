"""Tuning against one plain run, on the real data: python benchmarks/tuning.py [PATH|uci]

Exits 1 if a floor is missed. It needs Linux or macOS.
"""

import os
import resource
import sys
import tempfile
from pathlib import Path

from commands import MAX_MEGABYTES, measure, show
from floors import finish, verdict
from release import ROOT

#: Six settings on four folds may take as long as so many plain runs.
MAX_RUNS = 5


def timed(title, folder, *arguments):
    """Other programs on the machine lengthen a command, but hardly change the seconds that its cores work."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    cost = show(title, measure(ROOT, folder, *arguments))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return cost, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(data, folder):
    model = ["--model", "logistic-exact", "--data", data]
    measure(ROOT, folder, "run", "--data", "synthetic", "--rounds", 1)  # so that no compiling of modules is timed
    run, run_work = timed("run", folder, "run", *model)
    grid = ["--option", "l2=1,3,10,30,100,300", "--folds", 4]
    tune, tune_work = timed("tune, 6 settings on 4 folds", folder, "tune", *model, *grid)
    print(f"       CPU seconds: {tune_work:.0f} against {run_work:.0f}, which is {tune_work / run_work:.2f} times")
    ratio = tune.seconds / run.seconds
    verdict(f"tune takes {ratio:.2f} times as long as run, at most {MAX_RUNS}", ratio <= MAX_RUNS)
    verdict(f"tune: {tune.megabytes:.0f} MB, at most {MAX_MEGABYTES}", tune.megabytes <= MAX_MEGABYTES)


if __name__ == "__main__":
    given = sys.argv[1] if sys.argv[1:] else os.environ.get("US130_DATA")
    if not given:
        sys.exit("Give the real data's path, or 'uci'.")
    with tempfile.TemporaryDirectory() as scratch:
        main(given if given == "uci" else Path(given).resolve(), Path(scratch))
    finish()
