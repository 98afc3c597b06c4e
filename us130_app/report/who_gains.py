"""The sentences about who gains by joining. They rest on `by_clinic` alone."""

from collections.abc import Sequence

import numpy as np

from aggregators.errors import printable
from us130_app.report.analysis import ENOUGH
from us130_app.report.findings import Metrics
from us130_app.report.verdicts import (
    BETTER,
    TOO_FEW,
    UNCLEAR,
    WORSE,
    for_runs,
    gains,
    judge,
    span,
    tally,
    with_interval,
)

NO_HOMES = (
    "Who gains cannot be told, because nothing says which clinic a test row belongs to. "
    "Give the test rows a site column, or one file a clinic under the training files' names."
)
_RANKING = {
    BETTER: "Yes: on {whose} own patients, the global model ranks better than the local one{names} ({figures}).",
    UNCLEAR: "There is no clear difference from the local model on {whose} own patients{names} ({figures}).",
    WORSE: "No: on {whose} own patients, the global model ranks worse than the local one{names} ({figures}).",
}


def _mean_auroc(run: Metrics, version: str) -> float:
    """Over the clinics that count in the mean gain."""
    judged = [name for name, gain in gains(run).items() if gain]
    return float(np.mean([run["by_clinic"][name][version]["auroc"] or 0.0 for name in judged]))


def _on_average(runs: Sequence[Metrics]) -> list[str]:
    sentences, several = [], len(runs[0]["by_clinic"]) > 1
    for verdict, wording in _RANKING.items():
        if chosen := [run for run in runs if judge(run["mean_gain"]["federated"]) == verdict]:
            ours, theirs = (span([_mean_auroc(run, who) for run in chosen], ".3f") for who in ("federated", "local"))
            figures = f"{'mean ' if several else ''}AUROC {ours} against {theirs}"
            if tally(chosen)[TOO_FEW]:
                figures += ", where there are patients enough"
            if len(runs) == 1 and (gain := runs[0]["mean_gain"]["federated"]):
                figures += f"; a gain of {with_interval(gain, '+.3f')}"
            whose = "the average clinic's" if several else "the clinic's"
            sentences.append(wording.format(whose=whose, names=for_runs(chosen, runs), figures=figures))
    return sentences


def _cases(count: int, runs: Sequence[Metrics]) -> str:
    if len(runs) > 1:
        return f"{count} {'pair' if count == 1 else 'pairs'} of a clinic and a model"
    return f"{count} {'clinic' if count == 1 else 'clinics'}"


def _counted(runs: Sequence[Metrics], version: str) -> str:
    counts = tally(runs, version)
    parts = [f"a clear gain for {counts[BETTER]}", f"a clear loss for {counts[WORSE]}"]
    parts += [f"{verdict} for {counts[verdict]}" for verdict in (UNCLEAR, TOO_FEW) if counts[verdict]]
    return f"{_cases(counts.total(), runs)}, there is {', '.join(parts[:-1])}, and {parts[-1]}"


def who_gains(runs: Sequence[Metrics]) -> list[str]:
    """Nothing, if no clinic has a model of its own to compare with."""
    counts = tally(runs)
    if not counts:
        return []
    if not runs[0]["homes_known"]:
        return [NO_HOMES]
    if counts[TOO_FEW] == counts.total():
        return [f"Each clinic has {TOO_FEW} whether it gains: {ENOUGH}."]
    sentences = _on_average(runs)
    if len(runs[0]["by_clinic"]) > 1:
        sentences.append(f"Of {_counted(runs, 'federated')}.")
    if means := [gain["value"] for run in runs if (gain := run["mean_gain"].get("left_out"))]:
        sentences.append(
            f"With the clinic left out of training, the mean gain is {span(means, '+.3f')}; "
            f"of {_counted(runs, 'left_out')}."
        )
    return sentences


def chance_warning(clinics: list[str]) -> str:
    return (
        f"the global model is no better than chance on the rows of {printable(', '.join(clinics), 400)}; "
        "do not use it there, and look for a faulty clinic or a column that is coded differently"
    )


def whose_risks_suffer(runs: Sequence[Metrics]) -> list[str]:
    """A model can rank a clinic's patients well, and still put all their risks too high or too low."""
    before, after = (tally(runs, version, "brier") for version in ("federated", "adapted"))
    judged = before.total() - before[TOO_FEW]
    if not judged:
        return []
    start = "By the Brier score on the clinic's own patients, the global model's probabilities are"
    if len(runs[0]["by_clinic"]) == 1 and len(runs) == 1:
        words = {BETTER: "better than", UNCLEAR: "not clearly different from", WORSE: "worse than"}
        (verdict,), (adapted,) = before, after
        return [f"{start} {words[verdict]} the local model's. Once adapted, they are {words[adapted]} those."]
    return [
        f"{start} clearly worse than the local model's for {before[WORSE]} of {_cases(judged, runs)}; "
        f"once each clinic adapts it, for {after[WORSE] or 'none'}."
    ]
