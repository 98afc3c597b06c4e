"""The tool's hyperparameters, inputs and outputs; and app.yml, which is written from them."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from aggregators.errors import printable
from clients.errors import InputError
from clients.learners.catalogue import LEARNERS
from clients.privacy.policy import NO_POLICY, Policy
from clients.privacy.settings import DEFAULT_DELTA
from clients.run.options import parse_options
from clients.run.settings import SETTINGS
from clients.run.spec import RunSpec
from us130_app.runtime.app import RunConfig
from us130_app.runtime.sdk import AppInputConfig, AppOutputConfig

C = TypeVar("C")
AUTO = "auto"
#: The platform counts all exchanges, as `federated_rounds`, and the training rounds follow from that.
#: A hyperparameter is the same at every clinic, which a device cannot be.
_HYPERPARAMETERS = {name: setting for name, setting in SETTINGS.items() if name not in ("rounds", "device")}
_TYPES = {str: "STRING", int: "INTEGER", float: "FLOAT"}
_EXPECTED = {str: "text", int: "a whole number", float: "a number, such as 0.5", bool: "true or false"}
#: The platform's editor takes a minus sign in a number for a range, and refuses an exponent. So these are text there.
_ENTERED_AS_TEXT = ("intercept_shift", "delta")
#: The SDK reads these from the hyperparameters for its own use.
_SDK_NAMES = ("communication_id", "total_rounds", "output_filename", "app_id", "local")


def _with_the_runs_settings(config: type[C]) -> type[C]:
    """Adds a hyperparameter for each setting of a run that the class does not word by itself."""
    for name, setting in _HYPERPARAMETERS.items():
        if name not in config.__annotations__:
            # A field of the platform's form always holds a value, so 0 stands for a number that is not set.
            unset = setting.default is None
            config.__annotations__[name] = get_args(setting.kind)[0] if unset else setting.kind
            description = f"{setting.about.help} 0 is off." if unset else setting.about.help
            setattr(config, name, Field(default=0 if unset else setting.default, description=description))
    return config


@dataclass
@_with_the_runs_settings
class ToolConfig(RunConfig):
    """The hyperparameters. Their ranges are checked with the plan, where a fault leaves nobody waiting."""

    federated_rounds: int = Field(
        default=24, description="Exchanges in all, set-up, calibration and evaluation included. Boosting is best at 60."
    )
    model: str = Field(default="logistic", description="The model family.", examples=list(LEARNERS))
    aggregator: str = Field(default=AUTO, description="A registered aggregator's name, or auto for the model's own.")
    aggregator_options: str = Field(default="", description="KEY=VALUE pairs, such as: trim=2, client.lr=0.1")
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
        # The platform's form keeps a default as text, and would draw a boolean's "false" as a ticked box.
        examples=["false", "true"],
    )
    epsilon: float = Field(
        default=0.0,
        description="Differential privacy for each patient, such as 1; 0 is off. For logistic, with federated_rounds "
        "45, and mlp, with 65; add 2 under secure.",
    )
    delta: float = Field(default=DEFAULT_DELTA, description="The delta of epsilon. Change it only with epsilon set.")

    @property
    def spec(self) -> RunSpec:
        return self.under(NO_POLICY)

    def under(self, policy: Policy) -> RunSpec:
        """Raises if the hyperparameters leave a doubt, since a run must never have less privacy than was meant."""
        policy.require_run(self.secure, self.epsilon, self.delta)
        if not self.epsilon and self.delta != DEFAULT_DELTA:
            raise InputError(
                f"delta is {self.delta:g}, but epsilon is 0, which turns differential privacy off; "
                f"set epsilon too, such as 1, or set delta back to {DEFAULT_DELTA:g}"
            )
        settings = {name: getattr(self, name) for name in _HYPERPARAMETERS}
        settings |= {name: None for name, value in settings.items() if SETTINGS[name].default is None and not value}
        pairs = [pair for pair in self.aggregator_options.replace(";", ",").split(",") if pair.strip()]
        return RunSpec(
            model=self.model,
            aggregator=None if self.aggregator.strip() in ("", AUTO) else self.aggregator.strip(),
            options=parse_options(pairs),
            policy=policy,
            **settings | {"delta": self.delta if self.epsilon else None},
        )

    @property
    def protection(self) -> str | None:
        """The hyperparameter that forbids uploading what might quote a row, if any."""
        return "secure" if self.secure else "epsilon" if self.epsilon else None


@dataclass
class _Refused(ToolConfig):
    """Hyperparameters that cannot be used. The clinic must still greet the others, so the error is raised later."""

    cause: str = ""

    def under(self, policy: Policy) -> RunSpec:
        raise InputError(self.cause)


def read_config(values: Mapping[str, Any]) -> ToolConfig:
    """The hyperparameters that the platform sent. If one is unknown or unreadable, the result's `spec` raises.

    Any unknown name may be a misspelt privacy setting, so none is passed over.

    >>> read_config({"Epsilon": 1}).spec
    Traceback (most recent call last):
    clients.errors.InputError: there is no hyperparameter 'Epsilon'; write epsilon
    """
    known, faults = [field.name for field in fields(ToolConfig)], {}
    for name in sorted(values.keys() - {*known, *_SDK_NAMES}):
        near = get_close_matches(name.lower(), known, n=1)
        fix = f"write {near[0]}" if near else f"remove it, or choose from {', '.join(known)}"
        faults[name] = f"there is no hyperparameter '{printable(name, 60)}'; {fix}"
    try:
        config = TypeAdapter(ToolConfig).validate_python(values)
    except ValidationError as error:
        for fault in error.errors():
            name = str(fault["loc"][0])
            expected = _EXPECTED[ToolConfig.__annotations__[name]]
            faults[name] = f"{name}: must be {expected}, not '{printable(values[name], 40)}'"
    if not faults:
        return config
    usable = {name: values[name] for name in known if name in values and name not in faults}
    return _Refused(**usable, cause=next(iter(faults.values())))


def floor_of(policy: Policy, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The policy's values, for those of app.yml's `defaults` that lie below it."""
    usual = read_config(defaults)
    return policy.defaults(usual.secure, usual.epsilon, usual.delta, usual.model)


