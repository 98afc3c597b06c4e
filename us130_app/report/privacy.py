"""The privacy of a run: as figures for metrics.json, and in plain words for the report."""

import json
from collections.abc import Mapping
from typing import Any

from clients.privacy.cover import MAX_EXPOSURES
from clients.run.plan import Plan
from clients.run.record import Record
from us130_app.evidence.findings import target_of, terms_of
from us130_app.report import guarantee

Facts = Mapping[str, Any]

#: By the family of the payloads: what training shows of the rows behind one, and what follows from that.
_STATISTICS = {
    "hessian": (
        "exact counts and outcomes for every pair of levels",
        "A level that only one {row} has gives away that {row} whole, with its outcome.",
    ),
    "histograms": (
        "counts and gradient sums for every node, feature and bin",
        "A bin that holds one {row} gives away its outcome.",
    ),
    "trees": ("trees, with each node's event rate", "A leaf of few {row}s gives away their outcomes."),
    "other": ("the statistics that the model asks for", "They may give away single {row}s."),
    "dense": ("the model's parameters or their change", "A rare level's parameter shows that somebody has it."),
}
_SCREENED = " Screening told them whom it named, and which columns rest on one or two clinics."
_GROVES = " For screening it saw how each clinic's trees fit each other's rows, where a tree can single out one {row}."
#: What still follows from them under `min_cell`.
_UNDER_MIN_CELL = {
    "hessian": "A pair of levels may still be one {row}'s, and give away its outcome.",
    "histograms": "Clinics held back thin bins, but subtracting sums from one another can show what was held back.",
}
_GROUPS_LEAVE_WHOLE = "A group that loses a clinic is left out of every later total. "
_TOTALS_ONLY = (
    "min_cell merges the levels that are rare in the total. Without secure, the coordinator sees each clinic's own "
    "payload, in which a level may still be one patient's."
)
_WHO_COORDINATES = "The coordinator is a clinic that the platform draws, or the platform itself."


def account(plan: Plan, record: Record) -> dict[str, Any]:
    """The `privacy` of metrics.json, without its `cost`."""
    family = plan.learner.family_for(plan.contract) or ""
    is_dense = "mean" in plan.contract.methods or "rule" in plan.contract.options
    return {
        "kind": plan.task.kind,
        "secure": plan.privacy.secure,
        "epsilon": None,
        "delta": None,
        "unit": None,
        "min_cell": plan.privacy.smallest_cell,
        "policy": plan.spec.policy.model_dump(exclude_defaults=True),
        "payloads": "dense" if is_dense else family if family in _STATISTICS else "other",
        "releases": [{"name": name, "exchanges": count, "share": None} for name, count in record.exchanges.items()],
        "secure_sum": record.secure_sum(),
        "cost": None,
    } | guarantee.account(plan, record)


def sentences(run: Facts, task: Mapping[str, Any], withholds: bool = False) -> dict[str, str]:
    """By question, its answer. `task` has the task's words. `withholds` is for a tool that uploads no row."""
    privacy, row, simulated = run["privacy"], task["row"], "partition" in run["data"]
    if privacy["epsilon"]:
        answers = guarantee.sentences(privacy, row, simulated)
    else:
        answers = {
            "What could the coordinator learn?": _coordinator(privacy, row, bool(task.get("groups"))),
            "What could the other clinics learn?": _other_clinics(privacy),
            "What is not covered?": _not_covered(privacy, row, simulated, withholds),
        }
    if run.get("screening"):
        answers["What could the other clinics learn?"] += _SCREENED
        if privacy["payloads"] == "trees":
            answers["What could the coordinator learn?"] += _GROVES.format(row=row)
    if not simulated:
        answers["What could the coordinator learn?"] += f" {_WHO_COORDINATES}"
    if privacy["cost"]:
        answers["What did it cost?"] = _cost(privacy)
    return answers


def remarks(privacy: Facts, simulated: bool = True) -> list[str]:
    """The short form, for a terminal or a notebook."""
    lines, summed = [], privacy["secure_sum"]
    if summed:
        lines.append(
            f"Secure session {summed['session'][:16]}: the coordinator saw only totals over {_behind(summed)}."
        )
    if privacy["epsilon"]:
        lines += guarantee.remarks(privacy, simulated)
    elif summed and summed["left"]:
        lines.append(_leavers(summed))
    if policy := privacy.get("policy"):
        keys = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in policy.items())
        lines.append(f"The policy in force: {keys}.")
    if privacy.get("min_cell") and not summed:
        lines.append(f"Warning: {_TOTALS_ONLY}")
    if privacy["cost"]:
        lines.append(_cost(privacy))
    return lines


def _evaluated(privacy: Facts) -> bool:
    """Whether the run ended with figures on all clinics' held-out rows, as the tool's does."""
    return any(release["name"] == target_of(privacy).evaluated_by for release in privacy["releases"])


