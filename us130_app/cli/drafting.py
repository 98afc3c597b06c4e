"""What `us130 new-task` does."""

from pathlib import Path

from clients.tasks.task import Task
from us130_app.cli.terminal import say, table
from us130_app.data.drafting.draft import DISCLOSURE, Choices, read_as, write_draft
from us130_app.report.verdicts import enumerated
from us130_app.simulation.folder import require_writable


def _about_the_outcome(task: Task) -> str:
    if task.positive:
        no, yes = task.target.terms.sides
        positive, negative = ", ".join(task.positive), ", ".join(task.negative)
        text = f"The outcome {task.outcome} is {yes} for {positive}, and {no} for {negative}."
    else:
        text = f"The outcome {task.outcome} is read as {task.target.terms.outcome}."
    drafted = [f"{name} = {value:g}" for name, value in task.target.settings().items() if isinstance(value, float)]
    return f"{text} The sample suggests {enumerated(drafted)}." if drafted else text


def new_task(
    data: str, outcome: str, kind: str, positive: list[str], features: list[str], out: Path, **roles: str | None
) -> None:
    """`roles` has the columns that were named for the site, the patient, the split, the time and the exposure."""
    require_writable(out.parent)
    columns = [name.strip() for value in features for name in value.split(",") if name.strip()]
    task, remarks = write_draft(data, Choices(outcome, positive, features=columns, kind=kind, **roles), out)
    table(["feature", "read as"], ([feature.column, read_as(feature)] for feature in task.features))
    say(
        _about_the_outcome(task),
        *remarks,
        "A table does not show when a column was recorded. Leave out all that is not yet known when you predict.",
        DISCLOSURE,
        f"Wrote {out}. Read it, edit it, and then try: us130 run --task {out} --data {data}",
    )
