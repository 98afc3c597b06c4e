"""A trained, calibrated model, and its file: versioned JSON, never a pickle."""

import json
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, StrictBool, StrictStr

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from aggregators.kernels.fedcrf import nearest
from aggregators.payloads.envelope import Bounded, Name, Reals, Schema
from aggregators.payloads.fields import Count, Fraction, Positive
from clients.errors import InputError
from clients.learners.base import Predictor
from clients.learners.catalogue import PREDICTORS
from clients.messages import checked
from clients.methods.fedcrf import require_centres_fit
from clients.model.adapting import read_adaptation
from clients.model.explanation import explanation, reference_patient
from clients.model.merges import Merges, merging
from clients.model.numbers import KINDS, opened_predictor, saved_predictor, stored
from clients.model.rates import Rates
from clients.model.task import SavedTask, saved_task
from clients.storage import restore, write_atomically
from clients.tables.table import frame_rows, read_table
from clients.tasks.cohort import Cohort
from clients.tasks.definitions import difference
from clients.tasks.derivation import leak_warning
from clients.tasks.encoder import for_prediction
from clients.tasks.task import ENCODER_VERSION, Task
from clients.tasks.task_file import as_task
from clients.us130.task import US130

#: Format 2 adds `task`, `leaks`, and the kinds of a team's own models. One of our models on the built-in task is
#: saved as format 1, which every release opens. Format 3 is for a task that needs format 2 of the task file, and
#: adds `rates`. Format 4 is for a model with `merges`.
FORMAT_VERSION = 4
MODEL_FILE = "model.json"
_MAX_BYTES = 1 << 30
_IMPORTANCE_ROWS = 1000


class Calibration(Schema):
    """The target predicts from slope * score + intercept. For yes or no, a row is flagged from `threshold` on."""

    slope: Positive
    intercept: Bounded
    threshold: Fraction


