"""The words for the settings that were tried."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from aggregators.errors import printable
from clients.targets.terms import Terms
from us130_app.evidence.findings import Figures, Interval
from us130_app.report.verdicts import WORSE, capitalized, counted, judge, span

BEST, TIE, FAILED = "best", "tie", "failed"


@dataclass(frozen=True)
class Trial:
    """How one setting did. Its figures are of all training rows, each scored by the model of the other folds."""

    values: dict[str, Any]
    terms: Terms
    #: Why it has no figures.
    failure: str | None = None
    #: What went amiss in a run that still gave a model: a clinic's absence, or else the learner's first note.
    note: str = ""
    figures: Figures = field(default_factory=dict)
    #: Its leading figure less the best one, paired.
    versus_best: Interval | None = None

    def figure(self, name: str) -> float:
        return float("nan") if (value := self.figures.get(name)) is None else value

    @property
    def lead(self) -> float:
        return self.figure(self.terms.lead.name)

    def label(self, names: Sequence[str]) -> str:
        return ", ".join(printable(f"{name}={self.values[name]}", 60) for name in names if name in self.values)


def finished(trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.failure is None]


def best_of(trials: Sequence[Trial]) -> Trial:
    """Of equals, the first that was listed."""
    return max(finished(trials), key=lambda trial: trial.lead)


def verdict(trial: Trial, best: Trial) -> str:
    if trial.failure is not None:
        return FAILED
    return BEST if trial is best else WORSE if judge(trial.versus_best) == WORSE else TIE


def which_is_best(trials: Sequence[Trial], names: Sequence[str]) -> str:
    best = best_of(trials)
    ties, behind = ([trial for trial in trials if verdict(trial, best) == kind] for kind in (TIE, WORSE))

    def gaps(rivals: list[Trial]) -> str:
        return span([best.lead - rival.lead for rival in rivals], ".4f")

    label, title, value = best.label(names), best.terms.lead.title, f"{best.lead:.4f}"
    if not ties and not behind:
        return f"Only {label} finished, with {title} {value}, so nothing was compared."
    if not behind and all(trial.lead == best.lead for trial in ties):
        return f"Every setting that finished has the same {title}, {value}, so the first is taken: {label}."
    lead = f"clearly ahead of {counted(len(behind), 'setting')}, by {gaps(behind)}"
    if not ties:
        return f"{label} is best, with {title} {value}: {lead}."
    others = f"{counted(len(ties), 'setting')} ({gaps(ties)} behind)"
    tie = f"{label} has the highest {title}, {value}, but ties with {others}."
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
        others = [trial.lead for trial in finished(trials) if trial.values.get(name, value) != value]
        # If another value does just as well, the option has stopped mattering. And few options go below 0.
        if others and max(others) < best.lead and value in (min(values), max(values)) and value != 0:
            edge, beyond = ("highest", "higher") if value == max(values) else ("lowest", "lower")
            sentences.append(
                f"{best.label([name])} is the {edge} value listed, so a {beyond} one may be better, if there is one."
            )
    return sentences


def caveats(trials: Sequence[Trial], rows: int, folds: int) -> list[str]:
    """What a reader of the table must know."""
    title = trials[0].terms.lead.title
    scored = (
        f"{capitalized(title)} is of {rows:,} training rows in {folds} folds, each row scored by the model of the "
        "other folds."
    )
    if (count := len(finished(trials))) < 2:
        return [scored]
    return [
        scored,
        "The 95% intervals are paired. They are somewhat narrow, since they leave out the luck of training and are not "
        "widened for the number of settings.",
        f"The best of {count:,} settings looks better than it is, since the same rows chose it and scored it. Quote "
        f"its {title} on test rows, which had no part in the choice.",
    ]
