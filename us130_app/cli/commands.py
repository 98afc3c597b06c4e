"""What each `us130` command does."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import aggregators
from aggregators.errors import printable
from aggregators.payloads.fields import Options
from clients.errors import InputError
from clients.learners.base import Learner
from clients.learners.catalogue import LEARNERS
from clients.learners.linear.exact import ExactLinear
from clients.model.model import Model
from clients.privacy.settings import NO_PRIVACY, TOO_FEW_PATIENTS, Privacy
from clients.run.options import CLIENT, learner_settings, parse_options
from clients.run.plan import fitting_aggregators
from clients.tasks.task import Task
from clients.us130.task import US130
from us130_app.choices import ATTACKS, PARTITIONS
from us130_app.cli.code import chosen_task, imported, named_aggregators, named_models
from us130_app.cli.explaining import show_explanations
from us130_app.cli.terminal import progress, say, table
from us130_app.data.dataset import load
from us130_app.data.export import write_clinics, write_predictions
from us130_app.data.partitions import Federation, partition
from us130_app.report.answer import SYNTHETIC_NOTICE, answer
from us130_app.report.privacy import remarks as privacy_remarks
from us130_app.report.verdicts import title
from us130_app.report.who_gains import chance_warning
from us130_app.simulation.baselines import PendingBaselines, workers_for
from us130_app.simulation.describing import cohort_for_report
from us130_app.simulation.folder import choose_folder, require_writable
from us130_app.simulation.guarantee import warnings_before_training
from us130_app.simulation.result import Result
from us130_app.simulation.study import Study, make_plan


@dataclass(frozen=True)
class Setting:
    """The clinics that `run` and `compare` simulate."""

    data: str | None
    test_data: str | None
    clinics: int | None
    scheme: str | None
    attackers: int | None
    #: For `compare`, it may name several, with commas between them.
    attack: str | None
    task: Task = US130
    privacy: Privacy = NO_PRIVACY

    def reader(self) -> Callable[[int], Federation]:
        """Reads the files once, and gives the federation for any seed."""
        dataset = load(self.data, task=self.task)
        test = load(self.test_data, task=self.task) if self.test_data else None
        return lambda seed: partition(dataset, self.clinics, self.scheme, seed=seed, test=test)


def introduce(federation: Federation) -> None:
    data = federation.describe()
    whose = " of other patients" if federation.patients_apart else ""
    say(
        f"Data: {data['source']}; {data['train_rows']:,} training rows in {data['clinics']} clinics "
        f"({data['partition']}), and {data['test_rows']:,} test rows{whose}.",
        *(f"Left out {count:,} rows: {cause}." for cause, count in data["rows_left_out"].items()),
        *(f"Left out a file. {item['cause']}" for item in data["unreadable"]),
        *data["notes"],
    )
    if data["real_clinics"]:
        say(f"The clinics are real: the sites in the column {data['site_column']}.")
    if data["source"] == "synthetic" and data["task"]["credit"]:
        say("For the real data set, add --data uci.")


def _name_the_faulty(attack: str | None, clinics: Iterable[str]) -> None:
    say(f"Faulty on purpose ({attack}): {', '.join(clinics)}. The local and pooled models have no fault.")


def _show_drivers(result: Result) -> None:
    if isinstance(predictor := result.model.predictor, ExactLinear):
        from us130_app.report.plots import clearest_odds_ratios

        columns = ("feature", "odds_ratio", "standard_error", "ci_low", "ci_high", "note")
        lines = ([line[name] for name in columns] for line in clearest_odds_ratios(result.findings, 10))
        table(["clearest effects (all: odds_ratios.csv)", "odds ratio", "SE (log)", "95% from", "to", ""], lines)
        say(predictor.caveat(result.model.task))
    elif result.findings["too_few_rows"]:
        return
    elif used := [line["feature"] for line in result.findings["importance"] if line["importance"]]:
        say(f"Most important: {'; '.join(used[:4])}.")


def run(
    setting: Setting,
    model: str,
    aggregator: str | None,
    options: list[str],
    rounds: int | None,
    seed: int,
    baselines: bool,
    out: Path | None,
    leave_one_out: bool = False,
) -> None:
    ((name, chosen),) = named_aggregators([aggregator or ""]).items()
    (learner,), given = named_models([model]), parse_options(options)
    plan = make_plan(learner, chosen, given, rounds, seed, name, setting.task, setting.privacy)
    out = choose_folder(out, plan.model.name, setting.data)
    study = Study.of(setting.reader()(seed), plan, setting.attackers, setting.attack)
    if leave_one_out:
        study.require_one_to_spare()
    introduce(study.federation)
    say(*study.warnings)
    if study.attackers:
        _name_the_faulty(study.attack, study.attackers)
    with progress() as shown, workers_for(study.federation) as workers:
        pending = PendingBaselines(study.federation, plan, workers) if baselines else None
        result = study.run(shown)
        if leave_one_out:
            result = study.with_each_left_out(result, shown)
        if pending:
            result = study.with_cost_of_privacy(result, shown)
            result = replace(result, baselines=pending.result(shown))
    report = result.save(out)
    figures = result.table()
    table([title(result.metrics), *figures.columns], figures.itertuples())
    # The clinics give the same warning from their noisy count. It stays in the report, but is printed only once.
    warned = any(warning.startswith(TOO_FEW_PATIENTS) for warning in study.warnings)
    say(*(line for line in result.remarks() if not (warned and line.startswith(TOO_FEW_PATIENTS))))
    _show_drivers(result)
    say(f"Model and figures: {out}", f"Report: {report}")


def _names(values: list[str]) -> list[str]:
    return list(dict.fromkeys(name for value in values for name in value.replace(",", " ").split()))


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
    from us130_app.simulation import comparison

    task, privacy = setting.task, setting.privacy
    possible = [name for name, learner in LEARNERS.items() if not privacy.incompatibility(learner)]
    every_model, given = named_models(_names(models) or possible), parse_options(options)
    by_name = named_aggregators(_names(chosen))
    plans = {seed: comparison.plans_for(every_model, by_name, given, rounds, seed, task, privacy) for seed in seeds}
    out = choose_folder(out, "compare", setting.data)
    federation_for = setting.reader()
    introduce(first := federation_for(seeds[0]))
    say(*warnings_before_training(first, plans[seeds[0]][0]))
    if not models:
        say(*(f"Left out: {privacy.incompatibility(LEARNERS[name])}." for name in LEARNERS if name not in possible))
    with progress() as shown, workers_for(first) as workers:
        attacks = _names([setting.attack or ""])
        findings, failures = comparison.compare(
            federation_for, plans, setting.attackers, attacks, shown, workers, leave_one_out
        )
        shown("drawing the report", 0, 1)
        cohort = cohort_for_report(first, setting.privacy)
        report = comparison.save_comparison(findings, failures, out, cohort)
        shown("drawing the report", 1, 1)
    if faults := [attack for found in findings if (attack := found["attack"])]:
        _name_the_faulty(", ".join(dict.fromkeys(fault["kind"] for fault in faults)), faults[0]["clinics"])
    versions = ("local_mean", "federated", "pooled")
    lines = (
        [title(found), *(found["compared"].get(version, {}).get("auroc") for version in versions)] for found in findings
    )
    table(["AUROC", "local (mean)", "federated", "pooled"], lines)
    say(*(f"{question} {text}" for question, text in answer(findings).items()), *failures)
    say(*(f"{title(found)}: {line}" for found in findings for line in privacy_remarks(found["privacy"])))
    say(*(f"Warning for {title(one)}: {chance_warning(one['at_chance'])}." for one in findings if one["at_chance"]))
    if findings[0]["leak"]:
        say(findings[0]["leak"])
    if findings[0]["data"]["synthetic"]:
        say(SYNTHETIC_NOTICE)
    say(f"Report: {report}")


def _require_no_input(out: Path, model: Path, task: str | None) -> None:
    """Predictions may replace an earlier file, but not the model, the rest of its run, the task or a team's code."""
    inputs = [
        model,
        Path(task or model),
        *(model / name for name in ("importance.csv", "odds_ratios.csv", "report.html")),
    ]
    if out.exists() and (out.suffix == ".py" or any(file.exists() and out.samefile(file) for file in inputs)):
        raise InputError(f"{printable(out)} is part of the model, its task or your code; choose another --out")


