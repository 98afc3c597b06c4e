"""All entries on the same test rows, with the same outcome."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.table import Table, read_table
from clients.targets.terms import Terms
from clients.tasks.encoder import Encoded, for_training, sites_of
from clients.tasks.task import Task
from clients.us130.task import US130
from us130_app.contest.entries import Code, Entry, names_of, open_entry
from us130_app.contest.ranking import Standing, standings
from us130_app.data.dataset import find_rows


@dataclass(frozen=True)
class Board:
    source: str
    test: Encoded
    entries: dict[str, Entry]
    #: Of the same entries, from the best down.
    standings: dict[str, Standing]
    #: By entry, why it has no rank.
    failures: dict[str, str]

    @property
    def terms(self) -> Terms:
        return self.test.cohort.task.target.terms


def _reader(data: str) -> Callable[[Task], Table]:
    def read(task: Task) -> Table:
        source, producers, _ = find_rows(data, task.header, task)
        if len(producers) > 1:
            raise InputError(f"{source} holds {len(producers)} tables; give --test-data the one to score on")
        ((name, produce),) = producers.items()
        return read_table(produce(), name, task.header)

    return read


def _outcome(task: Task) -> str:
    return task.definition["outcome"]


def _likely_tasks(entries: list[Entry]) -> list[Task]:
    """The tasks with the outcome that most entries predict. Ours comes first, and then those that know patients."""
    votes = Counter(_outcome(entry.task) for entry in entries)
    outcome = max(votes, key=lambda outcome: (votes[outcome], outcome == _outcome(US130)))
    tasks = sorted((entry.task for entry in entries), key=lambda task: (task.patient is None, bool(task.derivations)))
    return [task for task in (US130, *tasks) if _outcome(task) == outcome]


def _test_rows(tasks: list[Task], read: Callable[[Task], Table]) -> tuple[Encoded, Array]:
    """Under the first task that can read them, and the number in the file of each row that counts."""
    errors = []
    for task in tasks:
        # Every row of this table is a test row, whatever its site and its split column say.
        try:
            table = read(task)
            test = for_training(table, replace(task, site=None, split=None))
        except InputError as error:
            errors.append(error)
            continue
        rows = test.cohort.at(sites_of(table, task)[test.kept])  # a concordance compares patients of one site
        return replace(test, cohort=rows), table.numbers[test.kept]
    raise errors[-1]


def score(paths: Sequence[Path], data: str, code: Code, task: Task | None = None) -> Board:
    """`task` says what the outcome is, and which rows count. By default, the entries' own tasks do."""
    if data not in ("uci", "synthetic") and not Path(data).exists():
        raise InputError(f"{printable(data)}: does not exist; give --test-data the file that `split --holdout` wrote")
    read = _reader(data)
    opened = {name: open_entry(path, code, read) for name, path in names_of(paths).items()}
    failures = {name: str(entry) for name, entry in opened.items() if isinstance(entry, InputError)}
    entries = {name: entry for name, entry in opened.items() if isinstance(entry, Entry)}
    _require_entries(entries, failures)
    test, numbers = _test_rows([task] if task else _likely_tasks(list(entries.values())), read)
    rows = test.cohort
    if not (target := rows.task.target).is_enough(rows.outcomes):
        raise InputError(
            f"{printable(data)}: has too few rows to rank by: that takes 100, with {target.terms.enough}; hold out more"
        )
    for name, entry in entries.items():
        if _outcome(entry.task) != _outcome(rows.task):
            failures[name] = (
                f"it predicts {printable(_outcome(entry.task))}, "
                f"but the outcome here is {printable(_outcome(rows.task))}; "
                "train it again, or name the right task's file with --task"
            )
        elif not np.isin(numbers, entry.numbers).all():
            failures[name] = "its task does not read every test row; give it the columns that the other entries have"
    entries = {name: entry for name, entry in entries.items() if name not in failures}
    _require_entries(entries, failures)
    probabilities = {name: entry.probabilities[np.isin(entry.numbers, numbers)] for name, entry in entries.items()}
    return Board(printable(data, 1000), test, entries, standings(probabilities, rows), failures)


def _require_entries(entries: dict[str, Entry], failures: dict[str, str]) -> None:
    if not entries:
        causes = " ".join(f"{name}: {cause}." for name, cause in failures.items())
        raise InputError(f"no entry can be scored. {printable(causes, 3000)}")
