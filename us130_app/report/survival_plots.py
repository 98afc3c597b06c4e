"""The plots of a cohort's Kaplan-Meier curves."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from matplotlib import colormaps
from matplotlib.ticker import PercentFormatter

from aggregators.errors import printable
from us130_app.report.plots import picture

Json = dict[str, Any]
#: More lines than colours could not be told apart.
_MOST_LINES = 10


def _paint(found: Json, lines: Mapping[str, list[float]], axes: Any) -> None:
    colours = iter(colormaps["tab10"](range(_MOST_LINES)))
    for place, (name, shares) in enumerate(lines.items()):
        if not place:
            style = {"color": "black", "linewidth": 2, "label": name, "zorder": 3}
        elif len(lines) - 1 <= _MOST_LINES:
            style = {"color": next(colours), "linewidth": 1.2, "label": printable(name, 32)}
        else:
            style = {"color": "#9db7d0", "linewidth": 0.7, "label": f"each of {len(lines) - 1}" if place == 1 else None}
        axes.plot([0, *found["times"][: len(shares)]], [1, *shares], marker=".", markersize=3, **style)
    axes.set(xlabel=printable(found["time"], 60), ylabel="share without an event", xlim=(0, None), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def pictures(found: Json, synthetic: bool) -> list[tuple[str, str | None, list[str]]]:
    """For each panel: its title, its image if the overall curve can be shown, and the lines that are left out."""
    panels = []
    for title, lines in found["panels"].items():
        shown = {name: shares for name, shares in lines.items() if shares}
        paint = partial(_paint, found, shown)
        image = picture(paint, "synthetic data" * synthetic) if next(iter(lines.values())) else None
        panels.append((title, image, [name for name in lines if name not in shown]))
    return panels
