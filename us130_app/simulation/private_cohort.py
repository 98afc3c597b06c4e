"""The cohort table under `epsilon`, from one noisy histogram.

Each patient is counted once, by their first row, in one cell of the outcome and one of each feature. That bounds a
patient's part, which a mean's sum would not be.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from clients.errors import RunError
from clients.privacy.clipping import Clipped
from clients.privacy.noise import Ledger, decoded
from clients.privacy.settings import SUM, Privacy
from clients.run.session import Session
from clients.tasks.cohort import Cohort
from clients.tasks.features import MISSING, Category, Number
from clients.tasks.task import Task
from us130_app.data.partitions import Federation
from us130_app.evidence.quartiles import bins_of, grid, noisy_quartiles, rank_error
from us130_app.report.cohort import OVERALL, RECORDED
from us130_app.runtime.local import run_local

#: Noise alone reaches so many of its deviations in about one count in 700.
_CLEAR = 3


def histograms(rows: Cohort) -> list[Array]:
    """Of the outcome, and then of each feature. A number's first cell is for patients without a value."""
    first = rows.take(np.unique(rows.patients, return_index=True)[1])
    counts = [np.bincount(first.labels, minlength=2)]
    for feature, values in zip(rows.task.features, first.values.T, strict=True):
        if isinstance(feature, Category):
            counts.append(np.bincount(values.astype(int), minlength=len(feature.levels)))
        elif isinstance(feature, Number):
            points = grid(feature, coarse=True)
            cells = np.where(np.isnan(values), 0, 1 + bins_of(values, points))
            counts.append(np.bincount(cells, minlength=1 + len(points)))
    return counts


def clipped(rows: Cohort) -> Clipped:
    counts = histograms(rows)
    return Clipped(np.concatenate(counts).astype(float), math.sqrt(len(counts)))


def private_table(federation: Federation, privacy: Privacy) -> dict[str, Any]:
    """In the form of `cohort_table`, with the overall column alone. It spends the whole budget."""

    def take_part(session: Session, rows: Cohort) -> Array:
        sharers = session.clients - privacy.colluders if privacy.secure else 1
        noisy = Ledger(privacy.rho).release("cohort", clipped(rows), Fraction(1), sharers)
        reply = session.send(SUM, {"sums": {"cohort": noisy}})
        if not reply.accepted:
            raise RunError(f"its sums were set aside: {reply.rejection}")
        return np.asarray(reply["sums"]["cohort"])

    clinics, task = federation.readable, federation.dataset.task
    results = run_local(take_part, clinics, secure=privacy.secure, colluders=privacy.colluders)
    if absent := [name for name in clinics if name not in results]:  # the total would lack its share of the noise
        raise RunError(f"{absent[0]} could not add its sums, so there is no table")
    empty = Cohort.empty(task)
    bound, ends = clipped(empty).bound, np.cumsum([len(counts) for counts in histograms(empty)])
    totals = np.split(decoded(next(iter(results.values())), bound), ends[:-1])
    budget = {"secure": privacy.secure, "epsilon": privacy.epsilon, "delta": privacy.delta}
    return _tabulate(task, totals, bound * privacy.deviation(len(clinics))) | budget


def _tabulate(task: Task, totals: list[Array], deviation: float) -> dict[str, Any]:
    """This function is given no row. `deviation` is of the noise in each of the `totals`."""
    # Every histogram adds up to the patients. One with fewer cells has less noise, and so counts for more.
    patients = float(np.average([one.sum() for one in totals], weights=[1 / len(one) for one in totals]))
    shown, rank_errors = max(round(patients), 0), []

    def levels(names: list[str], counts: Array) -> list[dict[str, Any]]:
        clear = [count >= _CLEAR * deviation and shown > 0 for count in counts]
        lines = zip(names, counts, clear, strict=True)
        return [{"level": name, "counts": [min(round(count), shown) if ok else None]} for name, count, ok in lines]

    variables: list[dict[str, Any]] = [
        {"title": task.words.question, "column": task.outcome, "levels": levels(["no", "yes"], totals[0])}
    ]
    for feature, counts in zip(task.features, totals[1:], strict=True):
        variables.append({"title": feature.title, "column": feature.column})
        if isinstance(feature, Category):
            variables[-1]["levels"] = levels(list(feature.levels), counts)
        elif isinstance(feature, Number):
            recorded = patients - counts[0]
            variables[-1]["levels"] = levels([RECORDED, MISSING], np.array([recorded, counts[0]]))
            variables[-1]["quartiles"] = [noisy_quartiles(counts[1:], grid(feature, coarse=True), recorded, deviation)]
            rank_errors += [rank_error(len(counts) - 1, recorded, deviation)] if variables[-1]["quartiles"][0] else []
    unit, margin = "patient" if task.patient else task.words.row, math.ceil(1.96 * deviation)
    summary = [f"Every figure has noise, by which about 1 count in 20 is off by more than {margin:,} {unit}s."]
    if rank_errors:
        ranks = math.ceil(100 * 1.96 * max(rank_errors))
        summary.append(f"Medians and quartiles are rounded, and noise may move them by {ranks} in 100 ranks.")
    if task.patient:
        summary.append("Each patient counts once at a clinic, by their first row.")
    return {
        "columns": [OVERALL],
        "row": unit,
        "rows": [shown],
        "patients": [shown],
        "knows_patients": task.patient is not None,
        "small": math.ceil(_CLEAR * deviation),
        "margin": margin,
        "variables": [variable | {"difference": None} for variable in variables],
        "summary": " ".join(summary),
    }
