"""From intervals to words: better, worse, or too few patients to tell; and the phrases that sentences share."""

from collections import Counter
from collections.abc import Iterable, Sequence

from us130_app.report.findings import Interval, Metrics

BETTER, WORSE, UNCLEAR, TOO_FEW = "better", "worse", "no clear difference", "too few patients to tell"
#: Differences below this are rounding, even where their interval misses zero.
_NEGLIGIBLE = 5e-5
_LOWER_IS_BETTER = ("brier", "recall_gap")


def judge(difference: Interval | None, figure: str = "auroc") -> str:
    if difference is None:
        return TOO_FEW
    if difference["low"] <= 0 <= difference["high"] or abs(difference["value"]) < _NEGLIGIBLE:
        return UNCLEAR
    return BETTER if (difference["value"] > 0) != (figure in _LOWER_IS_BETTER) else WORSE


def gains(run: Metrics, version: str = "federated", figure: str = "auroc") -> dict[str, Interval | None]:
    """For each clinic that has a model of its own, this version less that model, on the clinic's own patients."""
    return {
        name: versions[version]["against_local"][figure]
        for name, versions in run["by_clinic"].items()
        if "local" in versions and version in versions
    }


def tally(runs: Sequence[Metrics], version: str = "federated", figure: str = "auroc") -> Counter[str]:
    """How many clinics get each verdict. Every count of who gains is made here."""
    return Counter(judge(gain, figure) for run in runs for gain in gains(run, version, figure).values())


def title(run: Metrics) -> str:
    name = f"{run['model']} ({run['aggregator']})"
    return f"{name} under {run['attack']['kind']}" if run["attack"] else name


def short_titles(runs: Sequence[Metrics]) -> list[str]:
    """Each run by only what tells it from the others."""
    parts = [(run["model"], run["aggregator"], run["attack"]["kind"] if run["attack"] else "no attack") for run in runs]
    models, _, attacks = (len(set(column)) for column in zip(*parts, strict=True))
    aggregators_differ = len({part[:2] for part in parts}) > models
    shown = (models > 1 or not (aggregators_differ or attacks > 1), aggregators_differ, attacks > 1)
    return [" / ".join(word for word, show in zip(part, shown, strict=True) if show) for part in parts]


def enumerated(words: Iterable[str]) -> str:
    """
    >>> enumerated(["sex", "race", "age"])
    'sex, race and age'
    """
    *others, last = list(words) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def span(values: Iterable[float | None], style: str) -> str:
    known = [value for value in values if value is not None]
    low, high = format(min(known), style), format(max(known), style)
    return low if low == high else f"{low} to {high}"


def with_interval(interval: Interval, style: str) -> str:
    return f"{interval['value']:{style}}, 95% interval {interval['low']:{style}} to {interval['high']:{style}}"


def for_runs(chosen: Sequence[Metrics], runs: Sequence[Metrics]) -> str:
    """Says which of the runs a sentence is true of."""
    unit = "models" if len({run["model"] for run in runs}) == len(runs) else "runs"
    if len(chosen) == len(runs):
        return "" if len(runs) == 1 else f" for both {unit}" if len(runs) == 2 else f" for all {len(runs)} {unit}"
    if len(chosen) > 5:
        return f" for {len(chosen)} of the {len(runs)} {unit}"
    names = zip(runs, short_titles(runs), strict=True)
    return " for " + enumerated(name for run, name in names if any(run is one for one in chosen))
