"""What a clinic runs. What is listed in `__all__` is public; the modules inside are not."""

import aggregators  # noqa: F401  (imports the SDK safely, before any module here can)
from clients.activations import oui
from clients.errors import InputError, RunError
from clients.families.exact import newton_statistics
from clients.families.forest import export_forest, predict_forest
from clients.model import Model
from clients.tables.vocabulary import COLUMN_NAMES

__all__ = [
    "COLUMN_NAMES",
    "InputError",
    "Model",
    "RunError",
    "export_forest",
    "newton_statistics",
    "oui",
    "predict_forest",
]
