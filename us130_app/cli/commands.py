"""What `us130 predict`, `split`, `list` and `new-tool` do."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import aggregators
from aggregators.errors import printable
from aggregators.payloads.fields import Options
from clients.errors import InputError
from clients.learners.base import Learner
from clients.learners.catalogue import LEARNERS, learner_named
from clients.model.model import Model
from clients.run.aggregating import fitting_aggregators
from clients.run.options import CLIENT, learner_settings
from clients.us130.task import US130
from us130_app.choices import ATTACKS, PARTITIONS
from us130_app.cli.code import chosen_task, imported, listed
from us130_app.cli.explaining import show_explanations
from us130_app.cli.terminal import say, table
from us130_app.data.export import write_clinics, write_predictions
from us130_app.simulation.folder import RUN_FILES, require_writable


def _require_no_input(out: Path, model: Path, task: str | None) -> None:
    """Predictions may replace an earlier file, but not the model, the rest of its run, the task or a team's code."""
    inputs = [model, Path(task or model), *(model / name for name in RUN_FILES)]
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
    target = model.task.target
    if clinic is not None:
        say(f"These {target.terms.prediction}s are adapted to {clinic}, and hold only for its patients.")
    if model.synthetic:
        say("The model was trained on SYNTHETIC DATA: its predictions say nothing about real patients.")
    if target.has_classes:
        summary = f"{predictions['predicted'].sum():,} flagged at a risk of {model.calibration.threshold:.1%} or more"
    else:
        mean = target.terms.shown(predictions[target.terms.prediction_column].mean())
        summary = f"with a mean {target.terms.prediction} of {mean}"
        say(f"The model predicts {model.task.words.question}.")
    say(f"{len(predictions):,} {model.task.words.row}s, {summary}: {out}")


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
    # "linear" is an aggregator's name too, and stays that here.
    if name in LEARNERS or name == "exact":
        learner = learner_named(name)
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


def new_tool(
    folder: Path, cuda: bool, task: str | None, models: list[str], chosen: list[str], options: list[str], **privacy: Any
) -> None:
    from us130_app.cli.shipping import wiring_for
    from us130_app.tool.scaffold import write_tool

    wiring = wiring_for(task, listed(models), listed(chosen), options, privacy)
    write_tool(folder, cuda=cuda, wiring=wiring)
    if copied := [file.as_posix() for file in wiring.sources.files]:
        say(f"Copied {', '.join(copied)}. If your code reads other files, copy those yourself, but no real rows.")
    if wiring.policy:
        say(
            "No run can have less privacy than its policy.toml. Have each clinic read that before it approves the tool."
        )
        if wiring.policy.upload_rows:
            say("A prediction still uploads each row's id and risk. To forbid that, set upload_rows = false there.")
    say(f"Wrote an FL-Net tool to {folder}. Try it there with: TEST_MODE=true python -m main")
