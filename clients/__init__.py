"""What a clinic runs. What is listed in `__all__` is public; the modules inside are not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clients.errors import InputError, RunError
    from clients.learners.base import Learner, Predictor
    from clients.learners.catalogue import register_learner
    from clients.learners.linear.exact import newton_statistics
    from clients.learners.trees.forest import export_forest, predict_forest
    from clients.methods.base import Method
    from clients.methods.fedoui import oui
    from clients.model.model import Model
    from clients.run.session import Session
    from clients.tasks.cohort import Cohort
    from clients.tasks.features import Category, Number, Rate
    from clients.tasks.task import Task
    from clients.us130.task import COLUMN_NAMES, US130, US130_RATES

__all__ = [
    "COLUMN_NAMES",
    "US130",
    "US130_RATES",
    "Category",
    "Cohort",
    "InputError",
    "Learner",
    "Method",
    "Model",
    "Number",
    "Predictor",
    "Rate",
    "RunError",
    "Session",
    "Task",
    "export_forest",
    "newton_statistics",
    "oui",
    "predict_forest",
    "register_learner",
]
_HOMES = {
    "COLUMN_NAMES": "us130.task",
    "US130": "us130.task",
    "US130_RATES": "us130.task",
    "Category": "tasks.features",
    "Cohort": "tasks.cohort",
    "InputError": "errors",
    "Learner": "learners.base",
    "Method": "methods.base",
    "Model": "model.model",
    "Number": "tasks.features",
    "Predictor": "learners.base",
    "Rate": "tasks.features",
    "RunError": "errors",
    "Session": "run.session",
    "Task": "tasks.task",
    "export_forest": "learners.trees.forest",
    "newton_statistics": "learners.linear.exact",
    "oui": "methods.fedoui",
    "predict_forest": "learners.trees.forest",
    "register_learner": "learners.catalogue",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `us130 --help` can read a run's settings at once.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
