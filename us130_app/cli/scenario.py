"""The clinics that a command simulates, and how it introduces them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from clients.tasks.task import Task
from clients.us130.task import US130
from us130_app.cli.terminal import say
from us130_app.data.dataset import load
from us130_app.data.folds import check_folds
from us130_app.data.partitions import Federation, partition
from us130_app.report.verdicts import counted


@dataclass(frozen=True)
class Scenario:
    data: str | None
    test_data: str | None
    clinics: int | None
    scheme: str | None
    task: Task = US130
    folds: int | None = None

    def __post_init__(self) -> None:
        if self.folds is not None:
            check_folds(self.folds)  # before the data is read

    def reader(self) -> Callable[[int], Federation]:
        """Reads the files once, and gives the federation for any seed."""
        dataset = load(self.data, task=self.task)
        test = load(self.test_data, task=self.task) if self.test_data else None
        return lambda seed: partition(dataset, self.clinics, self.scheme, seed=seed, test=test, folds=self.folds)


def introduce(federation: Federation) -> None:
    data = federation.describe()
    whose = " of other patients" if federation.patients_apart else ""
    folds = f" and {data['folds']} folds" if data["folds"] else ""
    tested = f", and {data['test_rows']:,} test rows{whose}" if data["test_rows"] else ""
    say(
        f"Data: {data['source']}; {data['train_rows']:,} training rows in {counted(data['clinics'], 'clinic')} "
        f"({data['partition']}){folds}{tested}.",
        *(f"Left out {counted(count, 'row')}: {cause}." for cause, count in data["rows_left_out"].items()),
        *(f"Left out a file. {item['cause']}" for item in data["unreadable"]),
        *data["notes"],
    )
    if data["real_clinics"]:
        say(f"The clinics are real: the sites in the column {data['site_column']}.")
    if data["source"] == "synthetic" and data["task"]["credit"]:
        say("For the real data set, add --data uci.")


def name_the_faulty(attacks: Iterable[str], clinics: Iterable[str]) -> None:
    kinds = ", ".join(dict.fromkeys(attacks))
    say(f"Faulty on purpose ({kinds}): {', '.join(clinics)}. The local and pooled models have no fault.")
