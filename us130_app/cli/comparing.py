"""What `us130 compare` does."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from clients.learners.catalogue import learner_named, models_for
from clients.learners.choice import Named
from clients.run.options import parse_options
from clients.run.spec import RunSpec
from us130_app.cli.code import listed, named_aggregators, named_models
from us130_app.cli.scenario import Scenario, introduce, name_the_faulty
from us130_app.cli.terminal import say, table
from us130_app.evidence.findings import Findings, terms_of
from us130_app.report import best
from us130_app.report.answer import answer
from us130_app.report.rows import folds_of
from us130_app.report.verdicts import UNCLEAR, ends, judge, title
from us130_app.runtime.progress import progress
from us130_app.simulation.compared import Comparison
from us130_app.simulation.comparison import Lineup
from us130_app.simulation.folder import RUNS_FILE, choose_folder


def _versus(run: Findings, first: Findings, has_rivals: bool) -> str | None:
    """Against the best of its rivals; or, if the runs differ only in their attacks, against the first."""
    if not (standing := run["standing"]):
        return None
    if standing["is_best"] if has_rivals else run is first:
        return "the highest" if has_rivals else "the first"
    gap = standing["versus_best"] if has_rivals else standing["versus_first"]
    if gap is None:
        return None
    return f"{'tie' if judge(gap) == UNCLEAR else judge(gap)}, {gap['value']:+.4f} ({ends(gap, '+.4f')})"


def _show(comparison: Comparison) -> None:
    runs, answers = comparison.runs, answer(comparison.runs)
    if has_rivals := best.QUESTION in answers:
        say(f"{best.QUESTION} {answers.pop(best.QUESTION)}")
    means = comparison.table().groupby(["model", "aggregator", "attack"], sort=False)
    lead = terms_of(runs[0]).lead
    values = means[[f"local_{lead.name}", lead.name, f"pooled_{lead.name}"]].mean().to_numpy().tolist()
    header = [f"{lead.title} out of fold" if folds_of(runs[0]) else lead.title, "local (mean)", "federated", "pooled"]
    lines = [[title(run), *own] for run, own in zip(runs, values, strict=True)]
    if len(ranked := best.ranked(runs)) > 1:
        header.append(f"less the {'best' if has_rivals else 'first'} (95% interval)")
        for line, run in zip(lines, runs, strict=True):
            line.append(_versus(run, ranked[0][0], has_rivals))
    if "on_test_rows" in runs[0]:
        header.append("federated, on test rows")
        for line, value in zip(lines, means[f"test_{lead.name}"].mean(), strict=True):
            line.append(value)
    table(header, lines)
    say(*best.caveats(runs))
    if not runs[0]["too_few_rows"]:
        seed = f", under seed {runs[0]['seed']}" if len(runs[0]["seeds"]) > 1 else ""
        say("", f"The global models against each clinic's own{seed}:")
    say(*(f"{question} {text}" for question, text in answers.items()))
    if faults := [attack for run in runs if (attack := run["attack"])]:
        name_the_faulty((fault["kind"] for fault in faults), faults[0]["clinics"])
    say(*comparison.remarks())


def compare(
    scenario: Scenario,
    models: list[str] | None,
    aggregators: list[str] | None,
    options: list[str],
    seeds: int,
    attackers: int | None,
    attacks: list[str] | None,
    leave_one_out: bool,
    out: Path | None,
    **settings: Any,
) -> None:
    spec = RunSpec(options=parse_options(options), **settings)
    ours = models_for(scenario.task.target)
    unfit = {name: cause for name in ours if (cause := spec.incompatibility(learner_named(name)))}
    every_model = named_models(listed(models) or [name for name in ours if name not in unfit])
    named = [Named(*one) for one in named_aggregators(listed(aggregators)).items()]
    lineup = Lineup.of(spec, every_model, named, range(spec.seed, spec.seed + seeds), scenario.task)
    out = choose_folder(out, "compare", scenario.data, [RUNS_FILE])
    federation_for = lru_cache(1)(scenario.reader())
    first = lineup.first_study(federation_for(spec.seed))
    introduce(first.federation)
    say(*first.warnings)
    if not models:
        say(*(f"Left out: {cause}." for cause in unfit.values()))
    with progress(command=True) as shown:
        comparison = lineup.run(federation_for, attackers, listed(attacks), shown, leave_one_out=leave_one_out)
        shown("drawing the report", 0, 1)
        report = comparison.save(out)
        shown("drawing the report", 1, 1)
    _show(comparison)
    say(f"Each run and seed: {out / RUNS_FILE}", f"Report: {report}")
