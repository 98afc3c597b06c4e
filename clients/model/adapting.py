"""What a clinic does with the global model on its own: it checks it, and shifts it to its own event rate.

Neither takes an exchange, and the shift is no part of the published model.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError
from scipy.optimize import brentq
from scipy.special import expit, logit

from aggregators.errors import printable
from aggregators.kernels.devices import Array
from aggregators.sums.metrics import is_publishable
from clients.errors import InputError
from clients.targets.ranking import Ranking

ADAPTED_FILE = "adapted.json"
#: The standard deviation of the prior on a shift. It weighs as much as about four events that need no shift.
_PRIOR_SD = 0.5
MAX_SHIFT = 50.0
#: With few rows, even a useful model cannot be told from chance. So only a model under this AUROC is warned of.
_NEAR_CHANCE = 0.55


def log_odds(probabilities: Array) -> Array:
    finite: Array = logit(np.clip(probabilities.astype(float), 1e-15, 1 - 1e-15))
    return finite


def intercept_shift(probabilities: Array, labels: Array) -> float:
    """What to add to the log-odds so that the expected events are the observed ones; less, where events are few.

    It solves sum(y - expit(logit(p) + a)) = a / 0.5**2. Twice the expected events call for about log(2.25) = 0.81:

    >>> round(intercept_shift(np.full(10_000, 0.1), np.arange(10_000) % 5 == 0), 2)
    0.81
    >>> round(intercept_shift(np.full(10, 0.1), np.arange(10) % 5 == 0), 2)
    0.2
    """
    scores, events = log_odds(probabilities), int(labels.sum())

    def excess(shift: float) -> float:
        return float(events - expit(scores + shift).sum() - shift / _PRIOR_SD**2)

    return float(brentq(excess, -MAX_SHIFT, MAX_SHIFT))


def is_at_chance(probabilities: Array, labels: Array) -> bool:
    """Whether there are rows enough to judge by, and their AUROC is neither clearly nor usefully above 0.5."""
    rows, events = len(labels), int(labels.sum())
    if not is_publishable(rows, events):
        return False
    error_by_chance = np.sqrt((rows + 1) / (12 * events * (rows - events)))  # Mann and Whitney's
    return bool(Ranking(probabilities, labels).figures()[0] < min(0.5 + 1.96 * error_by_chance, _NEAR_CHANCE))


class _File(BaseModel):
    #: Format 2 adds `personal`, and is written only if there is any.
    format_version: Literal[1, 2]
    #: Of the model's file. A shift means nothing beside another model.
    sha256: str
    intercept_shifts: dict[str, FiniteFloat] = Field(min_length=1)
    #: By clinic, the entries of the model's file that differ in its own model.
    personal: dict[str, dict[str, Any]] = {}


def adapted_text(model_text: str, shifts: dict[str, float], personal_texts: Mapping[str, str] | None = None) -> str:
    """The content of adapted.json, for the model whose file holds `model_text`.

    `personal_texts` has the same for each clinic that has a model of its own.
    """
    digest = hashlib.sha256(model_text.encode()).hexdigest()
    personal = {
        clinic: {name: value for name, value in json.loads(text).items() if name in ("calibration", "parameters")}
        for clinic, text in (personal_texts or {}).items()
    }
    content = _File(format_version=2 if personal else 1, sha256=digest, intercept_shifts=shifts, personal=personal)
    return content.model_dump_json(indent=1, exclude_defaults=True) + "\n"


def shift_of(clinic: str, shifts: dict[str, float]) -> float:
    if clinic not in shifts:
        raise InputError(
            f"there is no adapted model of '{printable(clinic, 80)}'; choose from {printable(', '.join(shifts), 600)}"
        )
    return shifts[clinic]


def read_adaptation(model_file: Path, clinic: str) -> tuple[float, dict[str, Any]]:
    """One clinic's shift and its own entries of the model's file, from the adapted.json beside the model's file."""
    file = model_file.with_name(ADAPTED_FILE)
    if not file.is_file():
        raise InputError(f"{printable(file)} is missing; train again to get it, or name no clinic for the global model")
    try:
        content = _File.model_validate_json(file.read_bytes())
    except ValidationError:
        raise InputError(
            f"{printable(file)}: is damaged, or from a newer version; copy it again, or upgrade flnet-aggregators"
        ) from None
    if content.sha256 != hashlib.sha256(model_file.read_bytes()).hexdigest():
        raise InputError(f"{printable(file)}: belongs to another model; use the {model_file.name} of the same run")
    return shift_of(clinic, content.intercept_shifts), content.personal.get(clinic, {})
