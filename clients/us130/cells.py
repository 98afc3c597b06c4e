"""US-130's counts, ages and labels. A `ValueError` gives the cause."""

import re

from clients.tables.cells import NO, YES, plain_value

_MAX_COUNT = 998


def count(cell: str) -> float:
    text = plain_value(cell)
    if not text:
        return float("nan")
    if text in ("999", "9999"):
        raise ValueError("looks like a code for a missing value; leave the cell empty")
    if not (text.isascii() and text.isdigit() and len(text) < 6 and int(text) <= _MAX_COUNT):
        raise ValueError(f"is not a whole number from 0 to {_MAX_COUNT}; correct it, or leave the cell empty")
    return float(text)


def age_decade(cell: str) -> str:
    """A bracket such as [70-80), or an age in years, as the first year of its decade."""
    text = plain_value(cell)
    if not text:
        return text
    if years := re.fullmatch(r"([0-9]{1,3})([.,][0-9]+)?", text):
        if int(years[1]) <= 125:
            return str(min(int(years[1]) // 10 * 10, 90))
    elif (span := re.fullmatch(r"\[?([0-9]?0)[-\u2013,]([0-9]+)[)\]]?", text)) and int(span[2]) - int(span[1]) in (
        9,
        10,
    ):
        return str(int(span[1]))
    raise ValueError("is not an age; write years, or a bracket such as [70-80)")


def label(cell: str) -> int:
    """1 for a readmission within 30 days, 0 for none or a later one, -1 if unknown."""
    text = plain_value(cell)
    if not text:
        return -1
    if text in YES | {"<30"}:
        return 1
    if text in NO | {">30"}:
        return 0
    raise ValueError("is not a label; write <30, >30 and NO, or 1 and 0, or yes and no")
