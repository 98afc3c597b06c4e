"""The patients that an organizer keeps out of the teams' files."""

import os
from pathlib import Path

import numpy as np

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tasks.cohort import Cohort, held_out
from us130_app.data.partitions import reference_rows


def holdout_rows(cohort: Cohort) -> Array:
    """Whole patients: those that the table marks for testing, else a fifth. They do not depend on the seed.

    The fifth is the reference split where the ids allow it. A team's run then holds out `held_out(patients, 0.2)`
    of what is left, so any other fifth must leave those patients to the teams.
    """
    patients = cohort.patients
    if (marked := cohort.tested == 1).any():
        rows: Array = marked | (np.isin(patients, patients[marked]) & (patients >= 0))
    elif (fifth := reference_rows(patients)) is not None:
        rows = fifth
    else:
        rows = held_out(patients, 0.4) & ~held_out(patients, 0.2) & (patients >= 0)
    target = cohort.task.target
    if rows.all() or not target.varies(cohort.outcomes.take(rows & ~target.unknown(cohort.labels))):
        raise InputError(
            f"the held-out rows need {target.terms.variety}, and some rows must be left to train; give more data"
        )
    return rows


def require_free(holdout: Path, out: Path) -> None:
    if holdout.suffix.lower() != ".csv":
        raise InputError(f"{printable(holdout)}: the held-out rows are written as CSV; end --holdout's name in .csv")
    if holdout.resolve().is_relative_to(out.resolve()):
        raise InputError("--holdout lies in --out, where the teams would get it as one more clinic; put it elsewhere")
    if os.path.lexists(holdout):
        raise InputError(f"{printable(holdout)} exists already; remove it, or choose another --holdout")
