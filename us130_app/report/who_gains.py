"""The sentences about who gains by joining. They rest on `by_clinic` alone."""

from collections.abc import Sequence

import numpy as np

from aggregators.errors import printable
from us130_app.evidence.findings import Metrics, terms_of
from us130_app.report.rows import judged_on
from us130_app.report.verdicts import (
    BETTER,
    TOO_FEW,
    UNCLEAR,
    WORSE,
    counted,
    gains,
    judge,
    named,
    span,
    tally,
    yes_or_no,
)

NO_HOMES = (
    "Who gains cannot be told, because nothing says which clinic a test row belongs to; "
    "give the test rows a site column, or one file a clinic under the training files' names."
)


def _judged(run: Metrics) -> list[str]:
    """The clinics that count in the mean gain."""
    return [name for name, gain in gains(run).items() if gain]


def _mean_lead(run: Metrics, version: str) -> float | None:
    values = [run["by_clinic"][name][version][terms_of(run).lead.name] or 0.0 for name in _judged(run)]
    return float(np.mean(values)) if values else None


def _subject(runs: Sequence[Metrics]) -> str:
    """Whom the mean gain is of. It is the average clinic only if every clinic has a part in it."""
    clinics, judged = runs[0]["by_clinic"], list(dict.fromkeys(name for run in runs for name in _judged(run)))
    if len(judged) == len(clinics):
        return "the average clinic" if len(clinics) > 1 else "the clinic"
    lack = f"{judged_on(runs[0]).patients} enough" if tally(runs)[TOO_FEW] else "a local model"
    if len(judged) == 1:
        return f"{printable(judged[0], 60)}, the only clinic with {lack},"
    return f"the average of the {len(judged)} clinics with {lack}"


def who_gains(runs: Sequence[Metrics]) -> list[str]:
    """One or two sentences; none if no clinic has a model of its own to compare with."""
    counts = tally(runs)
    if not counts:
        return []
    if not runs[0]["homes_known"]:
        return [NO_HOMES]
    if counts[TOO_FEW] == counts.total():
        return [f"Each clinic has {TOO_FEW} whether it gains: {judged_on(runs[0]).enough}."]
    verdict = yes_or_no([judge(run["mean_gain"]["federated"]) for run in runs], runs)
    ours, theirs = (span([_mean_lead(run, who) for run in runs], ".3f") for who in ("federated", "local"))
    title = terms_of(runs[0]).lead.title
    figures = f"its own patients, {_subject(runs)} has {title} {ours} with the global model and {theirs} with its own."
    if len(runs) > 1:
        return [f"{verdict}.", f"On {figures}"]
    losers = [name for name, gain in gains(runs[0]).items() if judge(gain) == WORSE]
    if losers and len(_judged(runs[0])) > 1:
        return [f"{verdict}: on {figures}", f"It is a clear loss for {named(losers, 'clinic')}."]
    return [f"{verdict}: on {figures}"]


def _counts(run: Metrics, version: str) -> str:
    counts = tally([run], version)
    parts = [f"a clear gain for {counts[BETTER]}", f"a clear loss for {counts[WORSE]}"]
    parts += [f"{verdict} for {counts[verdict]}" for verdict in (UNCLEAR, TOO_FEW) if counts[verdict]]
    return f"{counted(counts.total(), 'clinic')}, there is {', '.join(parts[:-1])}, and {parts[-1]}"


def counts_in_words(run: Metrics) -> list[str]:
    """What the report's table of clinics holds, for a terminal or a notebook."""
    lines = [f"Of {_counts(run, 'federated')}."] if _judged(run) and len(run["by_clinic"]) > 1 else []
    others = {"adapted": "the model adapted to each clinic", "left_out": "the clinic left out of training"}
    for version, how in others.items():
        if gain := run["mean_gain"].get(version):
            lines.append(f"With {how}, the mean gain is {gain['value']:+.3f}; of {_counts(run, version)}.")
    return lines


def chance_warning(clinics: list[str]) -> str:
    return (
        f"the global model is no better than chance on the rows of {printable(', '.join(clinics), 400)}; "
        "do not use it there, and look for a faulty clinic or a column that is coded differently"
    )
