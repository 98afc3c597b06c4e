"""FedCRF at a clinic. Nothing leaves it that averages fewer than 20 distinct patients."""

from typing import Any

import numpy as np

from aggregators.errors import PayloadError
from aggregators.kernels import fedcrf
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Reals, Schema
from clients.messages import checked
from clients.methods.base import Ask, BuiltIn
from clients.tasks.cohort import Cohort
from clients.tasks.task import Task


def require_centres_fit(centres: Array, task: Task) -> None:
    if centres.size and centres.shape[1:] != (len(task.column_names),):
        raise PayloadError(f"centres: must have {len(task.column_names)} columns")


class _Reply(Schema):
    centres: Reals


def read_centres(reply: dict[str, Any], task: Task) -> Array:
    centres = checked(_Reply, reply).centres
    require_centres_fit(centres, task)
    return centres


def _large_enough(features: Array, patients: Array, centres: Array) -> dict[int, Array]:
    """By centre, the rows nearest to it."""
    if not centres.size:
        return {}
    nearest = fedcrf.nearest(features, centres.astype(features.dtype))[0]
    cells = {cluster: np.flatnonzero(nearest == cluster) for cluster in range(len(centres))}
    return {cluster: rows for cluster, rows in cells.items() if len(np.unique(patients[rows])) >= fedcrf.MIN_PATIENTS}


def set_up(cohort: Cohort, seed: int, ask: Ask) -> Array:
    """Take part in the two set-up exchanges, and return the federation's centres."""
    features = cohort.design()
    centres = read_centres(ask(lambda: setup_payload(features, cohort, None, seed)), cohort.task)
    ask(lambda: setup_payload(features, cohort, centres, seed))
    return centres


def setup_payload(features: Array, cohort: Cohort, centres: Array | None, seed: int) -> dict[str, Any]:
    """The clinic's prototypes; or, once the server has sent centres, its cells."""

    def summary(rows: Array) -> dict[str, Any]:
        return {"count": len(rows), "mean": features[rows].mean(axis=0, dtype=np.float64)}

    if centres is None:
        count = np.clip(len(np.unique(cohort.patients)) // (2 * fedcrf.MIN_PATIENTS), 1, fedcrf.MAX_PROTOTYPES)
        own = fedcrf.kmeans(features, np.ones(len(features), np.float32), int(count), seed, iterations=10)
        prototypes = [summary(rows) for rows in _large_enough(features, cohort.patients, own).values()]
        return {"n_features": features.shape[1], "prototypes": prototypes}
    cells = [
        summary(rows)
        | {
            "cluster": cluster,
            "rate": float(cohort.task.target.is_high(cohort.outcomes.take(rows)).mean()),
            "variance": float(features[rows].var(axis=0, dtype=np.float64).sum()),
        }
        for cluster, rows in _large_enough(features, cohort.patients, centres).items()
    ]
    return {"n_features": features.shape[1], "cells": cells}


FEDCRF = BuiltIn("fedcrf", supplies=("prototypes", "cells"), set_up=set_up)
