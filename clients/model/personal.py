"""A clinic's own model, under a method that keeps some layers at the clinic."""

from dataclasses import replace

from clients.learners.base import Predictor
from clients.model.model import Model
from clients.tasks.cohort import Cohort


def personal_model(shared: Model, own: Predictor, rows: Cohort, max_slope: float) -> Model:
    """The global model with the clinic's `own` predictor, and the global threshold.

    The federation has calibrated other scores than these. So they are calibrated here, on the clinic's training rows.
    """
    options = {"max_slope": max_slope, "shift": True}
    slope, intercept, _ = rows.task.target.fitted_locally(own.scores(rows), rows.outcomes, options)
    calibration = shared.calibration.model_copy(update={"slope": float(slope), "intercept": float(intercept)})
    return replace(shared, predictor=own, calibration=calibration)