def predict(
    folder: Path,
    data: str,
    out: Path,
    task: str | None = None,
    module: str | None = None,
    explain: bool = False,
    clinic: str | None = None,
) -> None:
    if out.is_dir():
        raise InputError(f"{printable(out)} is a folder; give --out a file name, such as predictions.csv")
    model = Model.load(folder, chosen_task(task) if task else None, imported(module) if module else None, clinic)
    _require_no_input(out, folder, task)
    predictions, notes = write_predictions(model, data, out, explain)
    if explain:
        show_explanations(predictions, model.task)
    say(*notes)
    if clinic is not None:
        say(f"These risks are adapted to {clinic}, and hold only for its patients.")
    if model.synthetic:
        say("The model was trained on SYNTHETIC DATA: its probabilities say nothing about real patients.")
    flagged = f"{predictions['predicted'].sum():,} flagged at a risk of {model.calibration.threshold:.1%} or more"
    say(f"{len(predictions):,} {model.task.words.row}s, {flagged}: {out}")


def split(
    data: str | None,
    clinics: int | None,
    scheme: str | None,
    seed: int,
    out: Path,
    task: str | None,
    holdout: Path | None,
) -> None:
    require_writable(out)
    source, scheme, sizes, notes = write_clinics(data, clinics, scheme, seed, out, chosen_task(task), holdout)
    say(*notes, f"Wrote {len(sizes)} files of {min(sizes):,} to {max(sizes):,} rows of {source} ({scheme}) to {out}")