@dataclass
class ToolInput(AppInputConfig):
    #: A path, because pandas' defaults would misread lab results and diagnosis codes.
    data: Path = Field(description="The clinic's table, with the columns of the tool's task.", title="CSV")


@dataclass
class ToolOutput(AppOutputConfig):
    predictions: Any = Field(default=None, description="Each held-out or new row's prediction.", title="CSV")
    coefficients: Any = Field(default=None, description="Coefficients, effects or feature importances.", title="CSV")
    explanation: Any = Field(default=None, description="The global model against this clinic's own.", title="HTML")
    report: Any = Field(default=None, description="A short summary.", title="TEXT")


def _described(kind: type) -> dict[str, Any]:
    return {field.name: field.default for field in fields(kind) if hasattr(field.default, "description")}


def _form_type(name: str, field: Any) -> str:
    if field.examples:
        return "CATEGORICAL"
    return "STRING" if name in _ENTERED_AS_TEXT else _TYPES[type(field.default)]


def _as_text(default: Any) -> str:
    return str(default).lower() if isinstance(default, bool) else str(default)


def app_yml(name: str, question: str, defaults: Mapping[str, Any], models: Sequence[str]) -> str:
    """`question` is what the task predicts, and `models` can do that. `defaults` replace those in `ToolConfig`."""
    hyperparameters = [
        {
            "name": key,
            "type": _form_type(key, field),
            "description": field.description,
            "default": _as_text(defaults.get(key, field.default)),
            "options": list(models) if key == "model" else field.examples or [],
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
