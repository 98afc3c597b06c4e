"""Several models and aggregators on the same clinics, and over several seeds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from aggregators.errors import printable
from aggregators.pipeline.aggregator import COORDINATORS_OPTIONS
from aggregators.registry import as_aggregator
from clients.errors import InputError, RunError
from clients.learners.choice import Choice, choose
from clients.run.plan import Plan, fitting_aggregators
from clients.run.privacy import Privacy
from clients.storage import json_text
from clients.tables.task import Task
from clients.us130.task import US130
from us130_app.data.partitions import Federation
from us130_app.report.analysis import Baselines
from us130_app.report.answer import answer
from us130_app.report.page import render
from us130_app.simulation.folder import FOLDER_VERSION, write_folder
from us130_app.simulation.study import Progress, Study, make_plan, train_baselines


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


def compare(
    federation_for: Callable[[int], Federation],
    plans: dict[int, list[Plan]],
    attackers: int | None,
    attack: str | None,
    progress: Progress,
) -> tuple[list[dict[str, Any]], list[str]]:
    """The findings of the first seed's runs, each with its AUROC under every seed; and the runs that failed."""
    findings: dict[tuple[str, str], dict[str, Any]] = {}
    failures = []
    for seed, seeded in plans.items():
        federation = federation_for(seed)
        baselines: dict[str, Baselines] = {}

        def shown(label: str, done: int, total: int, seed: int = seed) -> None:
            progress(f"{label} (seed {seed})" if len(plans) > 1 else label, done, total)

        for study in [Study.of(federation, plan, attackers, attack) for plan in seeded]:
            model, aggregator = key = study.plan.model.name, study.plan.aggregator_name
            try:
                result = study.run(shown)
            except RunError as error:  # one diverging run must not cost the others
                failures.append(f"{model} with {aggregator} (seed {seed}) failed: {error}")
                continue
            if model not in baselines:
                baselines[model] = train_baselines(federation, study.plan, shown)
            result = replace(result, baselines=baselines[model])
            if key not in findings:
                findings[key] = study.with_cost_of_privacy(result, shown).findings | {"seeds": []}
            figures = {name: result.metrics[name]["auroc"] for name in ("federated", "pooled")}
            local = {name: own["auroc"] for name, own in result.metrics["local"].items()}
            findings[key]["seeds"].append({"seed": seed, "local": local} | figures)
    if not findings:
        raise InputError(failures[0])
    return list(findings.values()), failures


def save_comparison(findings: list[dict[str, Any]], failures: list[str], out: Path) -> Path:
    content = {"format_version": FOLDER_VERSION, "data": findings[0]["data"], "answer": answer(findings)}
    content |= {"failed_runs": failures, "runs": findings}
    write_folder(out, {"report.json": json_text(content), "report.html": render(findings, failures)})
    return out / "report.html"
