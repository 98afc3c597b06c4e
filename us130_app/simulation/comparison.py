"""Several models, aggregators and attacks on the same clinics, and over several seeds."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from aggregators.errors import printable
from aggregators.pipeline.aggregator import COORDINATORS_OPTIONS
from aggregators.registry import as_aggregator
from clients.errors import InputError, RunError
from clients.evaluation import Ranking
from clients.learners.choice import Choice, choose
from clients.learners.networks.network import NetworkLearner
from clients.privacy.settings import Privacy
from clients.run.plan import Plan, fitting_aggregators
from clients.storage import json_text
from clients.tasks.task import Task
from clients.us130.task import US130
from us130_app.data.partitions import Federation
from us130_app.report.analysis import Baselines, Scored
from us130_app.report.answer import answer
from us130_app.report.findings import Findings, Seed
from us130_app.report.page import render
from us130_app.simulation.baselines import PendingBaselines, Progress
from us130_app.simulation.folder import FOLDER_VERSION, write_folder
from us130_app.simulation.result import Result
from us130_app.simulation.study import Study, make_plan
from us130_app.simulation.workers import Workers

#: Among several attacks, this stands for a run without any.
NO_ATTACK = "none"


def plans_for(
    models: Sequence[Any],
    aggregators: Mapping[str, Any],
    options: dict[str, Any],
    rounds: int | None,
    seed: int,
    task: Task = US130,
    privacy: Privacy | None = None,
) -> list[Plan]:
    """Each model with each of the aggregators that fits it, or with its own; each run with the options that it has.

    `aggregators` maps each name to itself, or to a team's own aggregator.
    """

    def plan(model: Choice, name: str, options: Mapping[str, Any]) -> Plan:
        return make_plan(model, aggregators.get(name), options, rounds, seed, name, task, privacy)

    def fits(model: Choice, name: str) -> bool:
        learner, own = model.learner, aggregators[name]
        if isinstance(own, str):
            return name in fitting_aggregators(learner)
        return not learner.incompatibility(as_aggregator(own).contract({}))

    models = [choose(model, task, seed) for model in models]
    fitting = {model: [name for name in aggregators if fits(model, name)] for model in models}
    for name in aggregators:
        if not any(name in names for names in fitting.values()):
            plan(models[0], name, {})  # raises, with the reason and the choices
    plans, unused = [], set(options)
    for model in models:
        for name in fitting[model] or [""]:
            # A rule's own options exist only once that rule is chosen.
            rule = {"rule": options["rule"]} if "rule" in options.keys() & plan(model, name, {}).option_names else {}
            known = plan(model, name, rule).option_names | COORDINATORS_OPTIONS
            plans.append(plan(model, name, {key: options[key] for key in options if key in known}))
            unused -= known
    if unused:
        raise InputError(f"option {printable(min(unused), 60)}: none of these runs has it; see `us130 list NAME`")
    return plans


def _studies(
    federation: Federation, plans: list[Plan], attackers: int | None, attacks: Sequence[str]
) -> tuple[list[Study], list[str]]:
    """Each plan under each attack that fits it; and why the others are not run. One that fits none is refused."""
    studies, skipped = [], []
    for plan in plans:
        plan.require_clinics(len(federation.readable), len(federation.clinics))
    if not attacks:
        return [Study.of(federation, plan, attackers, None) for plan in plans], []
    for attack in attacks:
        fault, refusals = (None, None) if attack == NO_ATTACK else (attackers, attack), []
        for plan in plans:
            try:
                studies.append(Study.of(federation, plan, *fault))
            except InputError as error:
                refusals.append(error)
        if len(refusals) == len(plans):
            raise refusals[0]
        skipped += [f"Not run: {error}." for error in refusals]
    return sorted(studies, key=lambda study: [plan is study.plan for plan in plans].index(True)), skipped


def _seed_line(result: Result) -> Seed:
    def auroc(model: Scored) -> float:
        return Ranking(model.probabilities, result.federation.test.labels).figures()[0]

    assert result.baselines.pooled is not None
    return {
        "seed": result.plan.seed,
        "local": {name: auroc(model) for name, model in result.baselines.local.items()},
        "federated": auroc(result.scored),
        "pooled": auroc(result.baselines.pooled),
    }


def _title(study: Study) -> tuple[str, str, str | None]:
    return study.plan.model.name, study.plan.aggregator_name, study.attack


def _results(studies: list[Study], workers: Workers, progress: Progress) -> Iterator[tuple[Study, Result | RunError]]:
    """Each study's result with its baselines, or why it failed. Runs of one model share their baselines."""
    # torch stays in the memory of every process that has used it. So networks come last, when all else is freed.
    studies = sorted(studies, key=lambda study: issubclass(study.plan.learner, NetworkLearner))
    # A finished study holds its model. So each is taken off this queue when its turn comes, and can then be freed.
    started, pending = deque[Callable[[], Result]](), {}
    for study in studies:
        started.append(study.start(workers, progress))
        if (model := study.plan.model.name) not in pending:
            pending[model] = PendingBaselines(study.federation, study.plan, workers)
    baselines: dict[str, Baselines] = {}
    for study in studies:
        try:
            result = started.popleft()()
        except RunError as error:  # one diverging run must not cost the others
            yield study, error
            continue
        if (model := study.plan.model.name) not in baselines:
            baselines[model] = pending.pop(model).result(progress)
        yield study, replace(result, baselines=baselines[model])


def compare(
    federation_for: Callable[[int], Federation],
    plans: dict[int, list[Plan]],
    attackers: int | None,
    attacks: Sequence[str],
    progress: Progress,
    workers: Workers,
    leave_one_out: bool = False,
) -> tuple[list[Findings], list[str]]:
    """The findings of the first seed's runs, each with its AUROC under every seed; and the runs that failed."""
    findings: dict[tuple[str, str, str | None], Findings | None] = {}
    failures: list[str] = []
    skipped: list[str] = []
    for seed, seeded in plans.items():

        def shown(label: str, done: int, total: int, seed: int = seed) -> None:
            progress(f"{label} (seed {seed})" if len(plans) > 1 else label, done, total)

        studies, skipped = _studies(federation_for(seed), seeded, attackers, attacks)
        if leave_one_out:
            for study in studies:
                study.require_one_to_spare()
        # The runs are reported in the order in which they were asked for, whatever the order of training.
        findings = dict.fromkeys(map(_title, studies)) | findings
        for study, result in _results(studies, workers, shown):
            model, aggregator, attack = key = _title(study)
            if isinstance(result, RunError):
                under = f" under {attack}" if attack else ""
                failures.append(f"{model} with {aggregator}{under} (seed {seed}) failed: {result}")
                continue
            if (found := findings[key]) is None:
                if leave_one_out:
                    result = study.with_each_left_out(result, shown)
                found = findings[key] = study.with_cost_of_privacy(result, shown).findings
            found["seeds"].append(_seed_line(result))
    if not any(findings.values()):
        raise InputError(failures[0])
    return [found for found in findings.values() if found], [*dict.fromkeys(skipped), *failures]


def save_comparison(
    findings: list[Findings], failures: list[str], out: Path, cohort: dict[str, Any] | None = None
) -> Path:
    content = {"format_version": FOLDER_VERSION, "data": findings[0]["data"], "answer": answer(findings)}
    content |= {"failed_runs": failures, "runs": findings}
    write_folder(out, {"report.json": json_text(content), "report.html": render(findings, failures, cohort=cohort)})
    return out / "report.html"
