"""A task: which columns are features, which is the outcome, and what the others mean."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.tables.cells import is_yes
from clients.tables.header import plain_name
from clients.tasks.definitions import digest
from clients.tasks.derivation import Derivation, Derive
from clients.tasks.feature_parts import as_texts, checked_column, checked_name, set_fields
from clients.tasks.features import Category, Feature, Number, Rate, columns_of
from clients.tasks.layout import Layout
from clients.tasks.made_up import PROBE_ROWS, Probe, made_up_leaks, made_up_table, make_probe, plain_table
from clients.tasks.task_checks import check_task

#: Any change to how a task's cells become numbers changes what saved models mean. It needs a new version, with the
#: old one kept for them.
ENCODER_VERSION = 1
#: Aggregators' options by method, under the names in an aggregator's contract, and then by model.
OptionTable = dict[str, dict[str, dict[str, Any]]]


@dataclass(frozen=True)
class Words:
    """What messages and reports call the things of a task."""

    #: Ends the sentence "The task is to predict ...".
    question: str
    #: A row whose outcome is yes.
    event: str = "event"
    row: str = "row"
    #: Heads the share of a clinic's rows that are events.
    rate: str = "event rate"
    #: The data set whose columns these are, if it is owed credit.
    credit: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Task(Layout):
    """What is predicted, and from what. All clinics must have the same task; it holds nothing from their rows.

    Args:
        features: Each a `Number`, a `Category` or a `Rate`.
        outcome: The column with the outcome. For a time to an event, it says whether the event happened.
        positive: The outcome's values that mean yes. By default 1, yes and true.
        negative: Those that mean no. By default, all other values if `positive` is given, else 0, no and false.
        title: What is predicted, in words, for the report.
        kind: Of the outcome: "binary" for yes or no, "continuous", "count" or "survival".
        time: For survival, the column with the time until the event, or until the patient was last seen.
        exposure: For a count, the column with the time at risk, if rows differ in that.
        horizon: For survival, the time for which risks are given. By default, 365.
        centre: A typical value of a continuous outcome, or a count's typical rate. Training starts there.
        unit: About the spread of a continuous outcome, or one row's typical count. Steps are sized by it.
        missing: Codes that stand for "not recorded" in a continuous outcome or a count.
        patient: The column that tells which rows are one patient's. Without it, each row is a patient.
        site: The column that names each row's hospital. Its values become the clinics.
        split: A column that says "train" or "test". Without it, a fifth of the patients is held out.
        row_id: The column that names a row in predictions. Where a table lacks it, rows are numbered.
        groups: The features by which the report looks at fairness.
        auxiliary: Columns that the model does not see, but that `groups` or a `derive` function need.
        ignore: Columns that are left out on purpose, so that no note names them.
        decimal: The table's decimal mark, "." or ",". It settles whether 1,234 is about one or about a thousand.

    >>> task = Task([Number("age", centre=55, unit=10), Category("sex", ["f", "m"])], "disease", groups=["sex"])
    >>> task.column_names
    ['age (per 10)', 'sex: m (vs f)', 'sex: not recorded (vs f)', 'sex: other (vs f)']
    """

    def __post_init__(self) -> None:
        for name in ("features", "auxiliary"):
            given = getattr(self, name)
            if not isinstance(given, Sequence) or not all(isinstance(one, Feature) for one in given):
                raise InputError(f'{name}: give a list such as [Number("age"), Category("sex", ["f", "m"])]')
            set_fields(self, **{name: tuple(given)})
        lists = ("positive", "negative", "missing", "groups")
        set_fields(self, **{name: as_texts(getattr(self, name), name) for name in lists})
        set_fields(self, **{role: checked_column(column, role) for role, column in self.roles.items()})
        set_fields(self, ignore=(self.ignore,) if isinstance(self.ignore, str) else tuple(map(str, self.ignore)))
        set_fields(self, title=self.title and checked_name(self.title, "title"))
        check_task(self)

    def __repr__(self) -> str:
        return f"Task({self.words.question}: {len(self.features)} features in {len(self.column_names)} columns)"

    # Making other tasks

    def without(self, *columns: str) -> Self:
        """The same task, but the model does not see these features. Fairness is still reported by them.

        Args:
            columns: The features' columns. Every `Rate` of such a column goes too; a rate's title drops it alone.

        >>> task = Task([Number("age"), Number("weight")], "disease")
        >>> task.without("weight").column_names
        ['age (per 1)']
        """
        own = dict.fromkeys(name for feature in self.features for name in (feature.column, *columns_of(feature)))
        if strangers := [column for column in columns if column not in own]:
            raise InputError(
                f"without: there is no feature '{printable(strangers[0], 60)}'; "
                f"choose from {printable(', '.join(own), 1000)}"
            )
        spare = {feature.column for feature in self.auxiliary}
        kept = [feature for feature in self.features if {feature.column, *columns_of(feature)}.isdisjoint(columns)]
        dropped = [one for one in self.features if one.column in set(columns) - spare and not isinstance(one, Rate)]
        rated = {column for rate in self.rates.values() for column in rate.columns}
        unread = rated - {column for feature in (*kept, *dropped, *self.auxiliary) for column in columns_of(feature)}
        # A derived feature that is dropped is no longer worked out, unless fairness is reported by it.
        gone = ((self.derived & set(columns)) - (set(self.groups) - spare)) | unread
        derivations = (replace(d, columns=tuple(c for c in d.columns if c not in gone)) for d in self.derivations)
        return replace(
            self,
            features=kept,
            auxiliary=[*self.auxiliary, *(feature for feature in dropped if feature.column not in gone)],
            derivations=tuple(derivation for derivation in derivations if derivation.columns),
            ignore=[*self.ignore, *sorted(gone)],
        )

    def adding(self, *features: Feature, derive: Derive | None = None, reads: Sequence[Feature] = ()) -> Self:
        """The same task with more features, which are columns of the table unless `derive` works them out.

        Args:
            features: Each a `Number`, a `Category` or a `Rate`.
            derive: A function from one clinic's rows to a dict with a column for each of `features`. The DataFrame
                has every column of the table but the outcome: numbers for `Number` features, text for the others,
                and NaN for what is missing. A value should depend on its own row alone; a run warns if it does not.
            reads: Columns that `derive` needs and that are no features, so that they can be parsed and made up.

        >>> def bmi(rows):
        ...     return {"bmi": rows["kg"] / rows["metres"] ** 2}
        >>> task = Task([Number("kg", centre=80, unit=15)], "disease")
        >>> task.adding(Number("bmi", centre=26, unit=5), derive=bmi, reads=[Number("metres", centre=1.7, unit=0.1)])
        Task(disease: 2 features in 2 columns)
        """
        if not features or not all(isinstance(feature, Feature) for feature in features):
            raise InputError('adding: give one or more features, such as adding(Number("bmi", centre=26, unit=5))')
        if derive is not None and not callable(derive):
            raise InputError("derive: give a function from a DataFrame to a dict of columns")
        if own := [new.column for new in features if new.column in (old.column for old in self.features)]:
            raise InputError(f'adding: {own[0]} is a feature already; to replace it, call without("{own[0]}") first')
        # A rate may pair a derived column with one that the task has already.
        known = {*self.columns_read, *self.derived}
        made = (name for one in features for name in columns_of(one) if name == one.column or name not in known)
        added = () if derive is None else (Derivation(tuple(dict.fromkeys(made)), derive),)
        if added and not added[0].columns:
            raise InputError('derive: the task reads these columns already; give the new one a name, as Rate("group")')
        spare = {feature.column for feature in self.auxiliary}
        return replace(
            self,
            features=[*self.features, *features],
            auxiliary=[*self.auxiliary, *(one for one in reads if getattr(one, "column", None) not in spare)],
            derivations=self.derivations + added,
        )

    def made_up(self, rows: int = 1000, seed: int = 0) -> pd.DataFrame:
        """A table that fits the task, with some signal and no real row. Its ids mark it as synthetic.

        Args:
            rows: How many.
            seed: The same seed gives the same table.

        >>> Task([Number("age", centre=55, unit=10)], "disease").made_up(200).columns.tolist()
        ['row_id', 'age', 'disease']
        """
        return made_up_table(self, self.base_table, rows, seed)

    # What models see

    @cached_property
    def for_models(self) -> Self:
        """The task of rows whose rates have been learned. Each `Rate` is then a number like any other."""
        features = [feature.learned if isinstance(feature, Rate) else feature for feature in self.features]
        return replace(self, features=features) if self.rates else self

    @property
    def bins(self) -> Array:
        """For each feature, how many bins trees see."""
        return np.array([feature.bins for feature in self.features])

    @property
    def categorical(self) -> Array:
        """For each feature, whether its bins have no order."""
        return np.array([isinstance(feature, Category) and not feature.ordered for feature in self.features])

    @property
    def dtype(self) -> type[np.floating[Any]]:
        """Of a cohort's values: float32, unless a number needs more digits."""
        numbers = (one for one in (*self.features, *self.auxiliary) if isinstance(one, Number))
        return np.float64 if any(number.dtype is np.float64 for number in numbers) else np.float32

    # What is known to work

    @property
    def usual_rate(self) -> float:
        """About the share of events, for a model's first guess and its class weights. A half means unknown."""
        return 0.5

    @property
    def first_guess(self) -> float:
        """The score at which training starts."""
        return float(round(np.log(self.usual_rate / (1 - self.usual_rate))))

    def is_weak(self, feature: Feature) -> bool:
        """Whether a linear model's `weak_factor` applies to it."""
        return isinstance(feature, Category)

    def private_scale(self, feature: Feature) -> float:
        """What its columns are multiplied by under `epsilon`. A long column uses up more of a patient's bound."""
        return 1.0 if isinstance(feature, Category) else 0.5

    def tuned_settings(self, model: str) -> dict[str, Any]:
        """The learner's settings that were tuned for this task. They replace the general defaults."""
        return {}

    def tuned_options(self) -> OptionTable | None:
        """The aggregators' options that were tuned for this task; None if the general ones apply."""
        return None

    # What clinics and saved models must agree on

    @cached_property
    def probe(self) -> Probe | None:
        """What the `derive` functions make of some made-up rows. It tells them apart without naming code."""
        return make_probe(self, self.base_table) if self.derivations else None

    @cached_property
    def known_leaks(self) -> tuple[str, ...]:
        """The leaks that show without any real row, so that a coordinator that has none still marks its model."""
        return made_up_leaks(self, self.made_up(PROBE_ROWS)) if self.probe else ()

    def outcome_settings(self) -> dict[str, Any]:
        """As a task file holds them. A yes-or-no outcome names no kind, so that every release reads it."""
        return ({} if self.kind == Layout.kind else {"kind": self.kind}) | self.target.settings()

    @cached_property
    def definition(self) -> dict[str, str]:
        """What a model's numbers mean, part by part, as text that two tasks can be compared by."""
        outcome = {"column": self.outcome, **self.outcome_settings()}
        # Two teams may scale one outcome differently, and still predict the same thing.
        scale = {key: outcome.pop(key) for key in ("centre", "unit") if key in outcome}
        parts = {"encoder_version": str(ENCODER_VERSION), "outcome": json.dumps(outcome, ensure_ascii=False)}
        if scale:
            parts["scale of the outcome"] = json.dumps(scale)
        for feature in self.features:
            settings = feature.settings() | {"derived": not self.derived.isdisjoint(columns_of(feature))}
            shown = {key: value for key, value in settings.items() if value not in ([], feature.column)}
            parts[f"feature {feature.column}"] = json.dumps(shown, ensure_ascii=False)
        return parts | {"order of the features": ", ".join(feature.column for feature in self.features)}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tasks that give the same design matrix and outcome."""
        return digest(json.dumps([self.definition, self.probe and self.probe.digest]))

    @property
    def words(self) -> Words:
        subject = self.title or self.outcome
        if not self.title and not all(map(is_yes, self.positive)):
            values = " or ".join(f"'{value}'" for value in self.positive)
            subject = f"whether {self.outcome} is {values}"
        return Words(printable(self.target.question(subject)), rate=self.target.terms.mean)

    def describe(self) -> dict[str, Any]:
        """For reports and a run's files."""
        titles = {feature.column: feature.title for feature in (*self.features, *self.auxiliary)}
        return asdict(self.words) | {
            "kind": self.kind,
            "fingerprint": self.fingerprint,
            "features": [feature.column for feature in self.features],
            "groups": [titles[column] for column in self.groups],
        }

    # How rows are made up, dealt out and shown

    def base_table(self, rows: int, seed: int) -> pd.DataFrame:
        """Made-up rows with the outcome. `made_up` adds any column that they lack."""
        return plain_table(self, rows, seed)

    def ordering(self, values_of: Callable[[str], Array], partition: str) -> Array | None:
        """What the partition `age` or `specialty` sorts the rows by, NaN if unknown. None if the task lacks it.

        `values_of` is a cohort's `feature`.
        """
        named = [one for one in (*self.auxiliary, *self.features) if plain_name(one.column) == partition]
        return values_of(named[0].column) if named else None

    def case_mix(self, values_of: Callable[[str], Array]) -> dict[str, float]:
        """Figures for the table of clinics, besides their sizes and rates."""
        return {}