class _File(Schema):
    encoder_version: Count
    name: Name
    synthetic: StrictBool
    calibration: Calibration
    centres: Reals | None
    kind: StrictStr
    parameters: Annotated[dict[str, Any], Field(strict=True)]
    task: SavedTask | None = None
    leaks: list[Name] = []
    rates: Rates | None = None
    merges: Merges | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained, calibrated model: `result.model`, or what `Model.load` opens.

    >>> import us130_app
    >>> from clients import Number, Task
    >>> task = Task([Number("age", centre=55, unit=10)], "disease")
    >>> clinics = us130_app.partition(us130_app.load("synthetic", rows=500, task=task), 2)
    >>> model = us130_app.simulate(clinics, "logistic-exact", baselines=False).model
    >>> model.predict(pd.DataFrame({"age": [40, 70]})).columns.tolist()
    ['row_id', 'probability', 'predicted', 'trained_on']
    """

    name: str
    predictor: Predictor
    calibration: Calibration
    #: FedCRF's cluster centres.
    centres: Array | None = None
    #: Whether it was trained on made-up patients.
    synthetic: bool = False
    task: Task = US130
    #: The derived features that depended on other rows in training.
    leaks: tuple[str, ...] = ()
    #: What the run has learned for the task's `Rate` features, if it has any.
    rates: Rates | None = None
    #: The rare levels that count as others, if it was trained under `min_cell`.
    merges: Merges | None = None

    def __repr__(self) -> str:
        remarks = [self.name]
        if self.synthetic:
            remarks.append("trained on synthetic data")
        if self.leaks:
            remarks.append(f"with a possible leak in {', '.join(self.leaks)}")
        return f"Model({', '.join(remarks)})"

    def _encoded(self, rows: Cohort | pd.DataFrame) -> Cohort:
        if isinstance(rows, pd.DataFrame):
            # With their numbers, rows that are all empty are not skipped, and the result lines up with the frame.
            numbered = rows.assign(**{"Unnamed: 0": range(len(rows))})
            encoded = for_prediction(read_table(frame_rows(numbered), "DataFrame", self.task.header), self.task)
            if len(encoded.cohort) != len(rows):
                raise InputError("DataFrame: some of its rows repeat its header; remove them")
            remarks = [str(note) for note in encoded.notes]
            if leaks := dict.fromkeys([*self.leaks, *encoded.cohort.leaks]):
                remarks.append(leak_warning(list(leaks)))
            for remark in remarks:
                warnings.warn(remark, stacklevel=3)
            return encoded.cohort
        if not isinstance(rows, Cohort):
            raise InputError("the model takes a DataFrame, or encoded rows such as clinics.test; use pd.read_csv(file)")
        if rows.task.fingerprint != self.task.fingerprint:
            cause = difference(rows.task.definition, self.task.definition, "in the rows' task", "in the model's")
            raise InputError(
                f"these rows were read under another task: {cause or 'its derive gives other values'}; "
                "read them with us130_app.load(data, task=model.task)"
            )
        return rows

    def _rated(self, rows: Cohort) -> Cohort:
        """As the predictor takes them."""
        return self.rates.applied(rows) if self.rates else rows

    def _calibrated(self, scores: Array) -> Array:
        return self.calibration.slope * scores + self.calibration.intercept

    def from_scores(self, scores: Array, rows: Cohort) -> Array:
        """What it predicts for rows that a predictor has given these scores."""
        return self.task.target.predicted(self._calibrated(scores), rows.outcomes)

    def predictions(self, cohort: Cohort | pd.DataFrame) -> Array:
        """Each row's probability, value, count or risk, by the kind of outcome. It takes what `predict` takes."""
        rows = self._encoded(cohort)
        return self.from_scores(merging(self.predictor, self.merges).scores(self._rated(rows)), rows)

    def probabilities(self, cohort: Cohort | pd.DataFrame) -> Array:
        """Each row's probability of a yes-or-no outcome. It takes what `predict` takes."""
        if not self.task.target.has_classes:
            raise InputError(f"the model predicts {self.task.target.terms.outcome}, and no probability; use predict")
        return self.predictions(self._encoded(cohort))

    def predict(self, cohort: Cohort | pd.DataFrame) -> pd.DataFrame:
        """For each row, in order: its id, its `probability`, and whether it is flagged (`predicted`).

        A continuous outcome or a count has `prediction` in their place. A time to an event has `hazard_ratio`, against
        the reference patient of `explain`, and the `risk` by the task's horizon.

        Args:
            cohort: A DataFrame with the task's columns, which needs no outcome; or encoded rows. What the reader has
                to say of a DataFrame, such as unknown values, comes as warnings. The result has its index.
        """
        rows = self._encoded(cohort)
        rated, predictor = self._rated(rows), merging(self.predictor, self.merges)

        def reference() -> float:
            return float(self._calibrated(predictor.scores(reference_patient(rated.task)))[0])

        scores = self._calibrated(predictor.scores(rated))
        columns = self.task.target.columns(scores, rows.outcomes, self.calibration.threshold, reference)
        table = pd.DataFrame({self.task.row_id: rows.encounters, **columns})
        if self.centres is not None and self.centres.size:
            seen = self._rated(self.merges.applied(rows) if self.merges else rows)
            table["centre_distance"] = np.sqrt(nearest(seen.design(), self.centres)[1])
        if isinstance(cohort, pd.DataFrame) and self.task.row_id not in cohort.index.names:
            table.index = cohort.index
        return table.assign(**self.mark)

    def explain(self, cohort: Cohort | pd.DataFrame) -> pd.DataFrame:
        """What `predict` gives, with the features that raise and lower each row's risk.

        A row's `log_odds` are `reference_log_odds` plus its columns `effect: TITLE`, one a feature. The reference
        patient has each number at its centre, each category at its reference level, and the overall rate for each
        `Rate`. `raises_risk` and `lowers_risk` name the three largest effects on each side. Other kinds of outcome
        have `value`, `log_rate` or `log_hazard` in place of `log_odds`.

        Args:
            cohort: As for `predict`.

        >>> from clients import Number, Task
        >>> from us130_app import load, partition, simulate
        >>> task = Task([Number("age", centre=55, unit=10)], "disease")
        >>> model = simulate(partition(load("synthetic", rows=500, task=task), 2), rounds=1, baselines=False).model
        >>> model.explain(pd.DataFrame({"age": [55]}))["effect: age"].tolist()
        [0.0]
        """
        rows = self._encoded(cohort)
        predictor, calibration = merging(self.predictor, self.merges), self.calibration
        reasons = explanation(predictor, self._rated(rows), calibration.slope, calibration.intercept)
        table = pd.concat([self.predict(rows), reasons], axis=1)
        if isinstance(cohort, pd.DataFrame) and self.task.row_id not in cohort.index.names:
            table.index = cohort.index
        return table

    def effects_and_caveat(self) -> tuple[pd.DataFrame, str] | None:
        """If it has standard errors: the table of its effects, such as odds ratios, and what its reader must know."""
        estimated = self.predictor.effects_and_caveat(self.task)
        if not estimated or not self.merges:
            return estimated
        merged = "Under min_cell some levels were merged, so a level or its reference may include rare ones."
        return self.merges.noted(estimated[0], self.task), f"{estimated[1]} {merged}"

    def shifted(self, shift: float) -> "Model":
        """This model with `shift` added to every row's score, such as its log-odds. So a clinic adapts it."""
        if not abs(shift) <= (most := self.task.target.max_shift):
            raise InputError(f"an intercept shift must be from -{most:g} to {most:g}; copy it again")
        intercept = self.calibration.intercept + shift
        return replace(self, calibration=self.calibration.model_copy(update={"intercept": intercept}))

    @property
    def mark(self) -> dict[str, str]:
        """The columns that every table gets if the model has seen made-up patients, or may have seen the future."""
        marks = {"trained_on": "synthetic data"} if self.synthetic else {}
        if self.leaks:
            marks["possible_leak"] = ", ".join(self.leaks)
        return marks

    def importance(self, cohort: Cohort) -> pd.DataFrame:
        """By feature: how far the prediction moves, on average, when its values are shuffled among rows."""
        random, features = np.random.default_rng(0), self.task.features
        sample = cohort.take(random.permutation(len(cohort))[:_IMPORTANCE_ROWS])
        copies = []
        for place in range(len(features)):
            values = sample.values.copy()
            values[:, place] = random.permutation(values[:, place])
            copies.append(sample.with_values(values))
        shuffled = self.predictions(Cohort.joined(copies)).reshape(len(features), -1)
        change = np.abs(shuffled - self.predictions(sample)).mean(axis=1)
        table = pd.DataFrame({"feature": [feature.title for feature in features], "importance": change})
        return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)

    def to_json(self) -> str:
        """The content of the model's file."""
        kind, parameters = saved_predictor(self.predictor, self.task.for_models)
        content = {
            "format_version": 1,
            "encoder_version": ENCODER_VERSION,
            "name": self.name,
            "synthetic": self.synthetic,
            "calibration": stored(self.calibration),
            "centres": stored(self.centres),
            "kind": kind,
            "parameters": parameters,
        }
        if kind not in PREDICTORS or (self.task.definition, self.task.row_id) != (US130.definition, US130.row_id):
            task = saved_task(self.task)
            version = 2 if task["definition"]["format_version"] == 1 else 3
            content |= {"format_version": version, "task": task, "leaks": list(self.leaks)}
        if self.rates:
            content["rates"] = stored(self.rates)
        if self.merges:
            content |= {"format_version": 4, "merges": stored(self.merges)}
        return json.dumps(content, allow_nan=False)

    def save(self, folder: str | Path) -> Path:
        path = Path(folder) / MODEL_FILE
        restore(path.parent)
        write_atomically(path, self.to_json())
        return path

    @classmethod
    def load(
        cls, path: str | Path, task: Task | str | Path | None = None, module: Any = None, clinic: str | None = None
    ) -> "Model":
        """Opens a saved model.

        Args:
            path: A run's folder, or the model file itself.
            task: The task that it was trained with. The file holds the task but no code, so this is needed only if
                a feature is derived. A task that does not fit is refused, with the difference.
            module: For a team's own network or learner, what it was trained from: the factory, the module or the
                `Learner` class; or a dict of those by the models' names. Other models need none, and ignore it.
            clinic: Gives the model as this clinic adapted it, by the adapted.json beside the model's file.
        """
        given = None if task is None else as_task(task)
        file = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
        try:
            restore(file.parent)
            if file.stat().st_size > _MAX_BYTES:
                raise ValueError(f"it is over {_MAX_BYTES >> 30} GB, which is the limit")
            raw = json.loads(file.read_bytes())
            version = raw.get("format_version") if isinstance(raw, dict) else None
            if type(version) is not int or version < 1:
                raise ValueError("it has no format_version")
            shift, personal = (0.0, {}) if clinic is None else read_adaptation(file, clinic)
            content = checked(_File, raw | personal) if version <= FORMAT_VERSION else None
            if content is None or content.encoder_version != ENCODER_VERSION or content.kind not in KINDS:
                raise InputError(f"{printable(file)}: was saved by a newer version; upgrade flnet-aggregators")
            saved = content.task or checked(SavedTask, saved_task(US130))
            if cause := saved.incompatibility(given):
                raise InputError(f"{printable(file)}: {printable(cause, 2000)}")
            own = given or (saved.build() if content.task else US130)
            try:
                predictor = opened_predictor(content.kind, content.name, content.parameters, own.for_models, module)
            except InputError as error:
                raise InputError(f"{printable(file)}: {error}") from None
            predictor.require_fit(own.for_models)
            if content.rates:
                content.rates.require_fit(own)
            elif own.rates:
                raise ValueError("it lacks the task's rates")
            if content.merges:
                content.merges.require_fit(own)
            if content.centres is not None:
                require_centres_fit(content.centres, own)
        except OSError as error:
            raise InputError(
                f"{printable(file)}: {error.strerror}; give the folder that `us130 run --out` wrote"
            ) from None
        except MemoryError:
            raise InputError(
                f"{printable(file)}: does not fit in this computer's memory; use a smaller model"
            ) from None
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{printable(file)}: is damaged or not a model ({printable(error)}); train or copy it again"
            ) from None
        leaks, learned = tuple(content.leaks), (content.rates, content.merges)
        model = cls(
            content.name, predictor, content.calibration, content.centres, content.synthetic, own, leaks, *learned
        )
        return model if clinic is None else model.shifted(shift)
