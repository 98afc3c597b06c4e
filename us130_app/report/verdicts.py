"""From intervals to words: better, worse, or too few patients to tell; and the phrases that sentences share."""

from collections import Counter
from collections.abc import Iterable, Sequence

from aggregators.errors import printable
from clients.targets.catalogue import TARGETS
from us130_app.evidence.analysis import ERROR_GAP
from us130_app.evidence.findings import Interval, Metrics, terms_of

BETTER, WORSE, UNCLEAR, TOO_FEW = "better", "worse", "no clear difference", "too few patients to tell"
#: Differences below this are rounding, even where their interval misses zero.
_NEGLIGIBLE = 5e-5
_LOWER_IS_BETTER = {"recall_gap", ERROR_GAP} | {
    figure.name for target in TARGETS.values() for figure in target.terms.figures if figure.lower_is_better
}
_NAMED, _MAX_DECIMALS = 4, 8


def judge(difference: Interval | None, figure: str = "") -> str:
    """Unless `figure` names one of which less is better, a positive difference is better."""
    if difference is None:
        return TOO_FEW
    if difference["low"] <= 0 <= difference["high"] or abs(difference["value"]) < _NEGLIGIBLE:
        return UNCLEAR
    return BETTER if (difference["value"] > 0) != (figure in _LOWER_IS_BETTER) else WORSE


def gains(run: Metrics, version: str = "federated", figure: str = "") -> dict[str, Interval | None]:
    """For each clinic that has a model of its own, this version less that model, on the clinic's own patients.

    The `figure` is by default the leading one.
    """
    return {
        name: versions[version]["against_local"][figure or terms_of(run).lead.name]
        for name, versions in run["by_clinic"].items()
        if "local" in versions and version in versions
    }


def tally(runs: Sequence[Metrics], version: str = "federated", figure: str = "") -> Counter[str]:
    """How many clinics get each verdict. Every count of who gains is made here."""
    return Counter(judge(gain, figure) for run in runs for gain in gains(run, version, figure).values())


def title(run: Metrics) -> str:
    name = f"{run['model']} ({run['aggregator']})"
    return f"{name} under {run['attack']['kind']}" if run["attack"] else name


def short_titles(runs: Sequence[Metrics]) -> list[str]:
    """Each run by only what tells it from the others."""
    parts = [(run["model"], run["aggregator"], run["attack"]["kind"] if run["attack"] else "no attack") for run in runs]
    models, _, attacks = (len(set(column)) for column in zip(*parts, strict=True))
    aggregators = Counter(model for model, _ in {part[:2] for part in parts})
    titles = []
    for part in parts:
        has_several = aggregators[part[0]] > 1
        shown = (models > 1 or not (has_several or attacks > 1), has_several, attacks > 1)
        titles.append(" / ".join(word for word, show in zip(part, shown, strict=True) if show))
    return titles


def enumerated(words: Iterable[str], joint: str = "and") -> str:
    """
    >>> enumerated(["sex", "race", "age"])
    'sex, race and age'
    """
    *others, last = list(words) or [""]
    return f"{', '.join(others)} {joint} {last}" if others else last


def capitalized(text: str) -> str:
    """Unlike `str.capitalize`, this leaves AUROC as it is."""
    return text[:1].upper() + text[1:]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def named(names: Sequence[str], noun: str) -> str:
    """A few names, or the count of many."""
    return enumerated(printable(name, 60) for name in names) if len(names) <= _NAMED else counted(len(names), noun)


def span(values: Iterable[float | None], style: str) -> str:
    """From the least to the greatest of those that are known; empty text if none is."""
    if not (known := [value for value in values if value is not None]):
        return ""
    low, high = format(min(known), style), format(max(known), style)
    return low if low == high else f"{low} to {high}"


def ends(interval: Interval, style: str) -> str:
    """A verdict rests on the interval missing zero, so such an interval gets the decimals that it takes to see that.

    >>> ends({"value": 0.01, "low": 0.0004, "high": 0.02}, "+.3f")
    '+0.0004 to +0.0200'
    """
    sign, _, rest = style.partition(".")
    decimals, kind, nearest = int(rest[:-1]), rest[-1], min(abs(interval["low"]), abs(interval["high"]))
    if judge(interval) != UNCLEAR:
        while decimals < _MAX_DECIMALS and not f"{nearest:.{decimals}{kind}}".strip("0.%"):
            decimals += 1
    return " to ".join(f"{end:{sign}z.{decimals}{kind}}" for end in (interval["low"], interval["high"]))


def yes_or_no(verdicts: Sequence[str], runs: Sequence[Metrics]) -> str:
    """How a card begins. `verdicts` has one for each run, and the runs are named only where they disagree."""
    words = {BETTER: "yes", WORSE: "no", UNCLEAR: "there is no clear difference", TOO_FEW: "it cannot be told"}
    names: dict[str, list[str]] = {verdict: [] for verdict in words if verdict in verdicts}
    for name, verdict in zip(short_titles(runs), verdicts, strict=True):
        names[verdict].append(name)
    if len(names) == 1:
        of_all = {BETTER: ", in every run", WORSE: ", it is worse in every run", UNCLEAR: " in any run", TOO_FEW: ""}
        return words[verdicts[0]].capitalize() + (of_all[verdicts[0]] if len(runs) > 1 else "")
    commonest_first = sorted(names, key=lambda verdict: -len(names[verdict]))
    return capitalized("; ".join(f"{words[verdict]} for {named(names[verdict], 'run')}" for verdict in commonest_first))
