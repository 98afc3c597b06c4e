"""What `us130 score` does."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aggregators.errors import printable
from clients.errors import InputError
from clients.storage import replace_files, restore
from us130_app.cli.code import chosen_task, imported
from us130_app.cli.terminal import say, table
from us130_app.contest import leaderboard, scoring
from us130_app.contest.entries import Code
from us130_app.report.answer import SYNTHETIC_NOTICE
from us130_app.report.sheets import replaceable
from us130_app.report.verdicts import ends
from us130_app.simulation.folder import require_writable

_STATED = ("exchanges", "privacy", "possible_leak")


def _versus_best(line: dict[str, Any]) -> str:
    value, low, high = (line[f"versus_best{end}"] for end in ("", "_low", "_high"))
    return f"{value:+.4f} ({ends({'value': value, 'low': low, 'high': high}, '+.4f')})"


def _each_apart(targets: list[str], load: Callable[[str], Any], notes: list[str]) -> list[Any]:
    """What the targets name. One that cannot be imported gets a note, and costs only the entries that need it.

    Python imports a name once, and two teams may both have a utils.py. So each folder's modules are forgotten again.
    """
    found = []
    for target in targets:
        folder = Path(target.rpartition(":")[0]).parent.absolute()
        path, known = list(sys.path), set(sys.modules)
        try:
            found.append(load(target))
        except InputError as error:
            notes.append(f"Not used: {error}.")
        except SystemExit:
            notes.append(f"Not used: {printable(target)} ends the program when it is imported.")
        sys.path[:] = path
        for name in sys.modules.keys() - known:
            if Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "/").parent == folder:
                del sys.modules[name]
    return found


def score(runs: list[Path], data: str, out: Path, tasks: list[str], modules: list[str]) -> None:
    require_writable(out)
    restore(out)
    replaceable(out, leaderboard.OPENINGS, data)
    files = [target for target in tasks if target.endswith(".toml") or Path(target).is_file()]
    if len(files) > 1:
        raise InputError("--task: give one task file, which says what the outcome is; a model holds its own features")
    notes: list[str] = []
    code = Code(
        _each_apart([target for target in tasks if target not in files], chosen_task, notes),
        _each_apart(modules, imported, notes),
    )
    say(*notes)
    board = scoring.score(runs, data, code, chosen_task(files[0]) if files else None)
    on_the_data = [str(note) for note in board.test.notes]
    texts = leaderboard.files(board, notes + on_the_data)
    replace_files(out, texts, lambda: replaceable(out, leaderboard.OPENINGS, data))
    say(leaderboard.about_the_test(board), *on_the_data)
    places, lead = leaderboard.places(board), board.terms.lead
    table(
        ["rank", "run", lead.title, "less the highest (95% interval)", "exchanges", "privacy", "possible leak"],
        (
            [places[line["run"]], line["run"], line[lead.name], _versus_best(line), *(line[name] for name in _STATED)]
            for line in leaderboard.lines(board)
        ),
    )
    say(leaderboard.verdict(board), *(f"Not scored: {name}: {cause}" for name, cause in board.failures.items()))
    if board.test.cohort.synthetic:
        say(SYNTHETIC_NOTICE)
    say(f"Table: {out / leaderboard.TABLE}", f"Page: {out / leaderboard.PAGE}")
