"""What stays in the clinic under `secure` or `epsilon`: words that may quote a row, and figures that give counts back.

`protection` is the name of the hyperparameter or the policy's key that asks for this, and None in a plain run.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aggregators.coordinator import coordinator
from aggregators.errors import own_line, printable
from aggregators.sdk import secure_count
from clients.errors import InputError, RunError
from clients.privacy.policy import PolicyError
from clients.tasks.cohort import Cohort
from us130_app.evidence.findings import Drivers

#: The protection that a policy alone can ask for.
NO_ROWS = "upload_rows = false"
#: Of a clinic's own figures.
DECIMALS = 2
#: Importances are changes in risk, mostly under 0.01.
_IMPORTANCE_DECIMALS = 3
FEW_ROWS = "Importances are measured on this clinic's rows, and these are under 100."


def may_quote_rows(error: BaseException, training: bool) -> bool:
    """Whether an error's text may hold something of the rows. `training` says whether a learner has had them yet.

    Our own RunErrors speak of the exchanges. Our InputErrors speak of settings at first, but once training has
    begun they may repeat a number from a payload, or the text of a team's own error.
    """
    if isinstance(error, RunError | PolicyError):
        return bool(own_line(error))
    return training or not isinstance(error, InputError)


def without_text(error: BaseException, protection: str | None) -> str:
    return (
        f"{type(error).__name__}{own_line(error)}; under {protection}, its text stays in the clinic. "
        "To see it, run `us130 run --data FILE` there with the same settings"
    )


@contextmanager
def file_errors(file: Path, protection: str | None, command: str) -> Iterator[None]:
    """Replaces any error about a file with one that quotes nothing. `command` is the one that shows the reason."""
    try:
        yield
    except Exception as error:
        if not protection:
            raise
        kind = "" if isinstance(error, InputError) else f" ({type(error).__name__}{own_line(error)})"
        raise InputError(
            f"{printable(file.name)} cannot be used{kind}. The reason may quote a cell, so under {protection} it is "
            f"not uploaded; to see it, run `us130 {command}` on the file in the clinic"
        ) from None


@contextmanager
def unlogged_rounds(protection: str | None) -> Iterator[None]:
    """For a clinic that trains alone. Its payloads are not masked then, and a failed round's log may quote them."""

    def keep(record: logging.LogRecord) -> bool:
        return not protection

    coordinator.logger.addFilter(keep)
    try:
        yield
    finally:
        coordinator.logger.removeFilter(keep)


def notes(on_the_file: list[str], protection: str, command: str) -> list[str]:
    """In place of the reader's notes, which can show that a clinic has some rare value."""
    if not on_the_file:
        return []
    return [
        f"There are notes on this clinic's file. They may tell of single rows, so under {protection} they are not "
        f"uploaded; to see them, run `us130 {command}` on the file in the clinic."
    ]


def rounded(drivers: Drivers, rows: Cohort) -> Drivers:
    """With the importances, which were measured on `rows`, rounded; or without them, if the rows are few."""
    lines = [line | {"importance": round(line["importance"], _IMPORTANCE_DECIMALS)} for line in drivers["importance"]]
    lines.sort(key=lambda line: (-line["importance"], line["feature"]))  # the exact order would tell more
    return {**drivers, "importance": lines if secure_count(len(rows)) else []}
