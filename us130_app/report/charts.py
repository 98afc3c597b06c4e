"""What each plot of a single run draws on its axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from aggregators.errors import printable
from us130_app.evidence.findings import VERSIONS, Findings, Interval, Point, terms_of
from us130_app.report.rows import judged_on
from us130_app.report.verdicts import TOO_FEW

LINES: dict[str, dict[str, Any]] = {
    "local_mean": {"color": "#d55e00", "linestyle": ":"},
    "federated": {"color": "#0072b2", "linestyle": "-"},
    "pooled": {"color": "#555555", "linestyle": "--"},
}
_BLUE = LINES["federated"]["color"]
SHOWN = 12
MARKERS = {"local_mean": "s", "federated": "o", "pooled": "D"}
_GREEN, _GREY = "#009e73", "#bbbbbb"
_MAX_CLINICS = 24
_STEADY = 0.001


def draw_interval(
    axes: Any, interval: Interval, row: float, colour: str, marker: str, filled: bool = True, bar: bool = True
) -> None:
    if bar:
        axes.plot([interval["low"], interval["high"]], [row, row], color=colour, linewidth=1.1)
    axes.plot(
        interval["value"], row, marker, color=colour, markerfacecolor=colour if filled else "white", markersize=4.5
    )


def name_rows(axes: Any, names: Sequence[str]) -> None:
    """One row for each name, from the top down, with every other row shaded."""
    axes.set_yticks(range(len(names)), [printable(name, 32) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f0f3f7", linewidth=0, zorder=0)


def clinics_shown(values: dict[str, float | None]) -> tuple[list[str], str]:
    """All clinics, or of too many those with the extreme values; and a line for the axis that says so."""
    if len(values) <= _MAX_CLINICS:
        return list(values), ""
    known = {name: value for name, value in values.items() if value is not None}
    ranked, half = sorted(known, key=known.__getitem__) or list(values), _MAX_CLINICS // 2
    names = list(dict.fromkeys(ranked[:half] + ranked[-half:]))
    return names, f"\n(the {len(names)} most extreme of {len(values)} clinics)"


def say_too_few(axes: Any, values: Sequence[float | None]) -> None:
    for row, value in enumerate(values):
        if value is None:
            axes.text(
                0.98,
                row,
                TOO_FEW,
                transform=axes.get_yaxis_transform(),
                ha="right",
                va="center",
                color="#566273",
                backgroundcolor="#f0f3f7" if row % 2 == 0 else "white",
            )


def steady_weights(run: Findings) -> dict[str, float]:
    """By clinic, its weight, if each has the same in every round. Otherwise nothing."""
    by_clinic = {name: np.array(values, dtype=float) for name, values in run["weights"].items()}
    is_steady = all(np.ptp(values) < 1e-9 for values in by_clinic.values())
    return {name: float(values[0]) for name, values in by_clinic.items()} if is_steady else {}


def course_of(run: Findings, points: list[Point] | None = None) -> dict[int, float | None]:
    """By round, the leading figure: of the run itself, or of the `points` of one of its seeds."""
    return {point["round"]: point[terms_of(run).lead.name] for point in (run["course"] if points is None else points)}


def steady_course(run: Findings) -> bool:
    """Whether there is no validation curve, and the leading figure hardly moves, as in a run of one round."""
    values = [value for value in course_of(run).values() if value is not None]
    return not run["validation"] and (not values or max(values) - min(values) < _STEADY)


def adapted(axes: Any, run: Findings) -> None:
    balance = terms_of(run).balance

    def ratio(clinic: str, version: str) -> Interval | None:
        found: Interval | None = run["by_clinic"][clinic][version]["intervals"][balance.name]
        return found

    before = {name: found["value"] if (found := ratio(name, "federated")) else None for name in run["by_clinic"]}
    names, which = clinics_shown(before)
    keys = []
    for version, colour, marker, offset in (("federated", _BLUE, "o", -0.15), ("adapted", _GREEN, "^", 0.15)):
        keys.append(Line2D([], [], color=colour, marker=marker, label=version))
        for row, name in enumerate(names):
            if found := ratio(name, version):
                draw_interval(axes, found, row + offset, colour, marker)
    say_too_few(axes, [before[name] for name in names])
    name_rows(axes, names)
    axes.axvline(balance.ideal, color="black", linewidth=0.8)
    axes.set(xlabel=f"{balance.title}{which}")
    axes.figure.legend(handles=keys, loc="outside lower center", ncols=2)
    axes.figure.set_figheight(max(axes.figure.get_figheight(), 1.2 + 0.2 * len(names)))


def roc(axes: Any, run: Findings) -> None:
    for name, auroc in run["lead"].items():
        label = f"{VERSIONS[name]}, AUROC {auroc['value']:.3f}" if auroc else VERSIONS[name]
        axes.plot([0, *run["roc"]["false_positive_rates"]], [0, *run["roc"][name]], label=label, **LINES[name])
    axes.plot([0, 1], [0, 1], color=_GREY, linewidth=0.8, zorder=0)
    axes.set(xlabel="false-positive rate", ylabel="recall", xlim=(0, 1), ylim=(0, 1.01))
    axes.legend(loc="lower right")


def _validation(axes: Any, run: Findings) -> None:
    curve = run["validation"]
    axes.plot([point["round"] for point in curve], [point["loss"] for point in curve], marker=".", color=_BLUE)
    axes.axvline(run["best_round"], color="grey", linestyle=":", label=f"kept: round {run['best_round']}")
    axes.set(ylabel="loss on\nvalidation patients")
    axes.tick_params(labelbottom=False)
    axes.legend()


def course(axes: Any, run: Findings) -> None:
    if run["validation"]:
        figure = axes.figure
        figure.set_figheight(1.5 * figure.get_figheight())
        axes.remove()
        above, axes = figure.subplots(2, sharex=True)
        _validation(above, run)
        axes.axvline(run["best_round"], color="grey", linestyle=":")
    rounds, values = zip(*course_of(run).items(), strict=True)
    lead = terms_of(run).lead.name
    axes.plot(rounds, values, marker=".", label="federated", **LINES["federated"])
    for name, figures in (("local_mean", run["local_mean"]), ("pooled", run["pooled"])):
        if figures and figures[lead] is not None:
            axes.axhline(figures[lead], label=VERSIONS[name], **LINES[name])
    axes.autoscale_view()  # or a baseline may lie on the frame
    axes.set(xlabel="round", ylabel=judged_on(run).lead)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()


def weights(axes: Any, run: Findings) -> None:
    by_clinic, steady = run["weights"], steady_weights(run)
    if steady and len(steady) <= SHOWN:
        axes.barh(range(len(steady)), list(steady.values()), color=_BLUE)
        axes.set_yticks(range(len(steady)), [printable(name, 20) for name in steady])
        axes.set(xlabel="weight, the same in every round")
        axes.invert_yaxis()
        return
    lines = [axes.plot(np.arange(len(own)) + 1, np.array(own, float), linewidth=1.2)[0] for own in by_clinic.values()]
    axes.set(xlabel="round", ylabel="weight", ylim=(-0.01, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(by_clinic) <= 10:
        axes.legend(
            lines,
            [printable(name, 14) for name in by_clinic],
            loc="center left",
            bbox_to_anchor=(1, 0.5),
            handlelength=1,
        )


def recall(axes: Any, run: Findings) -> None:
    groups = [group for group in run["groups"] if not group["suppressed"]]
    for name, marker in (("local_mean", "x"), ("federated", "o")):
        if name in groups[0]:
            recalls = [group[name]["recall"] for group in groups]
            axes.plot(
                recalls,
                range(len(groups)),
                marker,
                color=LINES[name]["color"],
                label=VERSIONS[name],
                markersize=5,
            )
    axes.set_yticks(range(len(groups)), [printable(group["group"], 32) for group in groups], fontsize=8)
    axes.set(xlabel=f"{run['task']['event']}s flagged", xlim=(0, 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", alpha=0.25)
    axes.invert_yaxis()
    axes.figure.legend(loc="outside lower center", ncols=2)


def calibration(axes: Any, run: Findings) -> None:
    for name, points in run["calibration"].items():
        axes.plot(*np.transpose(points), marker=".", label=VERSIONS[name], **LINES[name])
    terms = terms_of(run)
    # A ratio needs its zero in the picture. A difference does not, and its values may lie far from zero.
    start = 0 if terms.balance.ideal else min(run["calibration"]["federated"][0])
    axes.axline((start, start), slope=1, color=_GREY, linewidth=0.8, zorder=0)
    axes.set(xlabel=terms.predicted, ylabel=terms.observation)
    if terms.balance.ideal:
        axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()


def decision(axes: Any, run: Findings) -> None:
    curves = run["decision"]
    for name in VERSIONS:
        if name in curves:
            axes.plot(curves["thresholds"], curves[name], label=VERSIONS[name], **LINES[name])
    axes.plot(curves["thresholds"], curves["everyone"], color=_GREY, label="follow up everyone")
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(
        xlabel="follow up from this risk on",
        ylabel="net benefit",
        ylim=(-0.01, max(*curves["federated"], 0.01) * 1.1),
    )
    axes.legend()


def drivers(axes: Any, run: Findings) -> None:
    lines, is_risk = run["importance"][:SHOWN], terms_of(run).is_risk
    axes.barh(range(len(lines)), [(100 if is_risk else 1) * line["importance"] for line in lines], color=_BLUE)
    axes.set_yticks(
        range(len(lines)),
        [printable(line["feature"].removesuffix(" in the past year"), 32) for line in lines],
        fontsize=8,
    )
    axes.set(xlabel="points of risk moved" if is_risk else "how far the prediction moves")
    axes.invert_yaxis()
