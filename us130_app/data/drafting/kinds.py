"""What a column is, by its name and its cells: a number, a category, or no feature at all."""

import re
from collections.abc import Callable

import numpy as np

from clients.tables.header import letters
from clients.tables.numbers import decimal_marks, is_bound, is_number, spelling
from clients.tasks.features import MAX_NAME, Feature
from us130_app.data.drafting.levels import MIN_LEVEL_ROWS, MOST_LEVELS, draft_category
from us130_app.data.drafting.measurements import draft_number
from us130_app.data.drafting.remarks import LeftOut, Unreadable
from us130_app.data.drafting.sample import SampleColumn

#: A column of whole numbers with no more values than this holds codes, such as four kinds of chest pain.
_MOST_CODES = 5
_ROWS_A_CODE = 3
_ID_WORDS = {"id", "uid", "uuid", "identifier", "nbr", "nr", "mrn", "ssn", "key", "name", "surname"}
#: Without a separator, "id" counts only after one of these, since lipid, opioid and covid are no ids.
_ID_NAMES = re.compile(
    r".*(patient|subject|person|record|case|encounter|visit|stay|admission|adm|episode|study|sample"
    r"|ward|unit|bed|room|hospital|site|centre|center|clinic|doctor|physician|provider)id"
    r"|(unique)?(p|pt|pat|row)id|(patient|subject|record|case|row|encounter|visit|bed|room)(no|number|num)?"
    r"|index|rownames?"
)
_ROW_IDS = re.compile(r"id|.*(row|record|case|visit|encounter|stay)id")
_SITES = re.compile(r"(hospital|site|centre|center|clinic|inst|institution)(id|no|code|name)?|redcapdataaccessgroup.*")
_CODE_WORDS = {"code", "zip", "zipcode", "postcode", "icd", "drg"}
_AFTERWARDS = re.compile(r".*(discharge|followup|lengthofstay|surviv|death|outcome).*|los|(fu)?time")
_DATE = re.compile(r"[0-9]{1,4}([-/.])([0-9]{1,2}|[a-z]{3})\1[0-9]{2,4}.*|[0-9]{2}[a-z]{3}[0-9]{4}.*")
_BARE_DATE = re.compile(r"(19|20)[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])")
_TIME = re.compile(r"[012]?[0-9]:[0-5][0-9](:[0-5][0-9])?([ap]m)?")
#: Such words may be written into the task however few rows have them, since they tell nothing of a patient.
_NO_RESULT = re.compile(
    r"unknown|unk|missing|pending|refused|nd|notdone|not(recorded|measured|available|applicable)|ha?emoly[sz]ed|div0"
)


def _share(column: SampleColumn, fits: Callable[[str], object]) -> float:
    """Of the rows that have an answer."""
    return sum(rows for answer, rows in column.spelled.items() if fits(answer)) / column.counts.total()


def _are_dates_as_numbers(column: SampleColumn) -> bool:
    return _share(column, _BARE_DATE.fullmatch) > 0.9


def _are_whole(column: SampleColumn) -> bool:
    return not (column.numbers % 1 > 0).any()


def _is_named_as_id(column: SampleColumn) -> bool:
    named = bool(_ID_WORDS & set(column.words[-1:]) or _ID_NAMES.fullmatch(letters(column.name)))
    return named and _are_whole(column)


