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

import aggregators
from aggregators.errors import printable
from clients.errors import InputError
from us130_app.evidence.findings import Drivers, Findings, target_of, terms_of
from us130_app.report import charts, overview
from us130_app.report.odds_ratios import clearest, effects_of
from us130_app.report.rows import folds_of, judged_on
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
    #: Why a run has nothing to show in it; None if it has.
    obstacle: Callable[[Findings], str | None]
    #: Whether it says more than one sentence would. Only then is it in the report.
    is_telling: Callable[[Sequence[Findings]], Any] = lambda runs: True
    inches: tuple[float, float] = (4.0, 3.0)


def _of_one(chart: Callable[[Any, Findings], None]) -> Callable[[Any, Sequence[Findings]], None]:
    return lambda axes, runs: chart(axes, runs[0])


def _judged_clinics(run: Findings) -> int:
    return sum(
        one["federated"]["intervals"][terms_of(run).balance.name] is not None for one in run["by_clinic"].values()
    )


def _few_rows(run: Findings) -> str | None:
    return judged_on(run).no_verdict if run["too_few_rows"] else None


def _with_flags(obstacle: Callable[[Findings], str | None]) -> Callable[[Findings], str | None]:
    """For a plot of the rows that a model flags."""

    def cause(run: Findings) -> str | None:
        return obstacle(run) if target_of(run).has_classes else f"a model of {terms_of(run).outcome} flags no rows"

    return cause


def _no_gains(run: Findings) -> str | None:
    return None if gains(run) else "there are no local models to compare with; train the baselines too"


def _no_clinic_to_judge(run: Findings) -> str | None:
    if not run["homes_known"]:
        return "nothing says which clinic a test row belongs to"
    words = judged_on(run)
    return None if _judged_clinics(run) else f"no clinic has {words.patients} enough: {words.enough}"


def _one_band(run: Findings) -> str | None:
    if len(run["calibration"]["federated"]) > 1:
        return None
    return f"it takes 200 {judged_on(run).rows}, for two bands of {terms_of(run).prediction}"


def _no_groups(run: Findings) -> str | None:
    if not run["groups"]:
        return "the task names no groups"
    if all(group["suppressed"] for group in run["groups"]):
        return f"no group has 100 {judged_on(run).rows}, with 10 of each outcome"
    return None


def _no_drivers(run: Findings) -> str | None:
    if any(line["importance"] for line in run["importance"]):
        return None
    return f"no feature moves the model's {terms_of(run).prediction}s"


def _no_course(run: Findings) -> str | None:
    if any(value is not None for value in charts.course_of(run).values()):
        return None
    return f"the {terms_of(run).lead.title} of no round is known"


def _no_weights(run: Findings) -> str | None:
    if run["weights"]:
        return None
    if run["privacy"]["secure"]:
        return "secure sums hide each clinic's weight"
    if run["aggregator"] in aggregators.names():
        return f"{run['aggregator']} gives no weight to a clinic as a whole"
    return f"{run['aggregator']} states no weights; a rule does that with context.explain(weights, why)"


_LEAD = (5.0, 3.9)
#: These show all the runs that they are given. The other kinds are given one.
OF_SEVERAL = ("course", "models", "gain")
PLOTS = {
    "models": _Plot(overview.models, _few_rows, lambda runs: sum(len(run["lead"]) for run in runs) > 2, _LEAD),
    "gain": _Plot(
        overview.gain, _no_gains, lambda runs: sum(bool(one) for run in runs for one in gains(run).values()) > 1, _LEAD
    ),
    "adapted": _Plot(_of_one(charts.adapted), _no_clinic_to_judge, lambda runs: _judged_clinics(runs[0]) > 1),
    "roc": _Plot(_of_one(charts.roc), _with_flags(_few_rows)),
    "calibration": _Plot(_of_one(charts.calibration), _one_band),
    "decision": _Plot(_of_one(charts.decision), _with_flags(_few_rows)),
    "recall": _Plot(_of_one(charts.recall), _with_flags(_no_groups)),
    "drivers": _Plot(_of_one(charts.drivers), _no_drivers),
    "course": _Plot(overview.course, _no_course, lambda runs: not all(map(charts.steady_course, runs))),
    "weights": _Plot(_of_one(charts.weights), _no_weights, lambda runs: not charts.steady_weights(runs[0])),
}


def clearest_effects(run: Drivers, count: int = charts.SHOWN) -> list[dict[str, Any]]:
    return clearest(effects_of(run)[0], count)


def _heading(kind: str, runs: Sequence[Findings]) -> str:
    """A plot may travel alone, so it carries the warnings of its page."""
    parts = [title(runs[0])] if len(runs) == 1 else []
    if folds_of(runs[0]) and kind not in ("drivers", "weights"):
        parts.append("out of fold")
    if runs[0]["data"]["synthetic"]:
        parts.append("synthetic data")
    if runs[0]["leak"] or runs[0].get("giveaways"):  # a prediction has no outcomes to give away
        parts.append("possible leak")
    heading = ", ".join(parts) if sum(map(len, parts)) < 48 else "\n".join([parts[0], ", ".join(parts[1:])]).strip()
    if runs[0]["too_few_rows"] and kind != "weights":
        heading += f"\ntoo few {judged_on(runs[0]).rows} to judge by"
    return heading


def draw(kind: str, runs: Sequence[Findings]) -> Figure:
    if kind not in PLOTS:
        raise InputError(f"there is no plot '{printable(kind, 40)}'; choose from {', '.join(PLOTS)}")
    plot = PLOTS[kind]
    if all(map(plot.obstacle, runs)):
        raise InputError(f"the plot '{kind}' cannot be drawn: {plot.obstacle(runs[0])}")
    return _drawn(lambda axes: plot.draw(axes, runs), _heading(kind, runs), plot.inches)


def _drawn(paint: Callable[[Any], None], heading: str, inches: tuple[float, float]) -> Figure:
    with _DRAWING, matplotlib.rc_context(_STYLE):
        figure = _Figure(figsize=inches, dpi=130, layout="constrained")
        if heading:
            figure.suptitle(heading, fontsize=10)
        paint(figure.subplots())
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
    return not all(map(PLOTS[kind].obstacle, runs)) and bool(PLOTS[kind].is_telling(runs))


def as_data_uri(kind: str, runs: Sequence[Findings]) -> str | None:
    return _data_uri(draw(kind, runs)) if is_shown(kind, runs) else None


def _data_uri(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(saved(figure, "svg")).decode()


def picture(paint: Callable[[Any], None], heading: str) -> str:
    """A data URI of a plot that is of no run."""
    return _data_uri(_drawn(paint, heading, (6.0, 3.2)))


def save_all(runs: Sequence[Findings], folder: Path, suffix: str) -> list[Path]:
    if suffix not in ("png", "svg", "pdf"):
        raise InputError(f"plots cannot be saved as '{printable(suffix, 20)}'; choose png, svg or pdf")
    files = {kind: folder / f"{kind}.{suffix}" for kind in PLOTS if is_shown(kind, runs)}
    folder.mkdir(parents=True, exist_ok=True)
    for kind, file in files.items():
        file.write_bytes(saved(draw(kind, runs), suffix, dpi=300))
    return list(files.values())
