"""A predictor in a model file: numbers only. A team's own is put together again from the code that the team passes."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, StrictStr

from aggregators import pack
from aggregators.errors import PayloadError, located, printable
from aggregators.kernels.devices import Array
from aggregators.payloads.codec import Tensor
from aggregators.payloads.envelope import AnyValues, Reals, Schema
from aggregators.payloads.fields import Count
from aggregators.payloads.packing import unpacked_tensors
from clients.errors import InputError
from clients.learners.base import Learner, Predictor
from clients.learners.catalogue import PREDICTORS, REGISTERED, is_subclass, validate_learner
from clients.learners.choice import is_factory, is_module
from clients.learners.networks.architecture import shape_text
from clients.learners.networks.modules import averageable, load_state, made_by, seeded, working_copy
from clients.learners.networks.own import OwnNetwork
from clients.learners.trial import TRIAL_ROWS, trial_rows
from clients.messages import checked
from clients.tasks.definitions import difference
from clients.tasks.task import Task

KINDS = (*PREDICTORS, OwnNetwork.kind, Predictor.kind)
#: Processors differ in the last digits of a float32 network's scores. Other code differs by far more.
_TOLERANCE = 1e-3
#: Scores beyond this all mean certainty, and an infinite one has no place in a file.
_SURE = 1000.0


class _OwnNumbers(Schema):
    #: The model's scores of the trial rows. They tell whether code that is passed later is the same, without naming it.
    trial_scores: Reals


class _NetworkNumbers(_OwnNumbers):
    seed: Annotated[Count, Field(lt=2**32)]
    state: dict[StrictStr, AnyValues]


class _PredictorNumbers(_OwnNumbers):
    fields: dict[StrictStr, Any]


def stored(value: Any, name: str = "") -> Any:
    """As JSON's types, with packed tensors. `name` is the field that it lies in."""
    if isinstance(value, BaseModel):
        return {field: stored(item, field) for field, item in value if field in type(value).model_fields}
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return {key: stored(item, name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [stored(item, name) for item in value]
    if isinstance(value, Tensor):
        return pack(value.values)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return pack(value)
    plain = value.item() if isinstance(value, np.generic) else value
    if plain is None or isinstance(plain, str | int) or (isinstance(plain, float) and math.isfinite(plain)):
        return plain
    what = plain if isinstance(plain, float) else f"a {type(value).__name__}"
    raise InputError(
        f"the predictor's field {name} holds {what}, which a model file cannot; "
        "keep only numeric arrays, finite numbers and text in it"
    )


def _trial_scores(predictor: Predictor, task: Task) -> Array:
    scores: Array = np.nan_to_num(predictor.scores(trial_rows(task))).clip(-_SURE, _SURE)
    return scores


def saved_predictor(predictor: Predictor, task: Task) -> tuple[str, dict[str, Any]]:
    """Its kind, and its numbers."""
    if type(predictor) in PREDICTORS.values():
        unset = [name for name in predictor.left_out_if_none if getattr(predictor, name) is None]
        return predictor.kind, {name: value for name, value in stored(predictor).items() if name not in unset}
    trial = {"trial_scores": _trial_scores(predictor, task).tolist()}
    if isinstance(predictor, OwnNetwork):
        return OwnNetwork.kind, trial | {"seed": predictor.seed, "state": stored(averageable(predictor.module))}
    return Predictor.kind, trial | {"fields": stored(predictor)}


def opened_predictor(kind: str, name: str, parameters: dict[str, Any], task: Task, code: Any) -> Predictor:
    """Raises `InputError` if the team's `code` is lacking or does not fit, and `ValueError` if the file is damaged."""
    if kind in PREDICTORS:
        return checked(PREDICTORS[kind], parameters)
    is_network = kind == OwnNetwork.kind
    numbers = checked(_NetworkNumbers, parameters) if is_network else checked(_PredictorNumbers, parameters)
    if numbers.trial_scores.shape != (TRIAL_ROWS,):
        raise PayloadError(f"trial_scores: must be {TRIAL_ROWS} numbers")
    what, example = ("network", "Net") if is_network else ("learner", "MyLearner")
    fix = (
        f"pass the {what} that it was trained with, as Model.load(folder, module={example}) or --module team:{example}"
    )
    code = code.get(name) if isinstance(code, Mapping) else code
    if code is None and not is_network:
        code = REGISTERED.get(name)
    if code is None:
        raise InputError(f"needs the code of the {what} {name}, which a model file never holds; {fix}")
    try:
        predictor = _network(numbers, task, code) if isinstance(numbers, _NetworkNumbers) else _own(numbers, code)
        _require_same_scores(predictor, task, numbers.trial_scores)
    except InputError as error:
        raise InputError(f"the code that was passed does not fit the {what} {name}: {error}; {fix}") from None
    return predictor


def _network(numbers: _NetworkNumbers, task: Task, code: Any) -> Predictor:
    template = made_by(code, task, numbers.seed) if is_factory(code) and not is_subclass(code, Learner) else code
    if not is_module(template):
        raise InputError("it is neither a torch module nor a factory of one")
    with seeded(numbers.seed) as torch:
        module = working_copy(torch, template, task)
        shapes = (
            {f"tensor {name}": shape_text(values.shape) for name, values in state.items()}
            for state in (averageable(module), numbers.state)
        )
        if cause := difference(next(shapes), next(shapes), "in this module", "in the saved model"):
            raise InputError(cause)
        return OwnNetwork(module=load_state(torch, module, numbers.state), seed=numbers.seed)


def _own(numbers: _PredictorNumbers, code: Any) -> Predictor:
    if is_subclass(code, Learner):
        validate_learner(code)
        code = code.predictor_kind
    if not is_subclass(code, Predictor):
        raise InputError("it is neither a Learner class nor a Predictor class")
    fields = ({f"field {name}": "" for name in names} for names in (code.model_fields, numbers.fields))
    if cause := difference(next(fields), next(fields), f"in {code.__name__}", "in the saved model"):
        raise InputError(cause)
    values = unpacked_tensors({"fields": numbers.fields})["fields"]
    try:
        predictor: Predictor = checked(code, values)
    except PayloadError as error:
        raise InputError(f"{code.__name__} refuses the saved {printable(error)}") from None
    return predictor


def _require_same_scores(predictor: Predictor, task: Task, saved: Array) -> None:
    try:
        scores = _trial_scores(predictor, task)
    except Exception as error:  # a team's code may raise anything
        raise InputError(f"on made-up rows it raised {located(error)}") from None
    if not np.allclose(scores, saved, rtol=_TOLERANCE, atol=_TOLERANCE):
        raise InputError("with the saved numbers, it gives made-up rows other scores than the trained model did")
