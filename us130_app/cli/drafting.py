"""What `us130 new-task` does."""

from pathlib import Path

from us130_app.cli.terminal import say, table
from us130_app.data.drafting.draft import DISCLOSURE, Choices, read_as, write_draft
from us130_app.simulation.folder import require_writable


def new_task(
    data: str,
    outcome: str,
    positive: list[str],
    site: str | None,
    patient: str | None,
    split: str | None,
    features: list[str],
    out: Path,
) -> None:
    require_writable(out.parent)
    columns = [name.strip() for value in features for name in value.split(",") if name.strip()]
    task, remarks = write_draft(data, Choices(outcome, positive, site, patient, split, columns), out)
    table(["feature", "read as"], ([feature.column, read_as(feature)] for feature in task.features))
    say(
        f"The outcome {task.outcome} is yes for {', '.join(task.positive)}, and no for {', '.join(task.negative)}.",
        *remarks,
        "A table does not show when a column was recorded. Leave out all that is not yet known when you predict.",
        DISCLOSURE,
        f"Wrote {out}. Read it, edit it, and then try: us130 run --task {out} --data {data}",
    )
