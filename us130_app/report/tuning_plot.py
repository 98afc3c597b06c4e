"""The plot of the settings that were tried."""

from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from us130_app.report.charts import LINES, draw_interval, name_rows
from us130_app.report.plots import _DRAWING, _STYLE, _Figure
from us130_app.report.tuning import BEST, FAILED, Trial, best_of, finished, verdict
from us130_app.report.verdicts import WORSE

#: Of more settings than this, the best are shown.
_MAX_SHOWN = 24


def _draw_row(axes: Any, row: int, trial: Trial, kind: str) -> None:
    if kind != FAILED:
        colour = LINES["pooled" if kind == WORSE else "federated"]["color"]
        gap = trial.versus_best or {"value": 0.0, "low": 0.0, "high": 0.0}
        draw_interval(axes, gap, row, colour, "D" if kind == BEST else "o", filled=kind != WORSE)
    text, weight = FAILED if kind == FAILED else f"{trial.lead:.4f}  {kind}", "bold" if kind == BEST else "normal"
    axes.text(1.02, row, text, transform=axes.get_yaxis_transform(), va="center", fontweight=weight)


def draw(trials: Sequence[Trial], names: Sequence[str], heading: str) -> Figure:
    """A row for each setting, labelled by the options in `names`, with its distance from the best."""
    best, shown, some = best_of(trials), list(trials), ""
    if len(trials) > _MAX_SHOWN:
        shown = sorted(finished(trials), key=lambda trial: -trial.lead)[:_MAX_SHOWN]
        some = f"\n(the best {len(shown)} of {len(trials):,} settings)"
    labels = [trial.label(names) for trial in shown]
    inches = (4.6 + 0.075 * max(map(len, labels)), 1.3 + 0.24 * len(shown))
    with _DRAWING, matplotlib.rc_context(_STYLE):
        figure = _Figure(figsize=inches, dpi=130, layout="constrained")
        figure.suptitle(heading, fontsize=10)
        axes = figure.subplots()
        name_rows(axes, labels)
        axes.set_yticklabels(labels)  # in full, since two may differ only at their ends
        axes.axvline(0, color="#9aa7b7", linewidth=0.8)
        for row, trial in enumerate(shown):
            _draw_row(axes, row, trial, verdict(trial, best))
        axes.locator_params(axis="x", nbins=5)
        axes.set_xlabel(f"out-of-fold {best.terms.lead.title} less the best one,\nwith its paired 95% interval{some}")
    return figure