def summary(kind: type) -> str:
    return (kind.__doc__ or "").strip().partition("\n")[0]


def option_lines(parts: Iterable[Options], prefix: str = "") -> list[list[object]]:
    return [
        [
            prefix + (field.alias or name),
            "unset" if getattr(part, name) is None else str(getattr(part, name)),
            field.description,
        ]
        for part in parts
        for name, field in part.model_fields.items()
    ]


def learner_option_lines(learner: type[Learner]) -> list[list[object]]:
    """With US-130's defaults, and the general ones where they differ."""
    tuned, general = (
        option_lines([one], CLIENT) for one in (learner_settings(learner, {}, US130), learner.settings_kind())
    )
    return [
        [name, ours if ours == other else f"{ours}; {other} for other tasks", meaning]
        for (name, ours, meaning), (_, other, _) in zip(tuned, general, strict=True)
    ]


def show(name: str | None) -> None:
    if name in LEARNERS:
        learner = LEARNERS[name]
        say(summary(learner), f"Aggregators: {', '.join(fitting_aggregators(learner))}")
        table(["option", "default", ""], learner_option_lines(learner))
    elif name is not None:
        try:
            aggregator = aggregators.create(name)
        except aggregators.AggregationError as error:
            raise InputError(str(error)) from None
        say(summary(type(aggregator)))
        table(["option", "default", ""], option_lines(aggregator.settings_for({}).parts))
    else:
        fitting = {model: fitting_aggregators(learner) for model, learner in LEARNERS.items()}
        table(
            ["model", "default aggregator", ""],
            ([m, kind.default_aggregator, summary(kind)] for m, kind in LEARNERS.items()),
        )
        lines = (
            [
                name,
                ", ".join(m for m in LEARNERS if name in fitting[m]) or None,
                summary(type(aggregators.create(name))),
            ]
            for name in aggregators.names()
        )
        table(["aggregator", "for --model", ""], lines)
        table(["partition", ""], PARTITIONS.items())
        table(["attack", ""], ATTACKS.items())
        say("`us130 list NAME` shows the options of a model or an aggregator.")


def check(target: str, examples: int) -> bool:
    from aggregators.testing import check_aggregator

    try:
        verdict = check_aggregator(imported(target), examples=examples, raise_on_failure=False)
    except aggregators.AggregationError as error:
        raise InputError(f"{printable(target)}: {error}") from None
    say(*str(verdict).splitlines())
    return verdict.passed


def new_tool(
    folder: Path, cuda: bool, task: str | None, models: list[str], chosen: list[str], options: list[str]
) -> None:
    from us130_app.cli.shipping import wiring_for
    from us130_app.tool.scaffold import write_tool

    wiring = wiring_for(task, _names(models), _names(chosen), options)
    write_tool(folder, cuda=cuda, wiring=wiring)
    if copied := [file.as_posix() for file in wiring.sources.files]:
        say(f"Copied {', '.join(copied)}. If your code reads other files, copy those yourself, but no real rows.")
    say(f"Wrote an FL-Net tool to {folder}. Try it there with: TEST_MODE=true python -m main")
