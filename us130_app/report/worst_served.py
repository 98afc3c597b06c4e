"""The sentences about the group that the global model serves worst. They rest on `fairness` alone."""

from collections.abc import Sequence

from aggregators.errors import printable
from clients.targets.terms import Terms
from us130_app.evidence.fairness import RECALL
from us130_app.evidence.findings import Contrast, Fairness, Metrics, terms_of
from us130_app.report.verdicts import counted, named, short_titles

QUESTION = "Who is served worst?"
_RISKS_DIFFER = "Groups differ in risk, so a lower recall at one threshold need not be a fault of the model."


def _misfit(fit: Contrast, event: str, terms: Terms) -> str:
    group, others = (format(value, terms.balance.style) for value in (fit["group"], fit["others"]))
    if terms.is_risk:
        return f"it has {group} times the {event}s that the model expects, and everyone else {others} times"
    return f"its {terms.balance.title} is {group}, and everyone else's {others}"


def _of_one_run(found: Fairness, event: str, terms: Terms) -> str:
    compared = counted(len(found["groups"]), "group")
    if (worst := found["worst"]) is None:
        return f"Of {compared}, none has a lower recall than everyone else."
    opening, own = f"The worst-served group is '{printable(worst, 80)}'", found["groups"][worst]
    if found["figure"] == RECALL:
        recall = own[RECALL]
        figures = (
            f"the model flags {recall['group']:.0%} of its {event}s, and {recall['others']:.0%} of everyone else's"
        )
    else:
        figures = _misfit(own[found["figure"]], event, terms)
    if found["beyond_chance"]:
        caveat = f" {_RISKS_DIFFER}" if found["figure"] == RECALL else ""
        return f"{opening}, and that is beyond chance: {figures}.{caveat}"
    return f"{opening}: {figures}. Among {compared}, that is not beyond chance, which does not prove the model fair."


def worst_served(runs: Sequence[Metrics], event: str) -> str | None:
    """None if no group could be compared with everyone else. The runs share their rows, so that holds for all."""
    found = [own for run in runs if (own := run["fairness"])]
    if len(found) < 2:
        return _of_one_run(found[0], event, terms_of(runs[0])) if found else None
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
    return f"{text} {_RISKS_DIFFER}" if any(own["beyond_chance"] and own["figure"] == RECALL for own in found) else text
