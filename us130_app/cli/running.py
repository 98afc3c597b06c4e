"""What `us130 run` does."""

from pathlib import Path
from typing import Any

from clients.learners.choice import Named
from clients.run.options import parse_options
from clients.run.plan import Plan
from clients.run.spec import RunSpec
from us130_app.cli.code import named_aggregators, named_models
from us130_app.cli.scenario import Scenario, introduce, name_the_faulty
from us130_app.cli.terminal import say, table
from us130_app.report.odds_ratios import clearest, effects_of
from us130_app.report.verdicts import title
from us130_app.runtime.progress import progress
from us130_app.simulation.baselines import workers_for
from us130_app.simulation.folder import choose_folder
from us130_app.simulation.guarantee import too_few_patients
from us130_app.simulation.result import Result
from us130_app.simulation.study import Study


def _show_drivers(result: Result) -> None:
    findings, terms = result.findings, result.model.task.target.terms
    effects, caveat = effects_of(findings)
    if effects:
        columns = ("feature", terms.effect.name, "standard_error", "ci_low", "ci_high", "note")
        lines = ([line[name] for name in columns] for line in clearest(effects, 10))
        error = "SE (log)" if terms.effect.ideal else "SE"
        table([f"clearest effects (all: {terms.effects}.csv)", terms.effect.title, error, "95% from", "to", ""], lines)
        say(caveat)
    elif findings["too_few_rows"]:
        return
    elif used := [line["feature"] for line in findings["importance"] if line["importance"]]:
        say(f"Most important: {'; '.join(used[:4])}.")


def run(
    scenario: Scenario,
    model: str | None,
    aggregator: str | None,
    options: list[str],
    attackers: int | None,
    attack: str | None,
    baselines: bool,
    leave_one_out: bool,
    out: Path | None,
    **settings: Any,
) -> None:
    (chosen,), (learner,) = named_aggregators([aggregator or ""]).items(), named_models([model]) if model else [None]
    spec = RunSpec(model=learner, aggregator=Named(*chosen), options=parse_options(options), **settings)
    plan = Plan.of(spec, scenario.task)
    out = choose_folder(out, plan.model.name, scenario.data, [f"{plan.task.target.terms.effects}.csv"])
    study = Study.of(scenario.reader()(spec.seed), plan, attackers, attack)
    if leave_one_out:
        study.require_one_to_spare()
    introduce(study.federation)
    say(*study.warnings)
    if study.attackers:
        name_the_faulty([study.attack or ""], study.attackers)
    with progress(command=True) as shown, workers_for(study.federation) as workers:
        result = study.complete(workers, shown, baselines, leave_one_out)
    report = result.save(out)
    figures = result.table()
    table([title(result.metrics), *figures.columns], figures.itertuples())
    # The clinics warn of too few patients from their noisy count. That stays in the report, but is printed only once.
    repeated = result.run.record.too_few_patients
    say(*(line for line in result.remarks() if line != repeated or not too_few_patients(study.federation, plan)))
    _show_drivers(result)
    say(f"Model and figures: {out}", f"Report: {report}")
