"""The options that suit US-130, tuned on the training rows of the reference split."""

from typing import Any

from clients.learners.defaults import adaptive_options
from clients.tasks.task import OptionTable
from clients.us130.columns import DISCHARGE

AGGREGATOR_OPTIONS: OptionTable = adaptive_options({"logistic": 0.03, "svm": 0.01, "mlp": 0.01}) | {
    "momentum": {model: {"momentum": 0.5} for model in ("logistic", "svm", "mlp")},
    "qfedavg": {model: {"lipschitz": 0.1} for model in ("logistic", "svm", "mlp")},
    "gradient_step": {"logistic": {"lr": 2.0}, "svm": {"lr": 0.15}},
    "logistic_newton": {"logistic-exact": {"l2": 30.0}},
}
LEARNER_SETTINGS: dict[str, dict[str, Any]] = {
    "logistic": {"lr": 1.2, "l2": 10.0, "weak_factor": 20.0},
    "svm": {"lr": 0.06, "l2": 800.0},
    "mlp": {"steps": 100, "lr": 1.0, "l2": 40.0},
    "private logistic": {"lr": 4.0},
    "forest": {"random_splits": True},
}
#: Under `epsilon`, every column gets the same noise. So the columns with most of the signal get most of the length.
PRIVATE_SCALES = {
    "time_in_hospital": 0.3,
    "num_lab_procedures": 0.3,
    "num_procedures": 0.3,
    "num_medications": 0.3,
    "number_diagnoses": 0.3,
    "number_outpatient": 0.3,
    "number_emergency": 0.3,
    "number_inpatient": 0.7,
    DISCHARGE: 2.0,
}
