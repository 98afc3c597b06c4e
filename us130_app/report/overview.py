"""The pictures that hold several runs: their courses, their models side by side, and each clinic by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from us130_app.evidence.findings import VERSIONS, Findings, terms_of
from us130_app.report import charts
from us130_app.report.charts import LINES, MARKERS, clinics_shown, draw_interval, name_rows, say_too_few
from us130_app.report.rows import judged_on
from us130_app.report.verdicts import UNCLEAR, gains, judge, short_titles

#: Okabe and Ito's colours, which readers with any common colour blindness can tell apart. Shapes do so in print.
_RUNS = list(zip(("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#333333", "#56b4e9", "#d55e00"), "osD^vP<", strict=True))
_DASHES = ("-", "--", ":", "-.")
#: With more intervals than this in one picture, only the points are drawn.
_MAX_INTERVALS = 70


def _offsets(count: int) -> list[float]:
    """Where the marks of one row stand, above and below its middle."""
    return [(place - (count - 1) / 2) * min(0.8 / count, 0.22) for place in range(count)]


def _course_by_seed(run: Findings) -> tuple[list[int], Array]:
    """The rounds that every seed reached, and a line of their leading figures for each seed."""
    seeds = [charts.course_of(run, seed["course"]) for seed in run["seeds"]]
    rounds = [number for number in seeds[0] if all(number in seed for seed in seeds)]
    return rounds, np.array([[seed[number] for number in rounds] for seed in seeds], float)


def course(axes: Any, runs: Sequence[Findings]) -> None:
    if len(runs) == 1 and len(runs[0]["seeds"]) < 2:
        charts.course(axes, runs[0])
        return
    labels, lines = [printable(name, 40) for name in short_titles(runs)], []
    for place, run in enumerate(runs):
        (colour, marker), dashes = _RUNS[place % len(_RUNS)], _DASHES[place // len(_RUNS) % len(_DASHES)]
        rounds, values = _course_by_seed(run)
        style = {"color": colour, "marker": marker, "linestyle": dashes, "markersize": 3.5, "linewidth": 1.2}
        lines += axes.plot(rounds, values.mean(axis=0), label=labels[place], **style)
        if len(values) > 1:
            axes.fill_between(rounds, values.min(axis=0), values.max(axis=0), color=colour, alpha=0.15, linewidth=0)
    # Until its first tree is whole, boosting has an AUROC of exactly one half, which would squeeze all else together.
    courses = [
        [value or 0.0 for value in charts.course_of(run, seed["course"]).values()]
        for run in runs
        for seed in run["seeds"]
    ]
    shown = [value for own in courses for value in own if value != 0.5 or own[-1] == 0.5]
    if margin := 0.05 * np.ptp(shown):
        axes.set_ylim(min(shown) - margin, max(shown) + margin)
    axes.set(xlabel="round", ylabel=judged_on(runs[0]).lead)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    columns = 3 if max(map(len, labels)) < 18 else 2 if max(map(len, labels)) < 30 else 1
    axes.figure.legend(lines, labels, loc="outside lower center", ncols=columns)
    axes.figure.set_size_inches(5, 2.9 + 0.17 * -(-len(runs) // columns))


def models(axes: Any, runs: Sequence[Findings]) -> None:
    shown = [version for version in VERSIONS if any(run["lead"].get(version) for run in runs)]
    # A single run has a row for each version, and so needs no legend.
    offsets = list(map(float, range(len(shown)))) if len(runs) == 1 else _offsets(len(shown))
    for version, offset in zip(shown, offsets, strict=True):
        for row, run in enumerate(runs):
            if value := run["lead"].get(version):
                draw_interval(axes, value, row + offset, LINES[version]["color"], MARKERS[version])
    name_rows(axes, [VERSIONS[one] for one in shown] if len(runs) == 1 else short_titles(runs))
    axes.set(xlabel=f"{terms_of(runs[0]).lead.title} on {judged_on(runs[0]).all_rows}")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if len(runs) == 1:
        axes.figure.set_figheight(2.6)
        return
    keys = [Line2D([], [], color=LINES[one]["color"], marker=MARKERS[one], label=VERSIONS[one]) for one in shown]
    axes.figure.legend(handles=keys, loc="outside lower center", ncols=3)
    axes.figure.set_figheight(max(axes.figure.get_figheight(), 1.2 + 0.26 * len(runs)))


def gain(axes: Any, runs: Sequence[Findings]) -> None:
    by_run = [gains(run) for run in runs]
    means: dict[str, float | None] = {}
    for name in dict.fromkeys(name for found in by_run for name in found):
        values = [one["value"] for found in by_run if (one := found.get(name))]
        means[name] = float(np.mean(values)) if values else None
    names, which = clinics_shown(means)
    is_sparse, has_legend = len(names) * len(runs) <= _MAX_INTERVALS, 1 < len(runs) <= len(_RUNS)
    styles = _RUNS[: len(runs)] if has_legend else [_RUNS[0]] * len(runs)
    for found, (colour, marker), offset in zip(by_run, styles, _offsets(len(runs)), strict=True):
        for row, name in enumerate(names):
            if one := found.get(name):
                draw_interval(axes, one, row + offset, colour, marker, filled=judge(one) != UNCLEAR, bar=is_sparse)
    say_too_few(axes, [means[name] for name in names])
    name_rows(axes, names)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel=f"{terms_of(runs[0]).lead.title} gained on its own patients{which}")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    if has_legend:
        labels = short_titles(runs)
        keys = [Line2D([], [], color=colour, marker=marker, linestyle="") for colour, marker in styles]
        axes.figure.legend(keys, labels, loc="outside lower center", ncols=3 if max(map(len, labels)) < 18 else 2)
    lines = len(names) * len(runs) if is_sparse else 0
    axes.figure.set_figheight(max(axes.figure.get_figheight(), 1.3 + max(0.2 * len(names), 0.075 * lines)))
