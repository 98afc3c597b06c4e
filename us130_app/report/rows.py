"""What sentences call the rows that a run is judged on. Under folds, those are no test rows."""

from typing import NamedTuple

from clients.stage import Evaluation
from clients.targets.terms import Terms
from us130_app.evidence.analysis import enough
from us130_app.evidence.findings import RunLog, terms_of

NARROW = "Out-of-fold intervals are somewhat narrow, because they resample patients and leave out the luck of training."


class RowWords(NamedTuple):
    row: str
    rows: str
    patients: str
    all_rows: str
    #: For a plot's axis: the leading figure, and these rows.
    lead: str
    terms: Terms

    @property
    def enough(self) -> str:
        return enough(self.rows, self.terms)

    @property
    def no_verdict(self) -> str:
        return f"there are too few {self.rows} to judge the models by: {self.enough}"


def row_words(terms: Terms, out_of_fold: bool) -> RowWords:
    title = terms.lead.title
    if out_of_fold:
        return RowWords("row", "rows", "patients", "all training rows (out of fold)", f"{title} out of fold", terms)
    return RowWords("test row", "test rows", "test patients", "all test rows", f"{title} on test rows", terms)


def folds_of(run: RunLog) -> int | None:
    """How many folds the run is judged on; None if it is judged on test rows."""
    folds: int | None = run.get("data", {}).get("folds")
    return folds


def judged_on(run: RunLog) -> RowWords:
    return row_words(terms_of(run), bool(folds_of(run)))


def across_clinics(evaluation: Evaluation | None, terms: Terms) -> str | None:
    """The sentence on all clinics' held-out rows together; None if there are no such figures."""
    if evaluation is None or evaluation.overall.suppressed:
        return None
    figures = ((figure.title, evaluation.overall.value(figure.name)) for figure in terms.figures)
    return f"Across all clinics: {', '.join(f'{title} {value}' for title, value in figures if value is not None)}."
