"""The tool's hyperparameters, inputs and outputs; and app.yml, which is written from them."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field
from pydantic.dataclasses import dataclass

from clients.learners.catalogue import LEARNERS
from clients.privacy.settings import DEFAULT_DELTA, Privacy
from us130_app.runtime.app import RunConfig
from us130_app.runtime.sdk import AppInputConfig, AppOutputConfig

AUTO = "auto"
_TYPES = {str: "STRING", int: "INTEGER", float: "FLOAT", bool: "BOOLEAN"}


@dataclass
class ToolConfig(RunConfig):
    """Loosely typed: a value that the SDK refused would leave the other clinics waiting."""

    federated_rounds: int = Field(
        default=24, description="Exchanges in all, set-up, calibration and evaluation included. Boosting is best at 60."
    )
    model: str = Field(default="logistic", description="The model family.", examples=list(LEARNERS))
    aggregator: str = Field(default=AUTO, description="A registered aggregator's name, or auto for the model's own.")
    aggregator_options: str = Field(default="", description="KEY=VALUE pairs, such as: trim=2, client.lr=0.1")
    seed: int = Field(default=0, description="The same seed gives the same model.")
    intercept_shift: float = Field(
        default=0.0,
        description="For a prediction: adapts the model to this clinic. Its training report gives the value.",
    )
    validation_share: float = Field(
        default=0.2, description="The share of each clinic's patients held out for evaluation."
    )
    secure: bool = Field(
        default=False,
        description="Mask every payload, so that the coordinator sees only sums. Takes 3 clinics and 3 more exchanges.",
    )
    epsilon: float = Field(
        default=0.0,
        description="Differential privacy for each patient, such as 1; 0 is off. For logistic, with federated_rounds "
        "45, and mlp, with 65; add 2 under secure.",
    )
    delta: float = Field(default=DEFAULT_DELTA, description="The delta of epsilon.")

    @property
    def privacy(self) -> Privacy:
        return Privacy(self.secure, epsilon=self.epsilon, delta=self.delta) if self.epsilon else Privacy(self.secure)

    @property
    def protection(self) -> str | None:
        """The hyperparameter that forbids uploading what might quote a row, if any."""
        return "secure" if self.secure else "epsilon" if self.epsilon else None


@dataclass
class ToolInput(AppInputConfig):
    #: A path, because pandas' defaults would misread lab results and diagnosis codes.
    data: Path = Field(description="The clinic's table, with the columns of the tool's task.", title="CSV")


@dataclass
class ToolOutput(AppOutputConfig):
    predictions: Any = Field(default=None, description="Each held-out or new row's probability.", title="CSV")
    coefficients: Any = Field(
        default=None, description="Coefficients, odds ratios or feature importances.", title="CSV"
    )
    explanation: Any = Field(default=None, description="The global model against this clinic's own.", title="HTML")
    report: Any = Field(default=None, description="A short summary.", title="TEXT")


def _described(kind: type) -> dict[str, Any]:
    return {field.name: field.default for field in fields(kind) if hasattr(field.default, "description")}


def app_yml(name: str, question: str, defaults: Mapping[str, Any], own_models: Sequence[str]) -> str:
    """`question` is what the task predicts, and `defaults` take the place of those in `ToolConfig`."""
    hyperparameters = [
        {
            "name": key,
            "type": "CATEGORICAL" if field.examples else _TYPES[type(field.default)],
            "description": field.description,
            "default": "false" if field.default is False else str(defaults.get(key, field.default)),
            "options": [*own_models, *field.examples] if key == "model" else field.examples or [],
        }
        for key, field in _described(ToolConfig).items()
    ]

    def files(kind: type, required: bool) -> list[dict[str, Any]]:
        return [
            {"name": key, "type": field.title, "description": field.description, "required": required}
            for key, field in _described(kind).items()
        ]

    info = {
        "name": name,
        "slug": name,
        "type": "ANALYSIS",
        "sourceUrl": None,
        "shortDescription": f"Federated prediction of {question}. Not for clinical use.",
        "longDescription": None,
    }
    config = {
        "hyperparams": hyperparameters,
        "input": files(ToolInput, True),
        "output": files(ToolOutput, False),
    }
    return str(yaml.safe_dump({"info": info, "config": config}, sort_keys=False))
