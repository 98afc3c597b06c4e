"""The meaning of one cell, however a spreadsheet has spelled it. A `ValueError` gives the cause."""

import hashlib
import re
import unicodedata

_MISSING = {"", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"}
_WHOLE = re.compile(r"\+?([0-9]{1,18})(?:[.,]0*)?")
_GROUPED = re.compile(r"[0-9]{1,3}([,.' ])[0-9]{3}(\1[0-9]{3})*")
_SCIENTIFIC = re.compile(r"([0-9])(?:[.,]([0-9]+))?[eE]\+([0-9]{1,2})")
#: Word processors replace the apostrophes and hyphens that were typed. This table for `str.translate` undoes that.
AS_TYPED = str.maketrans("\u2018\u2019\u2010\u2013\u2014\u2212", "''----")
YES, NO = {"1", "yes", "y", "true"}, {"0", "no", "n", "false"}


def _spelled_out(text: str) -> str:
    """8.222157E+06 as 8222157. One that lacks digits, as 8.22216E+06 does, stays as it is."""
    match = _SCIENTIFIC.fullmatch(text)
    if match is None:
        return text
    decimals, exponent = match[2] or "", int(match[3])
    if decimals[exponent:].strip("0") or (len(decimals) < exponent and exponent > 5):
        return text
    return match[1] + decimals[:exponent].ljust(exponent, "0")


def plain_value(cell: str) -> str:
    """Without case and spaces, and 3.0 or 3,0 as 3. Empty for a missing value."""
    text = _spelled_out("".join(unicodedata.normalize("NFKC", cell).split()).casefold().removeprefix("'").rstrip("."))
    if match := _WHOLE.fullmatch(text):
        return str(int(match[1]))
    return "" if text in _MISSING else text


def is_yes(cell: str) -> bool:
    return plain_value(cell) in YES


def is_no(cell: str) -> bool:
    return plain_value(cell) in NO


def is_test(cell: str) -> int:
    """A cell of the column that splits the rows: 1 for testing, 0 for training, -1 if it is empty."""
    meanings = {"test": 1, "testing": 1, "train": 0, "training": 0, "": -1}
    if plain_value(cell) not in meanings:
        raise ValueError("is neither train nor test; correct it, or empty the cell to leave the row out")
    return meanings[plain_value(cell)]


def identifier(cell: str) -> str:
    """An id as it was before a spreadsheet added .0 or thousands separators."""
    text = _spelled_out(unicodedata.normalize("NFKC", cell).strip())
    if re.fullmatch(r"#[A-Z/0]+[!?]", text):
        raise ValueError("is a spreadsheet's error, not an id; correct it")
    if _SCIENTIFIC.fullmatch(text):
        raise ValueError("has lost digits to scientific notation; export the column as text")
    if _GROUPED.fullmatch(text):
        return re.sub(r"\D", "", text)
    if match := re.fullmatch(r"([0-9]+)[.,]0*", text):
        return match[1]
    return "" if text.casefold() in _MISSING else text


def site_key(name: str) -> str:
    """What all spellings of one site's name have in common."""
    return name.casefold().translate(AS_TYPED).rstrip(".")


def patient_key(cell: str) -> int:
    """A patient's number, or a stable stand-in for an id that is text; -1 if missing."""
    text = identifier(cell)
    if not text:
        return -1
    if text.isascii() and text.isdigit() and len(text) <= 18:
        return int(text)
    return int.from_bytes(hashlib.sha256(text.casefold().encode()).digest()[:7])


def with_synonyms(meanings: dict[str, int]) -> dict[str, int]:
    """A spreadsheet turns yes and no into TRUE and FALSE, or 1 and 0. Where those are all, every form is read."""
    yes, no = ({meanings[word] for word in words if word in meanings} for words in (YES, NO))
    if len(yes) != 1 or len(no) != 1 or not meanings.keys() <= YES | NO:
        return meanings
    return dict.fromkeys(YES, yes.pop()) | dict.fromkeys(NO, no.pop())
