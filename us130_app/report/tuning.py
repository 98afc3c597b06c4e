"""The words for the settings that were tried."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from aggregators.errors import printable
from us130_app.evidence.findings import Interval
from us130_app.report.verdicts import WORSE, counted, judge, span

BEST, TIE, FAILED = "best", "tie", "failed"


@dataclass(frozen=True)
class Trial:
    """How one setting did. Its figures are of all training rows, each scored by the model of the other folds."""

    values: dict[str, Any]
    #: Why it has no figures.
    failure: str | None = None
    #: What went amiss in a run that still gave a model: a clinic's absence, or else the learner's first note.
    note: str = ""
    auroc: float = float("nan")
    auprc: float = float("nan")
    brier: float = float("nan")
    #: Its AUROC less the best one, paired.
    versus_best: Interval | None = None

    def label(self, names: Sequence[str]) -> str:
        return ", ".join(printable(f"{name}={self.values[name]}", 60) for name in names if name in self.values)


def finished(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.failure is None]


def best_of(trials: Sequence[Trial]) -> Trial:
    """Of equals, the first that was listed."""
    return max(finished(trials), key=lambda trial: trial.auroc)


def verdict(trial: Trial, best: Trial) -> str:
    if trial.failure is not None:
        return FAILED
    return BEST if trial is best else WORSE if judge(trial.versus_best) == WORSE else TIE


def which_is_best(trials: Sequence[Trial], names: Sequence[str]) -> str:
    best = best_of(trials)
    ties, behind = ([trial for trial in trials if verdict(trial, best) == kind] for kind in (TIE, WORSE))

    def gaps(rivals: list[Trial]) -> str:
        return span([best.auroc - rival.auroc for rival in rivals], ".4f")

    label, auroc = best.label(names), f"{best.auroc:.4f}"
    if not ties and not behind:
        return f"Only {label} finished, with AUROC {auroc}, so nothing was compared."
    if not behind and all(trial.auroc == best.auroc for trial in ties):
        return f"Every setting that finished has the same AUROC, {auroc}, so the first is taken: {label}."
    lead = f"clearly ahead of {counted(len(behind), 'setting')}, by {gaps(behind)}"
    if not ties:
        return f"{label} is best, with AUROC {auroc}: {lead}."
    tie = (
        f"{label} has the highest AUROC, {auroc}, but ties with {counted(len(ties), 'setting')} ({gaps(ties)} behind)."
    )
    return f"{tie} It is {lead}." if behind else tie


def troubles(trials: Sequence[Trial], names: Sequence[str]) -> list[str]:
    """Each failure and each note. One bad value spoils many settings alike, so they share a sentence."""
    labels: dict[tuple[bool, str], list[str]] = {}
    for trial in trials:
        if text := trial.failure or trial.note:
            labels.setdefault((trial.failure is not None, text), []).append(trial.label(names))
    sentences = []
    for (failed, text), (first, *others) in labels.items():
        who = f"{first} and {counted(len(others), 'other setting')}" if others else first
        sentences.append(f"{who} failed: {text}" if failed else f"With {who}: {text}")
    return sentences


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def edges(trials: Sequence[Trial], listed: Mapping[str, Sequence[Any]]) -> list[str]:
    """A sentence for each option whose best value is the lowest or the highest that was listed."""
    best, sentences = best_of(trials), []
    for name, values in listed.items():
        if name not in best.values or not all(map(_is_number, values)):
            continue
        value = best.values[name]
        others = [trial.auroc for trial in finished(trials) if trial.values.get(name, value) != value]
        # If another value does just as well, the option has stopped mattering. And few options go below 0.
        if others and max(others) < best.auroc and value in (min(values), max(values)) and value != 0:
            edge, beyond = ("highest", "higher") if value == max(values) else ("lowest", "lower")
            sentences.append(
                f"{best.label([name])} is the {edge} value listed, so a {beyond} one may be better, if there is one."
            )
    return sentences


def caveats(trials: Sequence[Trial], rows: int, folds: int) -> list[str]:
    """What a reader of the table must know."""
    scored = f"AUROC is of {rows:,} training rows in {folds} folds, each row scored by the model of the other folds."
    if (count := len(finished(trials))) < 2:
        return [scored]
    return [
        scored,
        "The 95% intervals are paired. They are somewhat narrow, since they leave out the luck of training and are not "
        "widened for the number of settings.",
        f"The best of {count:,} settings looks better than it is, since the same rows chose it and scored it. Quote "
        "its AUROC on test rows, which had no part in the choice.",
    ]
