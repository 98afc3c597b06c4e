"""The part of a task that says which columns a table has, and how they are found and read."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from clients.tables.header import Header, exact_name, plain_name
from clients.tables.notes import Note
from clients.tables.numbers import spelling
from clients.tables.table import Column, Table
from clients.targets.base import Target
from clients.targets.catalogue import target_named
from clients.tasks.derivation import Derivation
from clients.tasks.features import Feature, Rate, columns_of


@dataclass(frozen=True, eq=False, repr=False)
class Layout:
    """`Task` builds on it, and describes its fields. A task with a vocabulary of its own overrides these methods."""

    features: Sequence[Feature]
    outcome: str
    _: KW_ONLY
    positive: Sequence[Any] = ()
    negative: Sequence[Any] = ()
    title: str = ""
    kind: str = "binary"
    time: str | None = None
    exposure: str | None = None
    horizon: float | None = None
    centre: float | None = None
    unit: float | None = None
    missing: Sequence[Any] = ()
    patient: str | None = None
    site: str | None = None
    split: str | None = None
    row_id: str = "row_id"
    groups: Sequence[str] = ()
    auxiliary: Sequence[Feature] = ()
    ignore: Sequence[str] = ()
    decimal: str | None = None
    #: Set by `adding`.
    derivations: tuple[Derivation, ...] = field(default=())

    @cached_property
    def target(self) -> Target:
        """The outcome: how it is read, trained on, predicted and judged."""
        return target_named(self.kind)(**{one.name: getattr(self, one.name) for one in fields(Target)})

    @property
    def outcome_columns(self) -> list[str]:
        """Those that training needs of the outcome."""
        return list(filter(None, (self.outcome, self.time, self.exposure)))

    @cached_property
    def column_names(self) -> list[str]:
        """The names of the design matrix's columns."""
        return [name for feature in self.features for name in feature.names]

    @property
    def derived(self) -> set[str]:
        return {column for derivation in self.derivations for column in derivation.columns}

    @cached_property
    def rates(self) -> dict[int, Rate]:
        """The features that a run must learn, by their place among all."""
        return {place: feature for place, feature in enumerate(self.features) if isinstance(feature, Rate)}

    @property
    def feature_columns(self) -> list[str]:
        """The table's columns that features are read from."""
        columns = dict.fromkeys(column for feature in self.features for column in columns_of(feature))
        return [column for column in columns if column not in self.derived]

    @property
    def roles(self) -> dict[str, str]:
        """The columns that are no features, by what they are for."""
        roles = ("outcome", "time", "exposure", "patient", "site", "split", "row_id")
        named = {role: getattr(self, role) for role in roles}
        return {role: column for role, column in named.items() if column is not None}

    def names_of(self, column: str) -> tuple[str, ...]:
        """The names under which a table may hold a column. The first that has any value is read."""
        return (column,)

    def find(self, table: Table, column: str | None) -> Column | None:
        if column is None:
            return None
        # The task may know two columns with like names, such as BL.AA and BL..AA. Neither stands in for the other.
        twins = self.alike.get(plain_name(column), set())

        def may_stand_in(header: str) -> bool:
            same_but_for_case = [twin for twin in twins if twin.casefold() == header.casefold()]
            is_ignored = exact_name(header) in map(exact_name, self.ignore)
            return (len(twins) < 2 or same_but_for_case == [column]) and not is_ignored

        return table.find(*self.names_of(column), may_stand_in=may_stand_in)

    @cached_property
    def alike(self) -> dict[str, set[str]]:
        """The columns that are read, by their plain names. The site may be a feature too, and so is no twin of one."""
        columns: dict[str, set[str]] = {}
        for column in self.columns_read:
            if column != self.site:
                columns.setdefault(plain_name(column), set()).add(column)
        return columns

    @property
    def columns_read(self) -> list[str]:
        """Every column that is looked for in a table."""
        auxiliary = (feature.column for feature in self.auxiliary)
        return list(dict.fromkeys([*self.feature_columns, *auxiliary, *self.roles.values()]))

    @cached_property
    def header(self) -> Header:
        known = frozenset(name for column in self.columns_read for name in self.names_of(column))
        own = self.feature_columns
        return Header(
            known,
            # Half of the features, so that a table that lacks some is told which.
            needed=int(np.clip(len(own) // 2, min(max(len(own), 1), 2), 5)),
            wanted=f"the task's columns ({', '.join((own or self.columns_read)[:3])}, ...)",
            fix="check that the table and the task belong together",
            keeps_all=bool(self.derivations),
            reads_dashes="+" in self.positive or "-" in map(spelling, (*self.positive, *self.negative)),
        )

    def may_lack(self, column: str) -> bool:
        """Whether a table without this feature's column is read all the same."""
        return False

    def often_empty(self, column: str) -> bool:
        """Whether a column without any value is no cause for a note."""
        return False

    def as_code(self, column: str, cell: str) -> str:
        """What a `Rate` reads in place of a cell, for a column whose codes some tables write out in words."""
        return cell

    def other_columns(self) -> list[str]:
        """Columns that a table is expected to have, though they are not read."""
        return list(self.ignore)

    def doubt(self, feature: Feature, recorded: Array) -> str | None:
        """Why a column's cells may be misread though each is valid, if so."""
        return None

    def labels(self, table: Table, column: Column, notes: list[Note]) -> Array:
        """Each row's outcome: 1 or 0, and -1 if it is unknown; or else a number, and NaN if it is unknown."""
        return self.target.read(table, column, notes)

    def excluded(self, table: Table) -> dict[str, Array]:
        """By cause, the rows whose outcome means nothing."""
        return {}
