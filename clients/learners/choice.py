"""Whatever a team gives as its model, adapted once. Past this door, nothing asks where a model came from."""

import re
import sys
from dataclasses import dataclass, replace
from typing import Any

from aggregators.errors import printable
from clients.errors import InputError
from clients.learners.base import Learner
from clients.learners.catalogue import LEARNERS, is_subclass, learner_named, models_for, name_for, validate_learner
from clients.learners.linear.own import OwnLinearLearner
from clients.learners.networks.modules import made_by
from clients.learners.networks.own import OwnNetworkLearner
from clients.learners.networks.own_optimizer import OwnOptimizerLearner
from clients.learners.trees.own import OwnForestLearner
from clients.tasks.task import Task

_KINDS = (
    "give a name, a torch factory such as Net(n_inputs), a Learner class, "
    "or an instance of a scikit-learn linear model or forest, or a torch module"
)
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Named:
    """A team's model or aggregator, with the name that it was given on the command line or in a tool."""

    name: str
    own: Any


@dataclass(frozen=True, eq=False)
class Choice:
    """A model that is ready to be trained on one task, with one seed."""

    #: What reports and the model's file call it.
    name: str
    learner: type[Learner]
    #: A team's estimator or torch module, which each clinic copies.
    template: Any = None

    @property
    def default_aggregator(self) -> str:
        if not self.learner.default_aggregator:
            raise InputError(f"the model {self.name} has no default_aggregator; give it one, or choose an aggregator")
        return self.learner.default_aggregator


def choose(model: Any, task: Task, seed: int) -> Choice:
    """Refuses a model that cannot be trained on the task. A factory is called here, once, under the seed.

    None stands for the first of our models that can predict the task's outcome.
    """
    choice = _chosen(model, task, seed)
    if not choice.learner.can_predict(target := task.target):
        raise InputError(
            f"the model {choice.name} cannot predict {target.terms.outcome}; "
            f"choose from {', '.join(models_for(target))}"
        )
    return choice


def _chosen(model: Any, task: Task, seed: int) -> Choice:
    if isinstance(model, Choice):
        return model
    if model is None:
        model = models_for(task.target)[0]
    if isinstance(model, str):
        return Choice(name_for(model, task.target), learner_named(model))
    if isinstance(model, Named):
        return replace(_chosen(model.own, task, seed), name=own_name(model.name))
    if is_subclass(model, Learner):
        validate_learner(model)
        return Choice(own_name(model.name), model)
    task = task.for_models
    template = made_by(model, task, seed) if is_factory(model) else model
    learner = _learner_for(template)
    learner.validate_template(template, task)
    name = getattr(model, "__name__", "") if is_factory(model) else ""
    return Choice(own_name(name) if name.isidentifier() else learner.name, learner, template)


def own_name(name: str) -> str:
    """A team's name for a model, fit to name a folder, and not to be mistaken for one of ours.

    >>> own_name("Net"), own_name("mlp"), own_name("a/team.py:Net")
    ('Net', 'own-mlp', 'a-team.py-Net')
    """
    name = re.sub(r"[^\w.]+", "-", str(name))[-_LONGEST_NAME:] or "own"
    return f"own-{name}" if name in LEARNERS else name


def is_module(thing: Any) -> bool:
    # Importing torch takes seconds, and whoever has a module has imported it.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.nn.Module)


def is_factory(model: Any) -> bool:
    return callable(model) and not is_module(model) and not hasattr(model, "get_params")


def _learner_for(template: Any) -> type[Learner]:
    if is_module(template):
        return OwnOptimizerLearner if hasattr(template, "local_optimizer") else OwnNetworkLearner
    if not hasattr(template, "get_params"):
        raise InputError(f"model: cannot train an object of type {printable(type(template).__name__)}; {_KINDS}")
    if isinstance(template, type):
        raise InputError(f"model: {_KINDS}; write {template.__name__}() with its brackets")
    parameters = template.get_params(deep=False)
    if "min_samples_leaf" in parameters and "learning_rate" not in parameters:
        return OwnForestLearner
    if "fit_intercept" in parameters:
        return OwnLinearLearner
    raise InputError(
        f"model: {type(template).__name__} has neither coefficients to average nor trees to join; {_KINDS}"
    )
