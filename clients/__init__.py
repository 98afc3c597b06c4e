"""What a clinic runs. What is listed in `__all__` is public; the modules inside are not."""

from clients.errors import InputError, RunError
from clients.learners.exact import newton_statistics
from clients.learners.forest import export_forest, predict_forest
from clients.model import Model
from clients.mods.fedoui import oui
from clients.run.session import Session
from clients.us130.vocabulary import COLUMN_NAMES

__all__ = [
    "COLUMN_NAMES",
    "InputError",
    "Model",
    "RunError",
    "Session",
    "export_forest",
    "newton_statistics",
    "oui",
    "predict_forest",
]
