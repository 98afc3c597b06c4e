"""What screening found in a run, from the report of its last training round."""

from collections.abc import Mapping
from typing import Any

from aggregators.errors import printable
from aggregators.pipeline.screening import SCREENING, Screening
from clients.messages import checked
from clients.run.plan import Plan
from clients.run.screening import place_names
from us130_app.evidence.findings import Screened


def skipped(report: Mapping[str, Any]) -> list[str]:
    """The note on why a round was not screened, if screening was asked for."""
    why = checked(Screening, report[SCREENING]).skipped if SCREENING in report else None
    return [printable(why, 200)] if why else []


def screened(report: Mapping[str, Any], plan: Plan, own_id: str | None = None) -> Screened:
    if SCREENING not in report or not (found := checked(Screening, report[SCREENING])).rounds:
        return {"suspects": [], "screening": None}
    names = place_names(plan.task.for_models, plan.learner.family_for(plan.contract))
    suspects = [one.model_dump() | {"clinic": printable(one.clinic, 256)} for one in found.suspects]
    return {
        "suspects": [one["clinic"] for one in suspects],
        "screening": {
            "mode": found.mode,
            "clinics": found.clinics,
            "rounds": found.rounds,
            "suspects": suspects,
            "unchecked": list(dict.fromkeys(names[place] for place in found.unchecked if place < len(names))),
            "rates": bool(plan.task.rates),
            "own_id": own_id,
        },
    }
