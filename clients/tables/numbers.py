"""A column of measurements, written with decimal points or decimal commas."""

import re
import unicodedata
from collections.abc import Callable, Iterable

from clients.tables.cells import AS_TYPED, is_no, is_yes, plain_value

#: Larger values would overflow float32 when they are squared.
MAX_NUMBER = 1e15
_PLAIN = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,'])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)([.,])[0-9]*)?")
#: 1,234 is a little over one in Germany, and a little over a thousand in England.
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_OTHER_MARK = {".": ",", ",": "."}


def _bare(cell: str) -> str:
    text = "".join(unicodedata.normalize("NFKC", cell).split()).casefold()
    return text.removeprefix("'").replace("\u2212", "-").translate(AS_TYPED)


def _decimal_mark(text: str) -> str | None:
    """The decimal mark that this one value gives away, if any."""
    if _EITHER.fullmatch(text):
        return None
    if grouped := _GROUPED.fullmatch(text):
        return grouped[2] or _OTHER_MARK.get(grouped[1])
    return next((mark for mark in ".," if mark in text), None) if _PLAIN.fullmatch(text) else None


def number_reader(column: Iterable[str]) -> Callable[[str], float]:
    """Reads this column's cells. Where 1,234 could mean two things, the other cells decide, or it is refused.

    >>> number_reader(["2,5", "1,234"])("1,234"), number_reader(["2.5", "1,234"])("1,234")
    (1.234, 1234.0)
    """
    texts = [_bare(cell) for cell in column]
    marks = {mark for text in texts if (mark := _decimal_mark(text))}
    # A point is a decimal point, unless whole hundreds beside it suggest that it marks thousands.
    if not marks and not any(re.fullmatch(r"[+-]?[1-9][0-9]{2}|.*,.*", text) for text in texts):
        marks = {"."}

    def read(cell: str) -> float:
        text = _bare(cell)
        if not plain_value(cell):
            return float("nan")
        if either := _EITHER.fullmatch(text):
            if len(marks) != 1:
                raise ValueError(
                    "may have a decimal mark or a thousands separator; "
                    "save the column without separators, and with points for decimals"
                )
            text = text if either[1] in marks else text.replace(either[1], "")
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

    return read


def spelling(cell: str) -> str:
    """What a level, a code or an outcome comes down to: no case or spaces, and a number in one form.

    >>> spelling(" Typical Angina"), spelling("-9,0"), spelling("None")
    ('typicalangina', '-9', 'none')
    """
    text = _bare(cell)
    if _PLAIN.fullmatch(text) and (len(text) < 16 or "e" in text):
        return f"{float(text.replace(',', '.')) + 0:.15g}"
    return text.rstrip(".")
