"""What a clinic runs. What is listed in `__all__` is public; the modules inside are not."""

from clients.errors import InputError, RunError
from clients.learners.base import Learner, Predictor
from clients.learners.catalogue import register_learner
from clients.learners.linear.exact import newton_statistics
from clients.learners.trees.forest import export_forest, predict_forest
from clients.methods.fedoui import oui
from clients.model.model import Model
from clients.run.session import Session
from clients.tasks.cohort import Cohort
from clients.tasks.features import Category, Number
from clients.tasks.task import Task
from clients.us130.task import COLUMN_NAMES, US130

__all__ = [
    "COLUMN_NAMES",
    "US130",
    "Category",
    "Cohort",
    "InputError",
    "Learner",
    "Model",
    "Number",
    "Predictor",
    "RunError",
    "Session",
    "Task",
    "export_forest",
    "newton_statistics",
    "oui",
    "predict_forest",
    "register_learner",
]
