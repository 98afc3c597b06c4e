"""A column of measurements, written with decimal points or decimal commas."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, partial

from clients.tables.cells import AS_TYPED, is_no, is_yes, plain_value

#: Larger values would overflow float32 when they are squared.
MAX_NUMBER = 1e15
_PLAIN = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,'])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)([.,])[0-9]*)?")
#: 1,234 is a little over one in Germany, and a little over a thousand in England.
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
#: A laboratory writes <0.5 for what it cannot measure, and a registry > 89 for ages that would identify a patient.
_BOUND = re.compile(r"(?:[<>]=?|[\u2264\u2265])(?=[+-]?[.,]?[0-9])")
_OTHER_MARK = {".": ",", ",": "."}


def _bare(cell: str) -> str:
    text = "".join(unicodedata.normalize("NFKC", cell).split()).casefold()
    return text.removeprefix("'").translate(AS_TYPED)


def _decimal_mark(text: str) -> str | None:
    """The decimal mark that this one value gives away, if any."""
    if _EITHER.fullmatch(text):
        return None
    if grouped := _GROUPED.fullmatch(text):
        return grouped[2] or _OTHER_MARK.get(grouped[1])
    return next((mark for mark in ".," if mark in text), None) if _PLAIN.fullmatch(text) else None


def is_bound(cell: str) -> bool:
    """Whether a cell gives only a bound for its number, which is then read in the number's place.

    >>> is_bound("> 89"), is_bound("89")
    (True, False)
    """
    return _BOUND.match(_bare(cell)) is not None


def _figure(cell: str) -> str:
    text = _bare(cell)
    return text[bound.end() :] if (bound := _BOUND.match(text)) else text


def decimal_marks(column: Iterable[str]) -> set[str]:
    """The decimal marks that these cells give away.

    >>> decimal_marks(["2,5", "1.234", "7"])
    {','}
    """
    return {mark for cell in column if (mark := _decimal_mark(_figure(cell)))}


def is_number(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(text := _figure(cell)) or _GROUPED.fullmatch(text))


def unmistakable(value: object) -> str:
    """A value as the text of a cell. A float gets a fourth decimal where three could pass for thousands.

    >>> unmistakable(1.234), unmistakable(1.5), unmistakable("1.234")
    ('1.2340', '1.5', '1.234')
    """
    text = str(value)
    return f"{text}0" if text[-4:-3] == "." and not isinstance(value, str) and _EITHER.fullmatch(text) else text


def _number(cell: str, is_decimal: Callable[[str], bool]) -> float:
    """`is_decimal` is asked about a text such as 1,234, whose mark could also separate thousands."""
    text = _figure(cell)
    if not plain_value(cell):
        return float("nan")
    if either := _EITHER.fullmatch(text):
        text = text if is_decimal(text) else text.replace(either[1], "")
    elif grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    if not _PLAIN.fullmatch(text):
        if is_yes(cell) or is_no(cell):
            return float(is_yes(cell))
        raise ValueError("is not a number; correct it, empty the cell, or list it under the feature's `missing`")
    value = float(text.replace(",", "."))
    if abs(value) > MAX_NUMBER:
        raise ValueError(f"is beyond {MAX_NUMBER:g}, which is the limit; use a larger unit")
    return value


def number_reader(
    column: Iterable[str],
    stated: str | None = None,
    file_marks: Callable[[], set[str]] = set,
    comma_separated: bool = False,
) -> Callable[[str], float]:
    """Reads this column's cells. Where 1,234 could mean two things, the other cells decide, or it is refused.

    Args:
        column: Its cells.
        stated: The task's decimal mark, if it has one. It decides, unless the column or its file shows only the other.
        file_marks: Gives the decimal marks that the file's columns of numbers show. That is slow, so it is asked last.
        comma_separated: Whether commas separate the file's cells, which suggests decimal points.

    >>> number_reader(["2,5", "1,234"])("1,234"), number_reader(["2.5", "1,234"])("1,234")
    (1.234, 1234.0)
    >>> number_reader(["140", "139.526"], ".")("139.526"), number_reader(["> 89"])("> 89")
    (139.526, 89.0)
    """
    cells = list(column)

    @cache
    def marks() -> set[str]:
        shown = decimal_marks(cells)
        if stated:
            # A clinic may save with commas although the task says points. Its 1.010 must then not pass for about one.
            shown = shown or file_marks()
            return shown | {stated} if stated not in shown else {stated}
        if shown or any("," in cell for cell in cells):
            return shown
        # A point is a decimal point, unless whole hundreds beside it suggest that it marks thousands.
        has_hundreds = any(re.fullmatch(r"[+-]?[1-9][0-9]{2}", _figure(cell)) for cell in cells)
        if not has_hundreds:
            return {"."}
        file_uses_points = "," not in file_marks() and (comma_separated or "." in file_marks())
        return {"."} if file_uses_points else set()

    def is_decimal(text: str) -> bool:
        if len(marks()) == 1:
            return text[-4] in marks()
        fix = 'state the mark in the task, as decimal = "." or decimal = ",", or save'
        if stated:
            fix = f'the task has decimal = "{stated}", but other numbers here have "{_OTHER_MARK[stated]}", so save'
        raise ValueError(
            f"may have a decimal mark or a thousands separator; {fix} the column without separators, and with "
            "points for decimals"
        )

    return partial(_number, is_decimal=is_decimal)


def lone_number_reader(stated: str | None, centre: float) -> Callable[[str], float]:
    """Reads each cell by itself. Without a `stated` decimal mark, 1,234 is whichever lies nearer to `centre`.

    >>> lone_number_reader(None, 1)("1,234"), lone_number_reader(None, 900)("1,234")
    (1.234, 1234.0)
    """

    def is_decimal(text: str) -> bool:
        small = float(text.replace(",", "."))
        return text[-4] == stated if stated else abs(small - centre) <= abs(1000 * small - centre)

    return partial(_number, is_decimal=is_decimal)


def spelling(cell: str) -> str:
    """What a level, a code or an outcome comes down to: no case or spaces, and a number in one form.

    >>> spelling(" Typical Angina"), spelling("-9,0"), spelling("None")
    ('typicalangina', '-9', 'none')
    """
    text = _bare(cell)
    if _PLAIN.fullmatch(text) and (len(text) < 16 or "e" in text):
        return f"{float(text.replace(',', '.')) + 0:.15g}"
    return text.rstrip(".")
