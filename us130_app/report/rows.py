"""What sentences call the rows that a run is judged on. Under folds, those are no test rows."""

from typing import NamedTuple

from us130_app.evidence.analysis import enough
from us130_app.evidence.findings import RunLog

NARROW = "Out-of-fold intervals are somewhat narrow, because they resample patients and leave out the luck of training."


class RowWords(NamedTuple):
    row: str
    rows: str
    patients: str
    all_rows: str
    #: For a plot's axis.
    auroc: str

    @property
    def enough(self) -> str:
        return enough(self.rows)

    @property
    def no_verdict(self) -> str:
        return f"there are too few {self.rows} to judge the models by: {self.enough}"


TEST = RowWords("test row", "test rows", "test patients", "all test rows", "AUROC on test rows")
OUT_OF_FOLD = RowWords("row", "rows", "patients", "all training rows (out of fold)", "AUROC out of fold")


def folds_of(run: RunLog) -> int | None:
    """How many folds the run is judged on; None if it is judged on test rows."""
    folds: int | None = run.get("data", {}).get("folds")
    return folds


def judged_on(run: RunLog) -> RowWords:
    return OUT_OF_FOLD if folds_of(run) else TEST
