"""The global model at a coordinator that did not train it: one that abstained, or one that has no rows."""

from collections.abc import Mapping
from typing import Any

from aggregators.coordinator.handshake import HANDSHAKE
from aggregators.coordinator.runs import MAX_RUNS
from aggregators.pipeline.meta import CommunicationId
from clients.errors import RunError
from clients.model.model import Model
from clients.run.clinic import replay
from clients.run.exchange import calibrates
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from clients.tasks.agreement import task_difference
from us130_app.runtime.sdk import system_settings
from us130_app.tool.team import Team


def plan_from_terms(terms: Mapping[str, str], exchanges: int, team: Team) -> Plan:
    """The plan that the clinics agreed on in a handshake."""
    plan = team.plan(RunSpec.from_terms(terms), exchanges)
    # The model's numbers are for the clinics' columns, and it would be saved under the coordinator's.
    if plan.terms()["encoder_version"] != terms["encoder_version"] or task_difference(plan.task, terms):
        raise RunError("the coordinator encodes rows unlike the clinics, so it has no model; use one image everywhere")
    # Replies may hold only how far the model has moved, so the coordinator's must be the same from the start.
    if not plan.learner.terms(plan.model.template, plan.task.for_models).items() <= terms.items():
        raise RunError("the coordinator's own model is unlike the clinics', so it has none; use one image everywhere")
    return plan


def rebuilt(replies: list[dict[str, Any]], team: Team) -> Model:
    """The model of a run, from all its replies."""
    plan = plan_from_terms(replies[0]["plan"], replies[0]["exchanges"], team)
    return replay(plan, replies)


class Archive:
    """The aggregators' record of recent runs' replies."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._runs: dict[str, list[dict[str, Any]]] = {}

    @staticmethod
    def _run_of(reply: Mapping[str, Any]) -> str:
        return str(CommunicationId.parse(reply["communication_id"]).run or reply.get("run"))

    def record(self, reply: dict[str, Any]) -> None:
        run = self._run_of(reply)
        if reply["status"] == "ok" and (run in self._runs or reply["aggregator"] == HANDSHAKE):
            self._runs.setdefault(run, []).append(reply)
            for stale in list(self._runs)[:-MAX_RUNS]:
                self._runs.pop(stale, None)

    def save_model(self, aggregated: Mapping[str, Any]) -> str | None:
        """Write the model of the run that `aggregated` ended, where the app's `_load` reads it."""
        replies = self._runs.get(self._run_of(aggregated), [])
        if not any(map(calibrates, replies)):
            return None
        return rebuilt(replies, self._team).save(system_settings.model_dir).name