def _why_an_id(column: SampleColumn) -> str | None:
    rows, distinct = column.counts.total(), len(column.counts)
    if _is_named_as_id(column) and distinct > min(MOST_LEVELS, max(rows // 5, _MOST_CODES)):
        return "by its name and its many values"
    if distinct < max(0.98 * rows, 20) or column.texts or not _are_whole(column):
        return None
    # In a few dozen rows, measurements too may happen not to repeat. But they do not count up, nor fill their range.
    numbers = column.numbers[~np.isnan(column.numbers)]
    fill_their_range = np.ptp(numbers) < (3 if rows >= 50 else 1.2) * rows
    if fill_their_range or (np.diff(numbers) > 0).all() or 10 * numbers.min() > numbers.max() >= 1_000_000:
        return "since its whole numbers hardly ever repeat"
    return None


def why_no_feature(column: SampleColumn) -> str | None:
    """What an analyst would not learn from, though it can be read. The column has at least one answer."""
    if column.spelled.keys() <= {"train", "training", "test", "testing"}:
        return "it splits the rows; to test on its test rows, give it as --split"
    if _share(column, _DATE.fullmatch) > 0.5 or _are_dates_as_numbers(column):
        return "it holds dates; to learn from one, add a column such as an age or a number of days"
    if _share(column, _TIME.fullmatch) > 0.5 and len(column.counts) > _MOST_CODES:
        return "it holds times of day"
    if _SITES.fullmatch(letters(column.name)) and len(column.counts) > MOST_LEVELS:
        return "it seems to name sites; to make them the clinics, give it as --site"
    if why := _why_an_id(column):
        return f"it looks like an id, {why}; if it tells patients apart, give it as --patient"
    return None


def has_many_codes(column: SampleColumn) -> bool:
    """Whether it has more codes than a category lists. Unlike ids and free text, codes repeat."""
    if not MOST_LEVELS < len(column.counts) <= column.counts.total() / _ROWS_A_CODE:
        return False
    return (
        not why_no_feature(column) and not _is_named_as_id(column) and bool(not column.is_numeric or _why_codes(column))
    )


def names_each_row(column: SampleColumn) -> bool:
    """Whether it is an id that predictions can be listed under."""
    return len(column.counts) == len(column.codes) and _ROW_IDS.fullmatch(letters(column.name)) is not None


def _why_codes(column: SampleColumn) -> str | None:
    """Why a column of numbers is no measurement."""
    name = letters(column.name)
    if _is_named_as_id(column) or _CODE_WORDS & set(column.words) or name.endswith("code") or _SITES.fullmatch(name):
        return "it has a name that suggests codes"
    if sum(bool(re.fullmatch(r"[a-z][0-9]+(\.[0-9]+)?", spelling(text))) for text in column.texts) > _MOST_CODES:
        return "it has codes with letters among its numbers"
    distinct = len(np.unique(column.numbers[~np.isnan(column.numbers)]))
    if distinct > _MOST_CODES or any(map(is_number, column.texts)):
        return None
    # A few values with decimals, such as doses, are still a measurement.
    are_codes = _are_whole(column) or column.texts or distinct < 2
    return f"it has at most {_MOST_CODES} different numbers" if are_codes else None


def is_word_for_missing(column: SampleColumn, text: str) -> bool:
    """Of a text among a column's numbers."""
    is_word = len(text) <= MAX_NAME and text.isprintable() and not re.search(r"\d", text)
    return is_word and bool(column.counts[text] >= MIN_LEVEL_ROWS or _NO_RESULT.fullmatch(letters(text)))


def _measurement(column: SampleColumn, place: Callable[[int], str]) -> tuple[Feature, list[str]]:
    for text, cause in column.texts.items():
        if not is_word_for_missing(column, text):
            fix = "" if is_number(text) else "; correct or empty such cells"
            raise Unreadable(f"it holds numbers, but the cell in {place(column.first_row(text))} {cause}{fix}")
    feature, said = draft_number(column.name, column.numbers[~np.isnan(column.numbers)], list(column.texts))
    if column.texts:
        said.append(f"it has words among its numbers ({', '.join(column.texts)}), which count as not recorded")
    if any(map(is_bound, column.counts)):
        said.append("it has values with < or > before their number, which are read as that number")
    has_marks = any(re.search(r"[0-9][.,][0-9]", cell) for cell in column.cells)
    if has_marks and not decimal_marks(column.cells):
        mark = column.decimal or "."
        said.append(
            f'it has numbers in which a mark could also separate thousands; the decimal mark is taken to be "{mark}", '
            "so change `decimal` if that is wrong"
        )
    if _are_dates_as_numbers(column):
        said.append("it seems to hold dates, but is read as a number, which jumps from one month to the next")
    return feature, said


def draft_feature(column: SampleColumn, place: Callable[[int], str]) -> tuple[Feature, list[str]]:
    """The feature, and what to say of it. `place` says where a row lies in its file. Raises `LeftOut`."""
    feature: Feature
    if not column.is_numeric:
        feature, said = draft_category(column)
    elif why := _why_codes(column):
        try:
            feature, said = draft_category(column)
        except LeftOut as cause:
            raise LeftOut(f"{why}, and {cause}") from None
        if len(column.counts) > 2:
            said.append(f"{why}, so it is read as a category; for a number, replace `levels` by `centre` and `unit`")
    else:
        feature, said = _measurement(column, place)
    unanswered = {spelling(cell) for cell, answer in zip(column.cells, column.answers, strict=True) if not answer}
    for word in ("None", "-"):
        if spelling(word) in unanswered:
            said.append(f"it has '{word}', which counts as an empty cell here; if it means 0 or no, replace it")
    if _SITES.fullmatch(letters(column.name)):
        said.append("it seems to name sites; to make them the clinics, give it as --site")
    if _AFTERWARDS.fullmatch(letters(column.name)):
        said.append("it has a name that suggests a late record; leave it out unless it is known when you predict")
    return feature, said