def _coordinator(privacy: Facts, row: str, has_groups: bool) -> str:
    statistics, consequence = (text.format(row=row) for text in _STATISTICS[privacy["payloads"]])
    summed, fewest = privacy["secure_sum"], privacy.get("min_cell")
    if fewest and summed:
        consequence = f"Levels with under {fewest} patients at the other clinics were merged first, by their counts."
        consequence += f" {_UNDER_MIN_CELL.get(privacy['payloads'], '').format(row=row)}".rstrip()
    elif fewest:
        consequence += f" The option {_TOTALS_ONLY}"
    target = target_of(privacy)
    statistics += f", and {target.terms.last_sums}"
    if summed:
        lines = [_sums_only(summed, statistics), consequence]
    else:
        lines = [f"All that each clinic sent: its exact number of rows, {statistics}.", consequence]
    if fewest:
        lines.append(f"Each clinic counted scores in bins of at least {fewest} patients.")
    elif target.has_classes:
        lines.append(
            f"Scores are counted so finely that whoever knows one {row}'s features can often read its outcome."
        )
    if _evaluated(privacy) and not target.has_classes:
        lines.append(f"For the evaluation, it saw a few sums of the held-out {row}s' outcomes and errors.")
    elif _evaluated(privacy):
        lines.append(f"For the evaluation, it saw the held-out {row}s' outcomes by risk score too.")
        if has_groups and fewest:
            lines.append("Of each group that was large enough, it saw four totals, by outcome and by flag.")
        elif has_groups and summed:
            lines.append(
                "Of each group it saw only four totals, by outcome and by flag. Those tie a risk to a group only "
                f"where the {row}s with that outcome and flag are all in that group, as a single one is."
            )
        elif has_groups:
            lines.append(f"It saw those for each group as well, which can list each {row}'s groups, risk and outcome.")
    if not summed:
        lines.append("With secure sums (--secure), it would see only totals over the clinics.")
    elif summed["left"]:
        lines.append(_leavers(summed))
    return " ".join(lines)


def _behind(summed: Facts) -> str:
    if summed["groups"]:
        return f"{len(summed['groups'])} fixed groups of at least {summed['smallest_sum']} clinics"
    return f"{'at least ' if summed['left'] else ''}{summed['smallest_sum']} clinics"


def _sums_only(summed: Facts, statistics: str) -> str:
    others = summed["colluders"] - 1
    allies = f", even with the help of {others} more {'clinic' if others == 1 else 'clinics'}" if others else ""
    return (
        f"Which clinics took part, and totals over {_behind(summed)}: the number of rows, {statistics}. "
        f"It could subtract its own part, but could not read another clinic's payload{allies}. "
        f"{_GROUPS_LEAVE_WHOLE if summed['groups'] else ''}"
        "The totals are exact, so what is rare in a whole total still shows."
    )


def _leavers(summed: Facts) -> str:
    names = [item["clinic"] for item in summed["left"]]
    listed = ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
    return f"{listed} left during the run. Totals from before and after a clinic leaves can show what it had sent."


def _other_clinics(privacy: Facts) -> str:
    if privacy["secure"]:
        lines = ["The global model after every round, which clinics took part or left, and the total of all rows."]
    else:
        shared = "Every clinic's trees" if privacy["payloads"] == "trees" else "The global model after every round"
        lines = [f"{shared}, each clinic's rounded weight, why any payload was set aside, and the total of all rows."]
    if privacy["payloads"] == "histograms" and target_of(privacy).has_classes:
        lines.append("That total is rounded, but boosting's starting score gives it exactly, and the total of events.")
    elif privacy["payloads"] == "histograms":
        lines.append("That total is sent rounded, but boosting's exact scores may give it back.")
    else:
        lines.append("That total is sent rounded.")
    if _evaluated(privacy):
        exact = ", whose rates are exact enough to give back the counts behind them"
        lines.append(f"They also got the figures across all clinics{exact if target_of(privacy).has_classes else ''}.")
    return " ".join(lines)


def _not_covered(privacy: Facts, row: str, simulated: bool, withholds: bool) -> str:
    summed, prediction = privacy["secure_sum"], terms_of(privacy).prediction
    lines = ["Nothing here has noise, so no patient has a guarantee: the model itself can show whose rows it saw."]
    if summed:
        lines += [
            "Secure sums assume a coordinator that follows the protocol, and passes on the clinics' true keys; every "
            f"clinic's report must show the session {summed['session'][:16]}.",
            "A clinic refuses a roster with ids that the platform did not name. Totals from before and after a "
            f"departure can show what the leaver sent, so a run stops after more than {MAX_EXPOSURES} such departures.",
            "A clinic that lies within a total cannot be traced. No cryptographer has reviewed this design.",
        ]
    if simulated:
        lines.append(
            "This is a simulation. Its local and pooled models, its figures and the clinics' sizes on this page "
            "were worked out from the rows themselves, outside any protection."
        )
    elif summed or withholds:
        lines.append(
            "The platform stores this clinic's metrics, log and outputs. They hold its own sizes and figures, rounded "
            f"and withheld for few rows, and name no {row}. It also gets the figures across all clinics."
        )
    else:
        lines.append(
            f"This clinic's own figures and log, and the id and {prediction} of each held-out {row}, go to the "
            "platform, outside any protection."
        )
    return " ".join(lines)


def _cost(privacy: Facts) -> str:
    cost, summed = privacy["cost"], privacy["secure_sum"]

    def pair(name: str, style: str, unit: float = 1) -> str:
        values = (cost[name][side] for side in ("with", "without"))
        return " against ".join("none" if value is None else format(value / unit, style) for value in values)

    change = cost["largest_change_in_risk"]
    terms = terms_of(privacy)
    noun = terms.prediction
    moved = f"no row's {noun} differs by more than {change:.1e}" if change else f"every row keeps its {noun}"
    figures = ", ".join(f"{one.title} {pair(one.name, one.style)}" for one in (terms.lead, terms.error))
    spent = (
        f"It took {pair('exchanges', '.0f')} exchanges, {pair('bytes', '.1f', 1e6)} MB, "
        f"and roughly {pair('seconds', '.1f')} seconds."
    )
    if privacy["epsilon"]:
        return guarantee.cost(figures, spent)
    text = f"Compared with the same run without it, {moved}: {figures}. {spent}"
    if summed and summed["groups"]:
        return f"{text} The models differ because a secure median is over groups, and a plain one over clinics."
    return text
