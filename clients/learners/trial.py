"""A few made-up rows that a team's model is tried on: before it trains, and when it is saved and opened again."""

from dataclasses import replace

import numpy as np

from clients.tasks.cohort import Cohort
from clients.tasks.features import Category, Feature
from clients.tasks.task import Task

TRIAL_ROWS = 7


def _values(feature: Feature, place: int) -> list[float]:
    """Each feature's values come in another order. A category's run from its first level to its last."""
    ranks = [(row * (place % 6 + 1) + place) % TRIAL_ROWS for row in range(TRIAL_ROWS)]
    if isinstance(feature, Category):
        return [rank * (len(feature.levels) - 1) // (TRIAL_ROWS - 1) for rank in ranks]
    return [feature.centre + feature.unit * rank / 3 for rank in ranks]


def trial_rows(task: Task) -> Cohort:
    """Model files hold their scores, so a change to these rows needs a new format. Nothing in them is random."""
    values = np.array([_values(feature, place) for place, feature in enumerate(task.features)], np.float32).T
    unknown, texts = np.full(TRIAL_ROWS, -1, np.int8), np.full(TRIAL_ROWS, "", object)
    return replace(
        Cohort.empty(task),
        values=values,
        auxiliary=np.zeros((TRIAL_ROWS, len(task.auxiliary)), np.float32),
        labels=unknown,
        patients=np.arange(TRIAL_ROWS),
        encounters=texts,
        sites=texts,
        tested=unknown,
    )
