"""The levels that a run has merged under `min_cell`, and how rows get them."""

import numpy as np
import pandas as pd
from pydantic import StrictStr

from aggregators.errors import PayloadError, printable
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Schema
from clients.learners.base import Predictor
from clients.tasks.cohort import Cohort
from clients.tasks.features import Category, Number
from clients.tasks.task import Task


class Merges(Schema):
    #: By a category's column, and then by level: the level that it counts as.
    levels: dict[StrictStr, dict[StrictStr, StrictStr]] = {}
    #: The columns of the numbers that are left out, because all but a few patients have the same value.
    numbers: list[StrictStr] = []

    def __bool__(self) -> bool:
        return bool(self.levels or self.numbers)

    def require_fit(self, task: Task) -> None:
        features = {feature.column: feature for feature in task.features}
        for column, moves in self.levels.items():
            feature = features.get(column)
            if not isinstance(feature, Category) or not {*moves, *moves.values()} <= set(feature.levels):
                raise PayloadError(f"merges: {printable(column, 60)} has no such levels in the task")
        if not all(isinstance(features.get(column), Number) for column in self.numbers):
            raise PayloadError("merges: numbers must be the task's")

    def applied(self, rows: Cohort) -> Cohort:
        values = rows.values.copy()
        for place, feature in enumerate(rows.task.features):
            if isinstance(feature, Category) and (moves := self.levels.get(feature.column)):
                codes = np.array([feature.levels.index(moves.get(level, level)) for level in feature.levels])
                values[:, place] = codes[values[:, place].astype(np.intp)]
            elif feature.column in self.numbers:
                values[:, place] = np.nan
        return rows.with_values(values)

    def in_words(self, task: Task) -> list[str]:
        """A phrase for each feature that has changed.

        >>> task = Task([Category("drug", ["no", "up", "down"]), Number("visits")], "died")
        >>> Merges(levels={"drug": {"up": "no", "down": "no"}}, numbers=["visits"]).in_words(task)
        ['drug: up, down into no', 'visits: left out']
        """
        phrases = []
        for feature in task.features:
            moves = self.levels.get(feature.column, {})
            joined = [
                f"{', '.join(level for level in moves if moves[level] == target)} into {target}"
                for target in dict.fromkeys(moves.values())
            ]
            if joined or feature.column in self.numbers:
                phrases.append(f"{feature.title}: {' and '.join(joined) or 'left out'}")
        return phrases

    def noted(self, table: pd.DataFrame, task: Task) -> pd.DataFrame:
        """A table with a line for each of the task's columns, with a `note` on each line whose meaning has changed."""
        notes: list[str] = []
        for feature in task.features:
            if not isinstance(feature, Category):
                notes += ["left out under min_cell" if feature.column in self.numbers else ""] * len(feature.names)
                continue
            moves, reference = self.levels.get(feature.column, {}), feature.levels[feature.reference]
            for level in (level for level in feature.levels if level != reference):
                includes = ", ".join(other for other in moves if moves[other] == level)
                own = f"counts as {moves[level]}" if level in moves else includes and f"includes {includes}"
                notes.append(own and f"{own} under min_cell")
        lines = zip(notes, table["note"] if "note" in table else [""] * len(notes), strict=True)
        return table.assign(
            note=[f"{new}; {old}" if new.startswith("includes") and old else new or old for new, old in lines]
        )


class MergedPredictor(Predictor):
    """Takes rows as they were read, and merges their levels before it scores them."""

    predictor: Predictor
    merges: Merges

    def log_odds(self, cohort: Cohort) -> Array:
        return self.predictor.scores(self.merges.applied(cohort))


def merging(predictor: Predictor, merges: Merges | None) -> Predictor:
    return MergedPredictor.model_construct(predictor=predictor, merges=merges) if merges else predictor
