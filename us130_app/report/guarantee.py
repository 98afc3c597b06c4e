"""What a run under `epsilon` guarantees: as figures for metrics.json, and in plain words."""

import math
from collections.abc import Mapping
from typing import Any

from clients.run.plan import Plan
from clients.run.record import Record

Facts = Mapping[str, Any]
#: Beyond this, the bound on the odds is in the tens of thousands.
_MEANINGFUL_EPSILON = 10


def account(plan: Plan, record: Record) -> dict[str, Any]:
    """What `epsilon` changes in the `privacy` of metrics.json. The releases are read from a clinic's ledgers."""
    privacy = plan.privacy
    if privacy.epsilon is None:
        return {}
    releases = [line | {"patients": whose} for whose, ledger in record.ledgers.items() for line in ledger.statement()]
    unit = "patient" if plan.task.patient else "row"
    return {"epsilon": privacy.epsilon, "delta": privacy.delta, "rho": privacy.rho, "unit": unit, "releases": releases}


def sentences(privacy: Facts, row: str, simulated: bool) -> dict[str, str]:
    """By question, its answer. `row` is the task's word for one."""
    return {
        "What is guaranteed?": _promise(privacy, row),
        "What could the coordinator learn?": _coordinator(privacy),
        "What could the other clinics learn?": (
            "The same noisy totals over all clinics, the model that they give, and which clinics took part or left."
        ),
        "What is not covered?": " ".join(_limits(privacy, simulated)),
    }


def remarks(privacy: Facts, simulated: bool) -> list[str]:
    """The short form, for a terminal or a notebook."""
    covered = "all that the clinics sent, and the model"
    outside = "; this simulation's baselines, adapted models and test figures are outside it" if simulated else ""
    return [
        f"Differential privacy: {_budget(privacy)} for each {privacy['unit']} at one clinic. It covers {covered}"
        f"{outside}. Another run spends the budget again.",
        *weaker(privacy),
    ]


def cost(figures: str, spent: str) -> str:
    return (
        f"Compared with the same model's ordinary training on the same clinics, without noise or masks: {figures}. "
        f"{spent} The noise is new in every run, so a second run gives somewhat different figures."
    )


def _budget(privacy: Facts) -> str:
    return f"epsilon {privacy['epsilon']:g} and delta {privacy['delta']:g}"


def _promise(privacy: Facts, row: str) -> str:
    whose = (
        f"one patient, with all of that patient's {row}s at one clinic," if privacy["unit"] == "patient" else "one row"
    )
    shares = ", ".join(
        f"{line['name']} {100 * line['share']:.3g}%" for line in privacy["releases"] if line["patients"] == "training"
    )
    text = (
        f"Differential privacy, with {_budget(privacy)}. Adding or removing {whose} changes the chance of any result "
        f"of this run by a factor of at most {math.exp(min(privacy['epsilon'], 700)):.3g}, plus delta. That covers "
        "every total that the clinics sent, and all that follows from those: the model, its calibration and its "
        f"threshold. The budget went to {shares}."
    )
    if any(line["patients"] == "held-out" for line in privacy["releases"]):
        text += " The held-out patients are others, and the AUROC across clinics spent a whole budget of theirs."
    return " ".join([text, *weaker(privacy)])


def _coordinator(privacy: Facts) -> str:
    totals = "the number of patients, their mean row, their gradients, and their outcomes by risk score"
    if not (summed := privacy["secure_sum"]):
        return f"Which clinics took part, and from each, with noise: {totals}. Each added the whole noise itself."
    allies = summed["colluders"] - 1
    assumed = "no clinic helps the coordinator"
    if allies:
        assumed = f"at most {allies} {'clinic helps' if allies == 1 else 'clinics help'} the coordinator"
    return (
        f"Which clinics took part, and noisy totals over at least {summed['smallest_sum']} of them: {totals}. Each "
        f"clinic added a share of the noise. The shares are enough even without the coordinator's own, as long as "
        f"{assumed} by revealing secrets or leaving out noise."
    )


def weaker(privacy: Facts) -> list[str]:
    """Why some patients have less than the run's epsilon suggests."""
    lines = []
    if privacy["epsilon"] > _MEANINGFUL_EPSILON:
        lines.append(f"An epsilon above {_MEANINGFUL_EPSILON} promises next to nothing.")
    if privacy["unit"] == "row":
        lines.append("The task names no patient column, so a person with several rows has a weaker guarantee.")
    if shared := privacy.get("shared_patients"):
        lines.append(
            f"{shared['patients']:,} patients have rows at several clinics. For one who is at "
            f"{shared['most_clinics']}, which is the most here, epsilon is up to {shared['epsilon']:g}."
        )
    return lines


def _limits(privacy: Facts, simulated: bool) -> list[str]:
    lines = [
        "The guarantee is for this run alone: every further run on the same patients adds to their epsilon, and so "
        "does every further clinic that holds the same patient. It does not hide what is true of patients in general.",
        "Outside it are whether a clinic could read its file and stayed in the run, how long it took, whether its rows "
        "were made up, and any choice of task or settings that was made by looking at these patients.",
    ]
    if summed := privacy["secure_sum"]:
        lines.append(
            "The shares of noise rely on the secure sum, and so on a coordinator that passes on the clinics' true "
            f"keys; every clinic's report must show the session {summed['session'][:16]}."
        )
    if simulated:
        lines.append(
            "This is a simulation. Its baselines, adapted models and test figures, the importance of features, the "
            "clinics' sizes and the notes on the data were worked out from the rows themselves, and are outside the "
            "guarantee."
        )
    else:
        lines.append("Predictions that the model later makes for a row describe that row, and are outside it too.")
    return [*lines, "No cryptographer has reviewed this design."]
