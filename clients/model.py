"""A trained, calibrated model, and its file: versioned JSON, never a pickle."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field, StrictBool, StrictStr
from scipy.special import expit

from aggregators import pack
from aggregators.errors import printable
from aggregators.kernels.devices import Array
from aggregators.kernels.fedcrf import nearest
from aggregators.payloads.codec import Tensor
from aggregators.payloads.envelope import Bounded, Name, Schema
from aggregators.payloads.fields import Count, Fraction, Positive
from clients.errors import InputError
from clients.learners.base import Predictor
from clients.learners.catalogue import PREDICTORS
from clients.messages import checked
from clients.mods.fedcrf import Centres
from clients.storage import restore, write_atomically
from clients.tables.cohort import Cohort
from clients.us130.vocabulary import ENCODER_VERSION, FEATURES

FORMAT_VERSION = 1
MODEL_FILE = "model.json"
_MAX_BYTES = 1 << 30
_IMPORTANCE_ROWS = 1000


class Calibration(Schema):
    """probability = 1 / (1 + exp(-(slope * score + intercept))); a row is flagged from `threshold` on."""

    slope: Positive
    intercept: Bounded
    threshold: Fraction


class _File(Schema):
    encoder_version: Count
    name: Name
    synthetic: StrictBool
    calibration: Calibration
    centres: Centres | None
    kind: StrictStr
    parameters: Annotated[dict[str, Any], Field(strict=True)]


def _stored(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return {name: _stored(item) for name, item in value if name in value.model_fields}
    if isinstance(value, list):
        return [_stored(item) for item in value]
    return pack(value.values) if isinstance(value, Tensor) else pack(value) if isinstance(value, np.ndarray) else value


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    name: str
    predictor: Predictor
    calibration: Calibration
    #: FedCRF's cluster centres.
    centres: Array | None = None
    #: Whether it was trained on made-up patients.
    synthetic: bool = False

    def __repr__(self) -> str:
        return f"Model({self.name}{', trained on synthetic data' * self.synthetic})"

    def probabilities(self, cohort: Cohort) -> Array:
        """Each encounter's probability of a readmission within 30 days."""
        if not isinstance(cohort, Cohort):
            raise InputError(
                "the model takes encoded rows, such as clinics.test or us130_app.load(table).cohort; "
                "for rows without labels, save it and run `us130 predict`"
            )
        calibrated: Array = expit(self.calibration.slope * self.predictor.scores(cohort) + self.calibration.intercept)
        return calibrated

    def predict(self, cohort: Cohort) -> pd.DataFrame:
        """One row for each encounter, in order."""
        probabilities = self.probabilities(cohort)
        flagged = (probabilities >= self.calibration.threshold).astype(int)
        table = pd.DataFrame({"encounter_id": cohort.encounters, "probability": probabilities, "predicted": flagged})
        if self.centres is not None and self.centres.size:
            table["centre_distance"] = np.sqrt(nearest(cohort.design(), self.centres)[1])
        return table.assign(**self.mark)

    @property
    def mark(self) -> dict[str, str]:
        """The column that every table gets if it comes from made-up patients."""
        return {"trained_on": "synthetic data"} if self.synthetic else {}

    def importance(self, cohort: Cohort) -> pd.DataFrame:
        """By feature: how far the probability moves, on average, when its values are shuffled among rows."""
        random = np.random.default_rng(0)
        sample = cohort.take(random.permutation(len(cohort))[:_IMPORTANCE_ROWS])
        copies = []
        for place in range(len(FEATURES)):
            values = sample.values.copy()
            values[:, place] = random.permutation(values[:, place])
            copies.append(sample.with_values(values))
        shuffled = self.probabilities(Cohort.joined(copies)).reshape(len(FEATURES), -1)
        change = np.abs(shuffled - self.probabilities(sample)).mean(axis=1)
        table = pd.DataFrame({"feature": [feature.title for feature in FEATURES], "importance": change})
        return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)

    def to_json(self) -> str:
        """The content of the model's file."""
        if self.predictor.kind not in PREDICTORS:
            raise InputError(
                "your own torch module cannot be saved without pickle; save model.predictor.module.state_dict()"
            )
        content = {
            "format_version": FORMAT_VERSION,
            "encoder_version": ENCODER_VERSION,
            "name": self.name,
            "synthetic": self.synthetic,
            "calibration": _stored(self.calibration),
            "centres": _stored(self.centres),
            "kind": self.predictor.kind,
            "parameters": _stored(self.predictor),
        }
        return json.dumps(content, allow_nan=False)

    def save(self, folder: str | Path) -> Path:
        path = Path(folder) / MODEL_FILE
        restore(path.parent)
        write_atomically(path, self.to_json())
        return path

    @classmethod
    def load(cls, path: str | Path) -> "Model":
        """From a run's folder, or from the model file itself."""
        file = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
        try:
            restore(file.parent)
            if file.stat().st_size > _MAX_BYTES:
                raise ValueError(f"it is over {_MAX_BYTES >> 30} GB, which is the limit")
            raw = json.loads(file.read_bytes())
            version = raw.get("format_version") if isinstance(raw, dict) else None
            if type(version) is not int or version < 1:
                raise ValueError("it has no format_version")
            content = checked(_File, raw) if version <= FORMAT_VERSION else None
            if content is None or content.encoder_version != ENCODER_VERSION or content.kind not in PREDICTORS:
                raise InputError(f"{printable(file)}: was saved by a newer version; upgrade flnet-aggregators")
            predictor = checked(PREDICTORS[content.kind], content.parameters)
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
        return cls(content.name, predictor, content.calibration, content.centres, content.synthetic)
