"""The learners by name. A new one of ours is one module, and a line in each table; a team registers its own."""

from inspect import isabstract
from typing import TypeVar

import aggregators
from aggregators.errors import printable
from clients.errors import InputError
from clients.learners.base import Learner, Predictor
from clients.learners.linear.averaged import Linear, LogisticLearner, SVMLearner
from clients.learners.linear.exact import ExactLearner, ExactLinear
from clients.learners.networks.network import Network, NetworkLearner
from clients.learners.trees.boosting import BoostingLearner
from clients.learners.trees.boosting_predictor import Boosted
from clients.learners.trees.forest import Forest, ForestLearner
from clients.targets.base import Target

L = TypeVar("L", bound=type[Learner])

_LEARNERS: list[type[Learner]] = [
    LogisticLearner,
    SVMLearner,
    NetworkLearner,
    ExactLearner,
    ForestLearner,
    BoostingLearner,
]
#: A model file names its predictor by `kind`, so each of these needs one of its own, and fields that unpack tensors.
_PREDICTORS: list[type[Predictor]] = [Linear, Network, ExactLinear, Forest, Boosted]
LEARNERS = {learner.name: learner for learner in _LEARNERS}
PREDICTORS = {predictor.kind: predictor for predictor in _PREDICTORS}
#: Two models were named for a yes-or-no outcome. These names suit every kind, and either name serves any.
GENERAL_NAMES = {"logistic": "linear", "logistic-exact": "exact"}
#: The teams' own.
REGISTERED: dict[str, type[Learner]] = {}


def is_subclass(thing: object, base: type) -> bool:
    return isinstance(thing, type) and issubclass(thing, base)


def validate_learner(learner: type[Learner]) -> None:
    """Refuses a team's class that lacks something, before any training is lost to it."""
    name, predictor = learner.__name__, getattr(learner, "predictor_kind", object)
    if isabstract(learner):
        raise InputError(f"{name} lacks {' and '.join(sorted(learner.__abstractmethods__))}; write each as a method")
    if not isinstance(families := getattr(learner, "families", None), tuple | list) or not families:
        raise InputError(f'{name} needs families: the main fields of its payloads, such as families = ("sums",)')
    if not is_subclass(predictor, Predictor) or isabstract(predictor):
        raise InputError(f"{name} needs predictor_kind: the Predictor class, with log_odds, that predictor() returns")
    if learner.default_aggregator not in ("", *aggregators.names()):
        raise InputError(f"{name}.default_aggregator: give a name from `us130 list`, or leave it out and pass yours")


def register_learner(learner: L) -> L:
    """Makes a team's learner known by its `name`, as a model and to `Model.load`, until Python ends.

    It can be used as a class decorator. A later learner of the same name takes the earlier one's place.

    Args:
        learner: A subclass of `Learner`.

    >>> @register_learner
    ... class Unfinished(Learner):
    ...     def payload(self): ...
    Traceback (most recent call last):
    clients.errors.InputError: Unfinished lacks predictor and receive; write each as a method
    """
    if not is_subclass(learner, Learner):
        raise InputError("register_learner takes a subclass of clients.Learner; pass other models as they are")
    validate_learner(learner)
    if learner.name in LEARNERS:
        raise InputError(f"the name {learner.name} is one of our models'; give your learner another")
    REGISTERED[learner.name] = learner
    return learner


def learner_named(name: str) -> type[Learner]:
    known = LEARNERS | {general: LEARNERS[own] for own, general in GENERAL_NAMES.items()} | REGISTERED
    if name not in known:
        raise InputError(
            f"there is no model '{printable(name, 60)}'; choose from {', '.join(known)}, or give one of your own"
        )
    return known[name]


def name_for(name: str, target: Target) -> str:
    """What a model is called when it predicts this kind of outcome."""
    return name if target.has_classes else GENERAL_NAMES.get(name, name)


def models_for(target: Target) -> list[str]:
    """Those of ours that can predict it."""
    return [name_for(name, target) for name, learner in LEARNERS.items() if learner.can_predict(target)]
