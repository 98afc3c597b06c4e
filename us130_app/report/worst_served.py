"""The sentences about the group that the global model serves worst. They rest on `fairness` alone."""

from collections import Counter
from collections.abc import Sequence

from aggregators.errors import printable
from us130_app.evidence.findings import Fairness, Metrics
from us130_app.report.verdicts import counted, named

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
    """None if no group could be compared with everyone else."""
    found = [own for run in runs if (own := run["fairness"])]
    if len(found) < 2:
        return _of_one_run(found[0], event) if found else None
    counts = Counter(own["worst"] for own in found if own["worst"])
    if not counts:
        return "In no run has any group a lower recall than everyone else."
    worst, count = counts.most_common(1)[0]
    clear = [own for own in found if own["beyond_chance"]]
    text = (
        f"The worst-served group is '{printable(worst, 80)}' in {count} of {len(found)} runs, "
        f"and that is beyond chance in {sum(own['worst'] == worst for own in clear) or 'none'}"
    )
    if others := list(dict.fromkeys(f"'{own['worst']}'" for own in clear if own["worst"] != worst)):
        text += f"; in other runs it is {named(others, 'other group')}, beyond chance"
    return f"{text}. {_RISKS_DIFFER}" if any(own["figure"] == "recall" for own in clear) else f"{text}."
