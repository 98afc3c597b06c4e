"""What `us130 compare` does."""

from functools import lru_cache
from pathlib import Path

from clients.learners.catalogue import LEARNERS
from clients.run.options import parse_options
from us130_app.cli.code import named_aggregators, named_models
from us130_app.cli.commands import Setting, introduce
from us130_app.cli.terminal import progress, say, table
from us130_app.report import best
from us130_app.report.answer import answer
from us130_app.report.findings import Findings
from us130_app.report.verdicts import UNCLEAR, ends, judge, title
from us130_app.simulation.compared import Comparison
from us130_app.simulation.comparison import Lineup
from us130_app.simulation.folder import RUNS_FILE, choose_folder


def _names(values: list[str]) -> list[str]:
    return list(dict.fromkeys(name for value in values for name in value.replace(",", " ").split()))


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
    aurocs = means[["local_auroc", "auroc", "pooled_auroc"]].mean().to_numpy().tolist()
    header = ["AUROC", "local (mean)", "federated", "pooled"]
    lines = [[title(run), *own] for run, own in zip(runs, aurocs, strict=True)]
    if len(ranked := best.ranked(runs)) > 1:
        header.append(f"less the {'best' if has_rivals else 'first'} (95% interval)")
        for line, run in zip(lines, runs, strict=True):
            line.append(_versus(run, ranked[0][0], has_rivals))
    table(header, lines)
    say(*best.caveats(runs))
    if not runs[0]["too_few_rows"]:
        seed = f", under seed {runs[0]['seed']}" if len(runs[0]["seeds"]) > 1 else ""
        say("", f"The global models against each clinic's own{seed}:")
    say(*(f"{question} {text}" for question, text in answers.items()))
    if faults := [attack for run in runs if (attack := run["attack"])]:
        kinds, clinics = ", ".join(dict.fromkeys(fault["kind"] for fault in faults)), ", ".join(faults[0]["clinics"])
        say(f"Faulty on purpose ({kinds}): {clinics}. The local and pooled models have no fault.")
    say(*comparison.remarks())


def compare(
    setting: Setting,
    models: list[str],
    chosen: list[str],
    options: list[str],
    rounds: int | None,
    seeds: range,
    out: Path | None,
    leave_one_out: bool = False,
) -> None:
    privacy = setting.privacy
    possible = [name for name, learner in LEARNERS.items() if not privacy.incompatibility(learner)]
    every_model, aggregators = named_models(_names(models) or possible), named_aggregators(_names(chosen))
    lineup = Lineup.of(
        every_model, [*aggregators.items()], parse_options(options), rounds, seeds, setting.task, privacy
    )
    out = choose_folder(out, "compare", setting.data, for_comparison=True)
    federation_for = lru_cache(1)(setting.reader())
    first = lineup.first_study(federation_for(seeds[0]))
    introduce(first.federation)
    say(*first.warnings)
    if not models:
        say(*(f"Left out: {privacy.incompatibility(LEARNERS[name])}." for name in LEARNERS if name not in possible))
    with progress() as shown:
        attacks = _names([setting.attack or ""])
        comparison = lineup.run(federation_for, setting.attackers, attacks, shown, leave_one_out=leave_one_out)
        shown("drawing the report", 0, 1)
        report = comparison.save(out)
        shown("drawing the report", 1, 1)
    _show(comparison)
    say(f"Each run and seed: {out / RUNS_FILE}", f"Report: {report}")
