"""The cohort table of a federation, from one exchange of sums."""

from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from clients.errors import RunError
from clients.privacy.settings import Privacy
from clients.run.session import Session
from clients.tasks.cohort import Cohort
from clients.tasks.features import Category
from us130_app.data.partitions import Federation
from us130_app.evidence.suppression import SMALL
from us130_app.report.cohort import tabulate
from us130_app.runtime.local import run_local

#: A secure sum has far more room below 1 than above it. A power of two moves the squares there without rounding.
_SHRINK = 2.0**-30


def _sums(rows: Cohort) -> dict[str, Array]:
    """What `tabulate` takes, for one clinic."""
    counts, moments = [np.bincount(rows.labels, minlength=2)], np.zeros((len(rows.task.features), 2))
    unusual = np.zeros(len(moments), int)
    for place, (feature, values) in enumerate(zip(rows.task.features, rows.values.T, strict=True)):
        if isinstance(feature, Category):
            counts.append(np.bincount(values.astype(int), minlength=len(feature.levels)))
        else:
            scaled = (values[~np.isnan(values)].astype(float) - feature.centre) / feature.unit
            counts.append(np.array([len(scaled), len(values) - len(scaled)]))
            moments[place] = scaled.sum(), scaled @ scaled
            commonest = np.unique(scaled, return_counts=True)[1].max(initial=0)
            unusual[place] = min(len(scaled) - commonest, SMALL)
    repeats = np.unique(rows.patients, return_counts=True)[1]
    patients = np.array([len(repeats), repeats @ repeats])
    return {"patients": patients, "counts": np.concatenate(counts), "moments": moments, "unusual": unusual}


def cohort_table(federation: Federation, secure: bool = False) -> dict[str, Any]:
    """The clinics' training rows, described as plain JSON values. With `secure`, there is only the overall column."""

    def take_part(session: Session, rows: Cohort) -> tuple[dict[str, Array], dict[str, Array] | None]:
        """The total, and what the coordinator could read of this clinic."""
        own = _sums(rows)
        reply = session.send("sum", {"sums": own | {"moments": own["moments"] * _SHRINK}})
        if not reply.accepted:
            raise RunError(f"its sums were set aside: {reply.rejection}")
        return reply["sums"] | {"moments": reply["sums"]["moments"] / _SHRINK}, None if secure else own

    clinics = federation.readable
    results = run_local(take_part, clinics, secure=secure)
    if absent := [name for name in clinics if name not in results]:
        raise RunError(f"{absent[0]} could not add its sums; check the centre and the unit of each number in the task")
    total = next(iter(results.values()))[0]
    shown = {name: own for name in clinics if (own := results[name][1])}
    return tabulate(federation.dataset.task, total, shown) | {"secure": secure}


def cohort_for_report(federation: Federation, privacy: Privacy) -> dict[str, Any] | None:
    """The same table for a report. The sums are added in place, so that no exchange can fail a finished run.

    It shows no more than the run does: under `epsilon` there is none, since its counts have no noise.
    """
    if privacy.epsilon is not None:
        return None
    own = {name: _sums(rows) for name, rows in federation.readable.items()}
    total = {name: np.sum([one[name] for one in own.values()], axis=0) for name in next(iter(own.values()))}
    return tabulate(federation.dataset.task, total, {} if privacy.secure else own) | {"secure": privacy.secure}
