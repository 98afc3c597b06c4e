"""The report's plots, each drawn from one run's findings."""

import base64
import io
import threading
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from aggregators.errors import printable
from clients.errors import InputError
from us130_app.report.analysis import VERSIONS
from us130_app.report.answer import Findings, title
from us130_app.report.odds_ratios import clearest

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.hashsalt": "us130",
    "text.parse_math": False,  # a clinic's name is text, whatever dollar signs it holds
}
_LINES: dict[str, dict[str, Any]] = {
    "local_mean": {"color": "#d55e00", "linestyle": ":"},
    "federated": {"color": "#0072b2", "linestyle": "-"},
    "pooled": {"color": "#555555", "linestyle": "--"},
}
_BLUE = _LINES["federated"]["color"]
_SHOWN = 12
_DRAWING = threading.RLock()  # matplotlib's settings are global


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Shows itself in a notebook, without pyplot."""
        return _saved(self, "png")


def _course(axes: Any, run: Findings) -> None:
    rounds, values = zip(*((point["round"], point["auroc"]) for point in run["course"]), strict=True)
    axes.plot(rounds, values, marker=".", label="federated", **_LINES["federated"])
    for name in ("local_mean", "pooled"):
        if run.get(name) and run[name]["auroc"] is not None:
            axes.axhline(run[name]["auroc"], label=VERSIONS[name], **_LINES[name])
    axes.autoscale_view()  # or a baseline may lie on the frame
    axes.set(xlabel="round", ylabel="AUROC")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()


def _weights(axes: Any, run: Findings) -> None:
    weights = {name: np.array(values, dtype=float) for name, values in run["weights"].items()}
    if all(np.ptp(values) < 1e-9 for values in weights.values()) and len(weights) <= _SHOWN:
        axes.barh(range(len(weights)), [values[0] for values in weights.values()], color=_BLUE)
        axes.set_yticks(range(len(weights)), [printable(name, 20) for name in weights])
        axes.set(xlabel="weight, the same in every round")
        axes.invert_yaxis()
        return
    lines = [axes.plot(np.arange(len(values)) + 1, values, linewidth=1.2)[0] for values in weights.values()]
    axes.set(xlabel="round", ylabel="weight", ylim=(-0.01, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(weights) <= 10:
        axes.legend(
            lines,
            [printable(name, 14) for name in weights],
            loc="center left",
            bbox_to_anchor=(1, 0.5),
            handlelength=1,
        )


def _gain(axes: Any, run: Findings) -> None:
    clinics = [clinic for clinic in run["clinics"] if clinic["gain"]]
    sizes = [clinic["rows"] for clinic in clinics]
    low, value, high = ([clinic["gain"][end] for clinic in clinics] for end in ("low", "value", "high"))
    axes.vlines(sizes, low, high, color=_BLUE, alpha=0.4)
    axes.plot(sizes, value, "o", color=_BLUE, markersize=4)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(xlabel="the clinic's training rows", ylabel="AUROC gained by joining")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))


def _recall(axes: Any, run: Findings) -> None:
    groups = [group for group in run["groups"] if not group["suppressed"]]
    for name, marker in (("local_mean", "x"), ("federated", "o")):
        if name in groups[0]:
            recalls = [group[name]["recall"] for group in groups]
            axes.plot(
                recalls,
                range(len(groups)),
                marker,
                color=_LINES[name]["color"],
                label=VERSIONS[name],
                markersize=5,
            )
    axes.set_yticks(range(len(groups)), [printable(group["group"], 32) for group in groups], fontsize=8)
    axes.set(xlabel=f"{run['task']['event']}s flagged", xlim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", alpha=0.25)
    axes.invert_yaxis()
    axes.figure.legend(loc="outside lower center", ncols=2)


def _calibration(axes: Any, run: Findings) -> None:
    for name, points in run["calibration"].items():
        axes.plot(*np.transpose(points), marker=".", label=VERSIONS[name], **_LINES[name])
    axes.axline((0, 0), slope=1, color="#bbbbbb", linewidth=0.8, zorder=0)
    axes.set(xlabel="predicted risk", ylabel="observed rate", xlim=(0, None), ylim=(0, None))
    axes.legend()


def _decision(axes: Any, run: Findings) -> None:
    curves = run["decision"]
    for name in VERSIONS:
        if name in curves:
            axes.plot(curves["thresholds"], curves[name], label=VERSIONS[name], **_LINES[name])
    axes.plot(curves["thresholds"], curves["everyone"], color="#bbbbbb", label="follow up everyone")
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(
        xlabel="follow up from this risk on",
        ylabel="net benefit",
        ylim=(-0.01, max(*curves["federated"], 0.01) * 1.1),
    )
    axes.legend()


def clearest_odds_ratios(run: Findings, count: int = _SHOWN) -> list[dict[str, Any]]:
    return clearest(run["odds_ratios"], count)


def _drivers(axes: Any, run: Findings) -> None:
    lines = run["importance"][:_SHOWN]
    axes.barh(range(len(lines)), [100 * line["importance"] for line in lines], color=_BLUE)
    axes.set_yticks(
        range(len(lines)),
        [printable(line["feature"].removesuffix(" in the past year"), 32) for line in lines],
        fontsize=8,
    )
    axes.set(xlabel="points of risk moved")
    axes.invert_yaxis()


#: Each plot, and whether a run has anything to show in it.
_PLOTS: dict[str, tuple[Callable[[Any, Findings], None], Callable[[Findings], Any]]] = {
    "course": (_course, lambda run: [point for point in run.get("course", ()) if point["auroc"] is not None]),
    "weights": (_weights, lambda run: run.get("weights")),
    "gain": (_gain, lambda run: any(clinic["gain"] for clinic in run["clinics"])),
    "recall": (_recall, lambda run: not all(group["suppressed"] for group in run["groups"])),
    "calibration": (_calibration, lambda run: len(run["calibration"]["federated"]) > 1),
    "decision": (_decision, lambda run: len(run["calibration"]["federated"]) > 1),
    "drivers": (_drivers, lambda run: any(line["importance"] for line in run["importance"])),
}


def draw(kind: str, run: Findings) -> Figure:
    if kind not in _PLOTS:
        raise InputError(f"there is no plot '{printable(kind, 40)}'; choose from {', '.join(_PLOTS)}")
    if not _PLOTS[kind][1](run):
        raise InputError(
            f"this run has nothing to show for '{kind}': its rule has no weights, or it lacks baselines or rows"
        )
    with _DRAWING, matplotlib.rc_context(_STYLE):
        figure = _Figure(figsize=(4.0, 3.0), dpi=130, layout="constrained")
        heading = title(run)
        if run["data"]["synthetic"]:
            heading += ", synthetic data"
        if run.get("leak"):
            heading += ", possible leak"
        if run["too_few_rows"] and kind != "weights":
            heading += "\ntoo few test rows to judge by"
        figure.suptitle(heading, fontsize=10)
        _PLOTS[kind][0](figure.subplots(), run)
    return figure


def _saved(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    with _DRAWING, matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a clinic's name may be in any script
        figure.savefig(file, format=kind, metadata={"Date": None} if kind == "svg" else None)
    return file.getvalue()


def as_data_uri(kind: str, run: Findings) -> str | None:
    """None if there is nothing to show. Every plot but the weights rests on the test rows, and needs enough."""
    if not _PLOTS[kind][1](run) or (run["too_few_rows"] and kind != "weights"):
        return None
    return "data:image/svg+xml;base64," + base64.b64encode(_saved(draw(kind, run), "svg")).decode()
