"""What `us130 predict --explain` prints."""

import pandas as pd
from scipy.special import expit

from clients.model.explanation import in_words, reference_values
from clients.tasks.task import Task
from us130_app.cli.terminal import say

_ROWS_SHOWN = 3


def show_explanations(table: pd.DataFrame, task: Task) -> None:
    """`table` is what `Model.explain` gives."""
    reference = "; ".join(map(in_words, task.features, reference_values(task)))
    say(
        f"Effects are in log-odds, from a reference patient whose risk is "
        f"{expit(table['reference_log_odds'].iloc[0]):.1%}: {reference}.",
        "They show what the model uses, not what causes the outcome or what a treatment would change.",
    )
    for line in table.head(_ROWS_SHOWN).to_dict("records"):
        say(
            f"{task.row_id} {line[task.row_id]}: a risk of {line['probability']:.1%}",
            f"  raised by: {line['raises_risk'] or 'nothing'}",
            f"  lowered by: {line['lowers_risk'] or 'nothing'}",
        )
