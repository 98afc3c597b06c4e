"""The sentences about the group that the global model serves worst. They rest on `fairness` alone."""

from collections.abc import Sequence

from aggregators.errors import printable
from us130_app.evidence.findings import Fairness, Metrics
from us130_app.report.verdicts import counted, named, short_titles

QUESTION = "Who is served worst?"
_RISKS_DIFFER = "Groups differ in risk, so a lower recall at one threshold need not be a fault of the model."


def _of_one_run(found: Fairness, event: str) -> str:
    compared = counted(len(found["groups"]), "group")
    if (worst := found["worst"]) is None:
        return f"Of {compared}, none has a lower recall than everyone else."
    opening, own = f"The worst-served group is '{printable(worst, 80)}'", found["groups"][worst]
    if found["figure"] == "observed_expected":
        fit = own["observed_expected"]
        return (
            f"{opening}, and that is beyond chance: it has {fit['group']:.2f} times the {event}s that the model "
            f"expects, and everyone else {fit['others']:.2f} times."
        )
    recall = own["recall"]
    figures = f"the model flags {recall['group']:.0%} of its {event}s, and {recall['others']:.0%} of everyone else's"
    if found["beyond_chance"]:
        return f"{opening}, and that is beyond chance: {figures}. {_RISKS_DIFFER}"
    return f"{opening}: {figures}. Among {compared}, that is not beyond chance, which does not prove the model fair."


def worst_served(runs: Sequence[Metrics], event: str) -> str | None:
    """None if no group could be compared with everyone else. The runs share their rows, so that holds for all."""
    found = [own for run in runs if (own := run["fairness"])]
    if len(found) < 2:
        return _of_one_run(found[0], event) if found else None
    names: dict[tuple[str, bool], list[str]] = {}
    for name, own in zip(short_titles(runs), found, strict=True):
        if own["worst"]:
            names.setdefault((own["worst"], own["beyond_chance"]), []).append(name)
    if not names:
        return "In no run has any group a lower recall than everyone else."
    parts = [
        f"'{printable(group, 80)}' in {'every run' if len(own) == len(runs) else named(own, 'run')}, "
        f"which is {'' if is_clear else 'not '}beyond chance"
        for (group, is_clear), own in sorted(names.items(), key=lambda item: (not item[0][1], -len(item[1])))
    ]
    text = f"The worst-served group is {'; and '.join(parts)}."
    return (
        f"{text} {_RISKS_DIFFER}" if any(own["beyond_chance"] and own["figure"] == "recall" for own in found) else text
    )
