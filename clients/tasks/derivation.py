"""Features that a team's own function works out, and the check that they cannot see the future."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError

Derive = Callable[[pd.DataFrame], Any]
#: Trying which columns a function reads costs one call a column.
_TRIAL_ROWS, _MOST_TRIALS = 200, 200


class MissingColumn(InputError):
    """`derive` asked for a column that the rows do not have."""

    def __init__(self, message: str, column: str) -> None:
        super().__init__(message)
        self.column = column


def leak_warning(leaks: Sequence[str]) -> str:
    return (
        f"POSSIBLE LEAK: a row's {', '.join(leaks)} changes when other rows are removed. A feature that looks at "
        "other rows can see the future, such as a patient's later visits, so the figures may be too good and the "
        "model may fail on new patients. Derive it from the row alone, with fixed constants."
    )


@dataclass(frozen=True)
class Derivation:
    #: The features that it gives.
    columns: tuple[str, ...]
    #: None in a task that was read from a model file, which never holds code.
    function: Derive | None

    def _call(self, rows: pd.DataFrame) -> Any:
        assert self.function is not None
        try:
            return self.function(rows.copy())
        except Exception as error:  # a team's function may raise anything
            start = f"derive, for {', '.join(self.columns)},"
            asked = error.name if isinstance(error, AttributeError) and isinstance(error.obj, pd.DataFrame) else None
            asked = error.args[0] if isinstance(error, KeyError) and error.args else asked
            if isinstance(asked, str) and asked not in rows:
                raise MissingColumn(
                    f"{start} asks for '{printable(asked, 80)}', which is not among its columns; it never gets the "
                    f"outcome, and here it gets {printable(', '.join(rows.columns), 1000)}",
                    asked,
                ) from error
            frames = traceback.extract_tb(error.__traceback__)
            place = frames[min(1, len(frames) - 1)]
            raise InputError(
                f"{start} raised {type(error).__name__} in {Path(place.filename).name}, line {place.lineno} "
                f"({printable(error)}); it gets Number features as floats, other columns as text, and NaN for "
                "what is missing"
            ) from error

    def of(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The derived columns, in the order of `rows`. The function sees these rows numbered from 0."""
        rows = rows.reset_index(drop=True)
        result, names = self._call(rows), ", ".join(self.columns)
        if len(self.columns) == 1 and isinstance(result, pd.Series | np.ndarray | list):
            result = {self.columns[0]: result}
        if not isinstance(result, Mapping | pd.DataFrame):
            raise InputError(f"derive returns a {type(result).__name__}; return a dict with the keys {names}")
        if lacking := [column for column in self.columns if column not in result]:
            raise InputError(f"derive returns no {', '.join(lacking)}; return a dict with the keys {names}")
        derived = {}
        for column in self.columns:
            values = result[column]
            if np.shape(values) != (len(rows),):
                raise InputError(f"derive must return one {column} for each row; do not drop or group rows")
            if isinstance(values, pd.Series):
                if not values.index.is_unique or not values.index.isin(rows.index).all():
                    raise InputError(f"derive returns {column} under another index; keep the index of the rows")
                values = values.reindex(rows.index)  # it may have sorted them
            derived[column] = pd.Series(values, rows.index)
        return pd.DataFrame(derived)

    def undeclared(self, rows: pd.DataFrame) -> list[str]:
        """What the function returns besides its features and the columns that it was given."""
        result = self._call(rows.reset_index(drop=True))
        keys = result if isinstance(result, Mapping | pd.DataFrame) else ()
        return [str(key) for key in keys if key not in self.columns and key not in rows]

    def leaks(self, rows: pd.DataFrame, patients: Array) -> list[str]:
        """The features whose value for a row changes when other rows are removed."""
        whole, found = self.of(rows), set()
        for kept in _subsets(patients):
            # A function may fail on few rows, as quantiles do. The larger subsets still judge it.
            with suppress(InputError):
                part = self.of(rows.iloc[kept])
                found |= {name for name in self.columns if not same(whole[name].iloc[kept], part[name])}
        return [name for name in self.columns if name in found]

    def unread(self, rows: pd.DataFrame, candidates: Sequence[str]) -> list[str]:
        """Those of `candidates` that the function can do without, going by a sample of the rows."""
        sample, spare = rows.head(_TRIAL_ROWS), list[str]()
        with suppress(InputError):
            expected = self.of(sample)
            for column in candidates[:_MOST_TRIALS]:
                with suppress(InputError):
                    found = self.of(sample.drop(columns=[*spare, column]))
                    if all(same(expected[name], found[name]) for name in self.columns):
                        spare.append(column)
        return spare


def _subsets(patients: Array) -> Iterator[Array]:
    """Halves show a statistic of the table, one row a patient shows a history, and single rows show an extreme."""
    count = len(patients)
    order = np.random.default_rng(0).permutation(count)
    firsts = np.unique(patients, return_index=True)[1]
    lasts = count - 1 - np.unique(patients[::-1], return_index=True)[1]
    for kept in (order[: count // 2], order[count // 2 :], firsts, lasts, *order[:5, None]):
        if 0 < len(kept) < count:
            yield np.sort(kept)


def same(first: pd.Series, second: pd.Series) -> bool:
    """Equal row by row, but for rounding."""
    if not np.array_equal(first.isna(), second.isna()):
        return False
    first, second = first.dropna(), second.dropna()
    try:
        return bool(np.allclose(first.astype(float), second.astype(float), rtol=1e-6, atol=1e-12))
    except (TypeError, ValueError):
        return np.array_equal(first.astype(str), second.astype(str))
