"""The cohort table of a federation, from one exchange of sums."""

from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from aggregators.sums.levels import RareLevelsAggregator
from clients.errors import InputError, RunError
from clients.messages import Reply
from clients.model.merges import Merges
from clients.privacy.cells import runs_of
from clients.privacy.levels import RARE_LEVELS, levels_payload, merges_from
from clients.privacy.settings import MIN_CELL, Privacy
from clients.run.session import Session
from clients.tasks.cohort import Cohort
from clients.tasks.features import Category, Number
from us130_app.data.partitions import Federation
from us130_app.evidence.quartiles import bins_of, grid
from us130_app.evidence.suppression import SMALL
from us130_app.report.cohort import outcome_as_number, tabulate
from us130_app.runtime.local import run_local

#: A secure sum has far more room below 1 than above it. A power of two moves the squares there without rounding.
_SHRINK = 2.0**-30


def _histogram(feature: Number, values: Array, patients: Array, min_cell: int) -> Array:
    """Under `min_cell`, the rows of thin bins are joined, and counted in their middle one."""
    recorded, points = ~np.isnan(values), grid(feature)
    bins = bins_of(values[recorded], points)
    if min_cell and len(np.unique(patients[recorded])) < min_cell:
        bins = bins[:0]
    elif min_cell:
        for run in runs_of(bins, patients[recorded], min_cell):
            bins[run] = bins[run[len(run) // 2]]
    return np.bincount(bins, minlength=len(points)).astype(np.int32)


def _life_tables(rows: Cohort) -> dict[str, Array]:
    """Of all rows, and then of each of the task's groups; none if its outcome has no curves."""
    if not (everyone := rows.task.target.life_table(rows.outcomes)):
        return {}
    groups = (rows.task.target.life_table(rows.outcomes.take(one)) for one in rows.groups(occurring=False).values())
    return {"life tables": np.array([found[1] for found in (everyone, *groups) if found])}


def _sums(rows: Cohort, min_cell: int) -> dict[str, Array]:
    """What `tabulate` takes, for one clinic."""
    variables, outcome = list(zip(rows.task.features, rows.values.T, strict=True)), outcome_as_number(rows.task)
    variables[:0] = [(outcome, rows.labels)] if outcome else []
    counts = [np.array([len(rows), 0]) if outcome else np.bincount(rows.labels, minlength=2)]
    moments = np.zeros((len(variables), 2))
    unusual, histograms = np.zeros(len(moments), int), {}
    for place, (feature, values) in enumerate(variables):
        if isinstance(feature, Category):
            counts.append(np.bincount(values.astype(int), minlength=len(feature.levels)))
        else:
            scaled = (values[~np.isnan(values)].astype(float) - feature.centre) / feature.unit
            counts.append(np.array([len(scaled), len(values) - len(scaled)]))
            moments[place] = scaled.sum(), scaled @ scaled
            commonest = np.unique(scaled, return_counts=True)[1].max(initial=0)
            unusual[place] = min(len(scaled) - commonest, max(SMALL, min_cell))
        if isinstance(feature, Number):
            histograms[f"histogram {place}"] = _histogram(feature, values, rows.patients, min_cell)
    repeats = np.unique(rows.patients, return_counts=True)[1]
    patients = np.array([len(repeats), repeats @ repeats])
    return {
        "patients": patients,
        "counts": np.concatenate(counts),
        "moments": moments,
        "unusual": unusual,
        "clinics": np.array(1),
        **histograms,
        **_life_tables(rows),
    }


def cohort_table(federation: Federation, secure: bool = False, min_cell: int = 0) -> dict[str, Any]:
    """The clinics' training rows, described as plain JSON values. With `secure`, there is only the overall column."""
    clinics, task = federation.readable, federation.dataset.task

    def take_part(session: Session, rows: Cohort) -> tuple[dict[str, Array], dict[str, Array] | None, Merges]:
        """The total, what the coordinator could read of this clinic, and the levels that were merged."""
        merges = Merges()
        if min_cell:
            counts = levels_payload(rows, min_cell, _coordinates(federation, rows))
            merges = merges_from(session.send(RARE_LEVELS, counts), task, min_cell)
        own = _sums(merges.applied(rows), min_cell)
        reply = session.send("sum", {"sums": own | {"moments": own["moments"] * _SHRINK}})
        if not reply.accepted:
            raise RunError(f"its sums were set aside: {reply.rejection}")
        return reply["sums"] | {"moments": reply["sums"]["moments"] / _SHRINK}, None if secure else own, merges

    if small := [name for name, rows in clinics.items() if min_cell and rows.patient_count < min_cell]:
        raise InputError(f"min_cell is {min_cell}, but {small[0]} has fewer patients; leave that clinic out")
    results = run_local(take_part, clinics, {RARE_LEVELS: RareLevelsAggregator()}, secure=secure)
    if absent := [name for name in clinics if name not in results]:
        raise RunError(f"{absent[0]} could not add its sums; check the centre and the unit of each number in the task")
    total, _, merges = next(iter(results.values()))
    shown = {name: own for name in clinics if (own := results[name][1])}
    return tabulate(task, total, shown, merges, min_cell) | {"secure": secure}


def _coordinates(federation: Federation, rows: Cohort) -> bool:
    """In a simulation the first clinic does, unless it is the only one."""
    return len(federation.readable) > 1 and rows is next(iter(federation.readable.values()))


def cohort_for_report(federation: Federation, privacy: Privacy) -> dict[str, Any] | None:
    """The same table for a report. The sums are added in place, so that no exchange can fail a finished run.

    It shows no more than the run does: under `epsilon` there is none, since a table needs a budget of its own.
    """
    if privacy.epsilon is not None:
        return None
    clinics, task, min_cell, merges = federation.readable, federation.dataset.task, privacy.smallest_cell, Merges()
    if min_cell:
        counts = [levels_payload(rows, min_cell, _coordinates(federation, rows)) for rows in clinics.values()]
        reply = Reply(RareLevelsAggregator().aggregate(counts), options={MIN_CELL: min_cell})
        merges = merges_from(reply, task, min_cell)
    own = {name: _sums(merges.applied(rows), min_cell) for name, rows in clinics.items()}
    total = {name: np.sum([one[name] for one in own.values()], axis=0) for name in next(iter(own.values()))}
    return tabulate(task, total, {} if privacy.secure else own, merges, min_cell) | {"secure": privacy.secure}
