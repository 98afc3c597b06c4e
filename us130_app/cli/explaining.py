"""What `us130 predict --explain` prints."""

import pandas as pd

from clients.model.explanation import in_words, reference_values
from clients.targets.base import Outcomes
from clients.tasks.task import Task
from us130_app.cli.terminal import say

_ROWS_SHOWN = 3


def show_explanations(table: pd.DataFrame, task: Task) -> None:
    """`table` is what `Model.explain` gives."""
    reference = "; ".join(map(in_words, task.features, reference_values(task)))
    terms, (offset, factor) = task.target.terms, task.target.reported_scale
    score = (table[f"reference_{terms.scale.name}"].to_numpy()[:1] - offset) / factor
    predicted = terms.shown(task.target.predicted(score, Outcomes(score))[0])
    per_unit = f" for one unit of {task.exposure}" if task.exposure else ""
    say(
        f"Effects are in {terms.scale.title}, from a reference patient whose {terms.prediction} is "
        f"{predicted}{per_unit}: {reference}.",
        "They show what the model uses, not what causes the outcome or what a treatment would change.",
    )
    for line in table.head(_ROWS_SHOWN).to_dict("records"):
        say(
            f"{task.row_id} {line[task.row_id]}: a {terms.prediction} of {terms.shown(line[terms.prediction_column])}",
            f"  raised by: {line[f'raises_{terms.prediction}'] or 'nothing'}",
            f"  lowered by: {line[f'lowers_{terms.prediction}'] or 'nothing'}",
        )
