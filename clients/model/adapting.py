"""adapted.json: what each clinic adds to the global model's scores, to fit them to its own patients.

That takes no exchange, and the shift is no part of the published model.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from aggregators.errors import printable
from clients.errors import InputError

ADAPTED_FILE = "adapted.json"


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
