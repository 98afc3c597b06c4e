"""The sentences about which of several runs is best. They rest on each run's `standing` alone."""

from collections.abc import Sequence

from us130_app.evidence.findings import Findings, Standing, terms_of
from us130_app.report.rows import judged_on
from us130_app.report.verdicts import WORSE, capitalized, judge, named, short_titles, span

QUESTION = "Which is best?"


def ranked(runs: Sequence[Findings]) -> list[tuple[Findings, Standing]]:
    """The runs that have a standing, in their own order."""
    return [(run, standing) for run in runs if (standing := run["standing"])]


def by_attack(runs: Sequence[Findings]) -> dict[str, list[Findings]]:
    found: dict[str, list[Findings]] = {}
    for run in runs:
        found.setdefault(run["attack"]["kind"] if run["attack"] else "no attack", []).append(run)
    return found


def _among(rivals: Sequence[Findings]) -> list[str]:
    """Of runs under one attack: the best and its ties, and then the runs that are clearly behind."""
    names = [name for name, run in zip(short_titles(rivals), rivals, strict=True) if run["standing"]]
    standings = dict(zip(names, (standing for _, standing in ranked(rivals)), strict=True))
    best = next(name for name, standing in standings.items() if standing["is_best"])
    value = standings.pop(best)["value"]
    title = terms_of(rivals[0]).lead.title
    behind = [name for name, standing in standings.items() if judge(standing["versus_best"]) == WORSE]
    ties = [name for name in standings if name not in behind]
    gaps = {name: value - standing["value"] for name, standing in standings.items()}
    lead = f"clearly ahead of {named(behind, 'run')}, by {span([gaps[name] for name in behind], '.4f')}"
    if not ties:
        return [f"{best} is best, with {title} {value:.4f}: {lead}."]
    margin = span([gaps[name] for name in ties], ".4f")
    tie = f"{best} has the highest {title}, {value:.4f}, but ties with {named(ties, 'run')} ({margin} behind)."
    return [tie, f"It is {lead}."] if behind else [tie]


def which_is_best(runs: Sequence[Findings]) -> str | None:
    """None if no two runs are rivals."""
    contests = {attack: rivals for attack, rivals in by_attack(runs).items() if len(rivals) > 1}
    if not contests:
        return None
    if runs[0]["too_few_rows"]:
        return f"This cannot be told: {judged_on(runs[0]).no_verdict}."
    decided = {attack: _among(rivals) for attack, rivals in contests.items() if len(ranked(rivals)) > 1}
    if not decided:
        return "This cannot be told: no two rivals finished under every seed."
    if len(by_attack(runs)) == 1:
        return " ".join(*decided.values())
    return " ".join(f"Under {attack}, {sentences[0]}" for attack, sentences in decided.items())


def caveats(runs: Sequence[Findings]) -> list[str]:
    """What a reader of the standings must know."""
    if len(standing := ranked(runs)) < 2:
        return []
    seeds = len(standing[0][0]["seeds"])
    lines = [
        f"{capitalized(terms_of(runs[0]).lead.title)} is the mean over {seeds} seeds. "
        "The 95% intervals are paired, and include the spread over seeds."
        if seeds > 1
        else "The 95% intervals are paired, but with one seed they leave out the luck of training.",
        f"The best of several runs is flattered, since the same {judged_on(runs[0]).rows} chose it.",
    ]
    if failed := [name for name, run in zip(short_titles(runs), runs, strict=True) if not run["standing"]]:
        lines.append(f"Not ranked, for failing under some seed: {named(failed, 'run')}.")
    return lines
