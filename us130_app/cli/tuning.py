"""What `us130 tune` does."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aggregators.errors import printable
from clients.errors import InputError
from clients.learners.choice import Named
from clients.run.options import parse_options
from clients.run.settings import SETTINGS
from clients.run.spec import RunSpec
from clients.storage import restore
from us130_app.cli.code import named_aggregators, named_models
from us130_app.cli.scenario import Scenario, introduce
from us130_app.cli.terminal import say, table
from us130_app.report.sheets import replaceable
from us130_app.report.tuning import best_of, verdict
from us130_app.report.verdicts import counted, ends
from us130_app.runtime.progress import progress
from us130_app.simulation.folder import choose_folder, require_writable
from us130_app.simulation.grid import ROUNDS, Grid
from us130_app.simulation.tuned import OPENINGS, PLOT_FILE, Tuning
from us130_app.simulation.tuning import Search


def _listed(pairs: list[str]) -> dict[str, list[Any]]:
    """KEY=A,B,C. A key that is repeated gets the values of both.

    >>> _listed(["l2=3, 30", "rule=median", "l2=0.5"])
    {'l2': [3, 30, 0.5], 'rule': ['median']}
    """
    grid: dict[str, list[Any]] = {}
    for pair in pairs:
        key, _, texts = pair.partition("=")
        if not key.strip() or not all(text.strip() for text in texts.split(",")):
            raise InputError(
                f"the option '{printable(pair, 60)}' lacks a value; write it as KEY=A,B,C without spaces, "
                "such as l2=3,30,300"
            )
        for text in texts.split(","):
            ((name, value),) = parse_options([f"{key}={text}"]).items()
            grid.setdefault(name, []).append(value)
    return grid


def _run_command(tuning: Tuning, given: Mapping[str, Any]) -> str:
    """`given` has the flags that `run` shares with `tune`, as they were typed."""
    settings = {name: value for name, value in tuning.arguments.items() if name in SETTINGS}
    words = ["us130", "run"]
    for name, value in {**given, **settings}.items():
        if value is not None:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    for name, value in tuning.best.items():
        words += ["--option", f"{name}={value}"]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _show(tuning: Tuning) -> None:
    names, best, lines = tuning.grid.varied, best_of(tuning.trials), []
    for trial in tuning.trials:
        gap = None if trial is best else trial.versus_best
        values = [str(trial.values.get(name, "-")) for name in names]
        versus = f"{gap['value']:+z.4f} ({ends(gap, '+.4f')})" if gap else None
        lines.append([*values, trial.lead, verdict(trial, best), versus])
    say(tuning.answer())
    table([*names, best.terms.lead.title, "", "less the best (95% interval)"], lines)
    say(*tuning.remarks())


def tune(
    scenario: Scenario,
    task_text: str | None,
    model: str | None,
    aggregator: str | None,
    options: list[str],
    rounds: str | None,
    folds: int,
    out: Path | None,
    **settings: Any,
) -> None:
    (chosen,), (learner,) = named_aggregators([aggregator or ""]).items(), named_models([model]) if model else [None]
    listed = _listed(options + ([] if rounds is None else [f"{ROUNDS}={rounds}"]))
    grid = Grid.of(RunSpec(model=learner, aggregator=Named(*chosen), **settings), listed, folds, scenario.task)
    out = out or choose_folder(None, "tune", scenario.data)
    require_writable(out)
    restore(out)
    replaceable(out, OPENINGS, scenario.data)
    federation = scenario.reader()(grid.spec.seed)
    search = Search.of(grid, federation)
    introduce(federation)
    usable = len(search.grid.plans)
    say(
        f"Trying {counted(usable, 'setting')} on {folds} folds of the training rows: {search.runs:,} runs. "
        "The test rows play no part."
    )
    if refused := len(grid.candidates) - usable:
        say(f"{counted(refused, 'other setting')} cannot be trained; the causes follow the table.")
    with progress(command=True) as shown:
        tuning = search.run(shown)
    _show(tuning)
    given = {
        "model": model or grid.first_plan.model.name,
        "aggregator": aggregator,
        "data": scenario.data,
        "task": task_text,
        "test_data": scenario.test_data,
        "clinics": scenario.clinics,
        "partition": scenario.scheme,
    }
    say("", "To train the best, and judge it once on the test rows:", _run_command(tuning, given), "")
    say(f"Table: {tuning.save(out)}", f"Plot: {out / PLOT_FILE}")
