"""The clinics that a command simulates, and how it introduces them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from clients.tasks.task import Task
from clients.us130.task import US130
from us130_app.cli.terminal import say
from us130_app.data.dataset import load
from us130_app.data.partitions import Federation, partition


@dataclass(frozen=True)
class Scenario:
    data: str | None
    test_data: str | None
    clinics: int | None
    scheme: str | None
    task: Task = US130

    def reader(self) -> Callable[[int], Federation]:
        """Reads the files once, and gives the federation for any seed."""
        dataset = load(self.data, task=self.task)
        test = load(self.test_data, task=self.task) if self.test_data else None
        return lambda seed: partition(dataset, self.clinics, self.scheme, seed=seed, test=test)


def introduce(federation: Federation) -> None:
    data = federation.describe()
    whose = " of other patients" if federation.patients_apart else ""
    say(
        f"Data: {data['source']}; {data['train_rows']:,} training rows in {data['clinics']} clinics "
        f"({data['partition']}), and {data['test_rows']:,} test rows{whose}.",
        *(f"Left out {count:,} rows: {cause}." for cause, count in data["rows_left_out"].items()),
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
