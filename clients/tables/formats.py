"""Files that are neither text nor a workbook. Their suffix tells them, and pandas reads those that it can by itself."""

import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd

from aggregators.errors import printable
from clients.errors import InputError
from clients.tables.numbers import unmistakable


def _read_xport(file: io.BytesIO) -> pd.DataFrame:
    """pandas reads a 0 as the format's smallest number, 16 to the power of -65."""
    return pd.read_sas(file, format="xport", encoding="cp1252").replace(16.0**-65, 0.0)


_read_json = partial(pd.read_json, dtype=False, convert_dates=False, convert_axes=False, precise_float=True)
READERS: dict[str, Callable[[io.BytesIO], pd.DataFrame]] = {
    ".dta": pd.read_stata,
    ".sas7bdat": partial(pd.read_sas, format="sas7bdat", encoding="infer"),
    ".xpt": _read_xport,
    ".json": _read_json,
    ".jsonl": partial(_read_json, lines=True),
}
#: These would need another library, or could run code as they are opened.
_NOT_READ = {
    "a Weka file": ".arff",
    "an SPSS file": ".sav .zsav .por",
    "an R data file": ".rds .rda .rdata",
    "a Parquet or Arrow file": ".parquet .feather .arrow",
    "a pickle": ".pkl .pickle",
    "a spreadsheet other than .xlsx": ".ods .xlsb .numbers",
    "a database": ".db .sqlite .mdb .accdb",
    "a file of arrays": ".mat .h5 .hdf5 .npy .npz",
    "a document": ".pdf .docx .html .htm .xml",
    "an archive other than .zip": ".7z .rar .tar .tgz",
}
UNREAD = {suffix: kind for kind, suffixes in _NOT_READ.items() for suffix in suffixes.split()}


def read_frame(data: bytes, suffix: str, name: str) -> pd.DataFrame:
    try:
        with warnings.catch_warnings(action="ignore"):  # about labels and encodings that it falls back on
            return READERS[suffix](io.BytesIO(data))
    except MemoryError:
        raise
    except Exception as error:  # pandas passes on whatever its parsers raise
        raise InputError(
            f"{name}: cannot be read as a {suffix} table ({printable(error, 80)}); save it as CSV"
        ) from None


def text_rows(frame: pd.DataFrame) -> Iterator[list[str]]:
    """The header, then each row."""
    yield [str(name) for name in frame.columns]
    # Through their shortest text, so that a float32 of 99.9 is not 99.90000153, which no listed code would match.
    columns = [one.astype(str).astype(float) if one.dtype == np.float32 else one for _, one in frame.items()]
    for record in zip(*columns, strict=True):
        yield [cell if isinstance(cell, str) else unmistakable(cell) for cell in record]
