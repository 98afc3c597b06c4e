"""Which plots there are, when one is worth showing, and how it is drawn and saved."""

import base64
import io
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from aggregators.errors import printable
from clients.errors import InputError
from us130_app.report import charts, overview
from us130_app.report.findings import Drivers, Findings
from us130_app.report.odds_ratios import clearest
from us130_app.report.verdicts import gains, title

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.fonttype": "none",  # text stays text, in any script, and can be edited on a slide
    "svg.hashsalt": "us130",
    "text.parse_math": False,  # a clinic's name is text, whatever dollar signs it holds
}
_DRAWING = threading.RLock()  # matplotlib's settings are global


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Shows itself in a notebook, without pyplot."""
        return saved(self, "png")


@dataclass(frozen=True)
class _Plot:
    draw: Callable[[Any, Sequence[Findings]], None]
    #: Whether a run has anything to show in it.
    is_possible: Callable[[Findings], Any]
    #: Whether it says more than one sentence would. Only then is it in the report.
    is_telling: Callable[[Sequence[Findings]], Any] = lambda runs: True
    inches: tuple[float, float] = (4.0, 3.0)


def _of_one(chart: Callable[[Any, Findings], None]) -> Callable[[Any, Sequence[Findings]], None]:
    return lambda axes, runs: chart(axes, runs[0])


def _points(run: Findings) -> int:
    return sum(point["auroc"] is not None for point in run["course"])


def _judged_clinics(run: Findings) -> int:
    return sum(one["federated"]["intervals"]["observed_expected"] is not None for one in run["by_clinic"].values())


def _has_bands(run: Findings) -> bool:
    return len(run["calibration"]["federated"]) > 1


_LEAD = (5.0, 3.9)
PLOTS = {
    "models": _Plot(
        overview.models,
        lambda run: run["auroc"]["federated"],
        lambda runs: sum(len(run["auroc"]) for run in runs) > 2,
        _LEAD,
    ),
    "gain": _Plot(
        overview.gain, gains, lambda runs: sum(bool(one) for run in runs for one in gains(run).values()) > 1, _LEAD
    ),
    "adapted": _Plot(_of_one(charts.adapted), _judged_clinics, lambda runs: _judged_clinics(runs[0]) > 1),
    "roc": _Plot(_of_one(charts.roc), lambda run: run["auroc"]["federated"]),
    "calibration": _Plot(_of_one(charts.calibration), _has_bands),
    "decision": _Plot(_of_one(charts.decision), _has_bands),
    "recall": _Plot(_of_one(charts.recall), lambda run: not all(group["suppressed"] for group in run["groups"])),
    "drivers": _Plot(_of_one(charts.drivers), lambda run: any(line["importance"] for line in run["importance"])),
    "course": _Plot(_of_one(charts.course), _points, lambda runs: not charts.steady_course(runs[0])),
    "weights": _Plot(
        _of_one(charts.weights), lambda run: run["weights"], lambda runs: not charts.steady_weights(runs[0])
    ),
}


def clearest_odds_ratios(run: Drivers, count: int = charts.SHOWN) -> list[dict[str, Any]]:
    return clearest(run["odds_ratios"], count)


def _heading(kind: str, runs: Sequence[Findings]) -> str:
    """A plot may travel alone, so it carries the warnings of its page."""
    parts = [title(runs[0])] if len(runs) == 1 else []
    if runs[0]["data"]["synthetic"]:
        parts.append("synthetic data")
    if runs[0]["leak"]:
        parts.append("possible leak")
    heading = ", ".join(parts) if sum(map(len, parts)) < 48 else "\n".join([parts[0], ", ".join(parts[1:])]).strip()
    if runs[0]["too_few_rows"] and kind != "weights":
        heading += "\ntoo few test rows to judge by"
    return heading


def draw(kind: str, runs: Sequence[Findings]) -> Figure:
    """`models` and `gain` show all the runs; the other kinds are given one."""
    if kind not in PLOTS:
        raise InputError(f"there is no plot '{printable(kind, 40)}'; choose from {', '.join(PLOTS)}")
    plot = PLOTS[kind]
    if not any(map(plot.is_possible, runs)):
        raise InputError(
            f"this run has nothing to show for '{kind}': its rule has no weights, or it lacks baselines or rows"
        )
    with _DRAWING, matplotlib.rc_context(_STYLE):
        figure = _Figure(figsize=plot.inches, dpi=130, layout="constrained")
        if heading := _heading(kind, runs):
            figure.suptitle(heading, fontsize=10)
        plot.draw(figure.subplots(), runs)
    return figure


def saved(figure: Figure, suffix: str, dpi: int = 130) -> bytes:
    file = io.BytesIO()
    with _DRAWING, matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a clinic's name may be in any script
        figure.savefig(file, format=suffix, dpi=dpi, metadata={"Date": None} if suffix == "svg" else None)
    return file.getvalue()


def is_shown(kind: str, runs: Sequence[Findings]) -> bool:
    """Every plot but the weights rests on the test rows, and needs enough."""
    if runs[0]["too_few_rows"] and kind != "weights":
        return False
    return any(map(PLOTS[kind].is_possible, runs)) and bool(PLOTS[kind].is_telling(runs))


def as_data_uri(kind: str, runs: Sequence[Findings]) -> str | None:
    if not is_shown(kind, runs):
        return None
    return "data:image/svg+xml;base64," + base64.b64encode(saved(draw(kind, runs), "svg")).decode()


def save_all(runs: Sequence[Findings], folder: Path, suffix: str) -> list[Path]:
    if suffix not in ("png", "svg", "pdf"):
        raise InputError(f"plots cannot be saved as '{printable(suffix, 20)}'; choose png, svg or pdf")
    files = {kind: folder / f"{kind}.{suffix}" for kind in PLOTS if is_shown(kind, runs)}
    folder.mkdir(parents=True, exist_ok=True)
    for kind, file in files.items():
        file.write_bytes(saved(draw(kind, runs), suffix, dpi=300))
    return list(files.values())
