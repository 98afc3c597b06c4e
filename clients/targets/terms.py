"""The language of one kind of outcome: its figures, and the words that messages, pages and files use."""

from dataclasses import dataclass
from typing import NamedTuple


class Figure(NamedTuple):
    """One measure of how good a model is."""

    #: Its key in JSON files, and its column in tables that programs read.
    name: str
    #: What a sentence calls it.
    title: str
    #: Ends the sentence that starts with its title.
    meaning: str = ""
    lower_is_better: bool = False
    #: How it is formatted, with about as many digits as a test set can settle.
    style: str = ".4f"
    #: For a figure of calibration, the value that is best.
    ideal: float | None = None

    @property
    def in_a_sentence(self) -> str:
        return "the Brier score" if self.name == "brier" else f"the {self.title}"


OBSERVED_OVER_EXPECTED = Figure(
    "observed_expected",
    "observed over expected",
    "is 1 when the predictions add up to what happened",
    style=".2f",
    ideal=1.0,
)


@dataclass(frozen=True, kw_only=True)
class Terms:
    #: As in "svm cannot predict ...".
    outcome: str
    #: Models are ranked by it, and higher is better.
    lead: Figure
    #: How far single predictions are off.
    error: Figure
    #: Whether the predictions are too high or too low on the whole.
    balance: Figure
    #: Shown between `lead` and `error`.
    further: tuple[Figure, ...] = ()
    #: What the model gives for a row, the column that holds it, and what it is compared with.
    prediction: str = "prediction"
    prediction_column: str = "prediction"
    observation: str = "observed mean"
    #: Heads the mean of a clinic's outcomes.
    mean: str = "mean outcome"
    #: The rows that `Target.is_high` does not mark, and those that it does.
    sides: tuple[str, str] = ("low", "high")
    #: What rows need before a model can be trained or tested on them, and before its figures mean anything.
    variety: str
    enough: str
    #: What `Target.telling_rows` counts.
    telling: str = "rows"
    #: What a clinic sends for the exchange that finishes a model.
    last_sums: str = "at most the totals of the outcomes and of the predictions"
    #: A coefficient as it is reported, and the name of the table of those.
    effect: Figure
    effects: str = "effects"
    #: The scale on which the features' effects add up.
    scale: Figure

    @property
    def is_risk(self) -> bool:
        """Whether a prediction lies between 0 and 1, and is shown in percent."""
        return self.prediction == "risk"

    @property
    def predicted(self) -> str:
        return "predicted risk" if self.is_risk else "predicted mean"

    def shown(self, prediction: float) -> str:
        return format(prediction, ".1%" if self.is_risk else ".4g")

    @property
    def figures(self) -> tuple[Figure, ...]:
        """Those by which models are compared."""
        return (self.lead, *self.further, self.error)
