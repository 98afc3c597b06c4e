"""What tuning gives: each setting's figures, the best setting, a plot, and the folder that holds them."""

from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from clients.run.settings import SETTINGS
from clients.storage import csv_text, replace_files
from us130_app.report import tuning as words
from us130_app.report.answer import SYNTHETIC_NOTICE
from us130_app.report.sheets import replaceable
from us130_app.report.tuning import Trial
from us130_app.simulation.grid import ROUNDS, Grid

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLE_FILE, PLOT_FILE = "tuning.csv", "tuning.svg"
_VERDICT = ["difference", "low", "high", "verdict"]
_PLOT_MARK = "<!-- us130 tune -->"
#: How each file begins, which tells it from someone's own file of that name.
OPENINGS = {
    TABLE_FILE: rf"[^\r\n]*,{','.join(_VERDICT)},[\w,]+,note".encode(),
    PLOT_FILE: rf"<\?xml.*{_PLOT_MARK}".encode(),
}
_QUESTION = "Which setting is best?"


@dataclass(frozen=True, repr=False, eq=False)
class Tuning:
    """What `us130_app.tune` returns."""

    grid: Grid
    #: One for each setting, in the order listed.
    trials: list[Trial]
    rows: int
    synthetic: bool
    #: A warning for each feature that may give the outcome away.
    leaks: list[str]

    @property
    def best(self) -> dict[str, Any]:
        """The options of the setting with the highest leading figure, fixed ones included, for `simulate(options=...)`.

        The rounds are no option, so if they were tuned, take `arguments`.
        """
        values = words.best_of(self.trials).values
        return self.grid.spec.options | {name: value for name, value in values.items() if name != ROUNDS}

    @property
    def arguments(self) -> dict[str, Any]:
        """The whole best run, with its rounds: `simulate(clinics, **tuning.arguments)` trains it."""
        spec = self.grid.spec
        settings = spec.settings | {ROUNDS: words.best_of(self.trials).values.get(ROUNDS, spec.rounds)}
        chosen = {name: value for name, value in settings.items() if value != SETTINGS[name].default}
        return {"model": spec.model, "aggregator": spec.aggregator, "options": self.best, **chosen}

    def table(self) -> pd.DataFrame:
        """A line for each setting, with a column for each option of the grid, and the out-of-fold figures.

        `difference` is its leading figure, such as AUROC, less the best one, and `low` and `high` are the ends of the
        paired 95% interval. `verdict` is best, tie, worse or failed. `note` says why it failed, or what went amiss in
        one of its runs.
        """
        best, lines = words.best_of(self.trials), []
        lead, *others = (figure.name for figure in best.terms.figures)
        columns = [lead, *_VERDICT, *others, "note"]
        for trial in self.trials:
            gap = trial.versus_best
            ends = (gap["value"], gap["low"], gap["high"]) if gap else (np.nan,) * 3
            note = trial.failure or trial.note
            lines.append([trial.lead, *ends, words.verdict(trial, best), *map(trial.figure, others), note])
        options = {
            # A team may have an option called `low`, as one of the figures is.
            f"option {name}" if name in (*columns, "data") else name: _column(name, self.trials)
            for name in self.grid.listed
        }
        return pd.DataFrame(options).join(pd.DataFrame(lines, columns=columns))

    def plot(self) -> "Figure":
        """Each setting's distance from the best, with its interval."""
        from us130_app.report.tuning_plot import draw

        plan = self.grid.first_plan
        warnings = [
            text for text, holds in (("synthetic data", self.synthetic), ("possible leak", self.leaks)) if holds
        ]
        heading = ", ".join([f"{plan.model.name} ({plan.aggregator_name})", *warnings])
        return draw(self.trials, self.grid.varied, heading)

    def answer(self) -> str:
        return f"{_QUESTION} {words.which_is_best(self.trials, self.grid.varied)}"

    def remarks(self) -> list[str]:
        """What a reader of the table must know."""
        return [
            *words.troubles(self.trials, self.grid.varied),
            *words.edges(self.trials, self.grid.listed),
            *words.caveats(self.trials, self.rows, self.grid.folds),
            *self.leaks,
            *([SYNTHETIC_NOTICE] if self.synthetic else []),
        ]

    def _shown(self) -> pd.DataFrame:
        table = self.table().drop(columns="note")
        # An option's values are shown as they were typed. Rounding could make two of them look the same.
        for column, name in zip(table.columns, self.grid.listed, strict=False):
            table[column] = [str(trial.values.get(name, "-")) for trial in self.trials]
        return table.round(4)

    def __repr__(self) -> str:
        return "\n".join([self.answer(), self._shown().to_string(na_rep="-", index=False), *self.remarks()])

    def _repr_html_(self) -> str:
        notes = "".join(f"<div>{escape(line)}</div>" for line in self.remarks())
        return f"<b>{escape(self.answer())}</b>{self._shown().to_html(na_rep='-', index=False)}{notes}"

    def save(self, folder: str | Path) -> Path:
        """Writes tuning.csv and tuning.svg, in place of earlier ones there. Returns the first."""
        from us130_app.report.plots import saved

        out, table = Path(folder), self.table().assign(**({"data": "synthetic data"} if self.synthetic else {}))
        picture = saved(self.plot(), "svg").decode().replace("?>", f"?>{_PLOT_MARK}", 1)
        replace_files(out, {TABLE_FILE: csv_text(table), PLOT_FILE: picture}, lambda: replaceable(out, OPENINGS, None))
        return out / TABLE_FILE


def _column(name: str, trials: list[Trial]) -> pd.Series:
    """pandas would turn whole numbers into floats beside a gap, and then they are no longer valid options."""
    values = [trial.values.get(name, np.nan) for trial in trials]
    return pd.Series(values, dtype=None if all(name in trial.values for trial in trials) else object)
