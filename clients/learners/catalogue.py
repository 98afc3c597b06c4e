"""The model families by name. A new family is one module, and a line in each table."""

import sys
from typing import Any

from aggregators.errors import printable
from clients.errors import InputError
from clients.learners.base import Learner, Predictor
from clients.learners.boosting import Boosted, BoostingLearner
from clients.learners.exact import ExactLearner, ExactLinear
from clients.learners.forest import Forest, ForestLearner, OwnForestLearner
from clients.learners.linear import Linear, LogisticLearner, OwnLinearLearner, SVMLearner
from clients.learners.network import Network, NetworkLearner, OwnNetworkLearner

_LEARNERS: list[type[Learner]] = [
    LogisticLearner,
    SVMLearner,
    NetworkLearner,
    ExactLearner,
    ForestLearner,
    BoostingLearner,
]
_PREDICTORS: list[type[Predictor]] = [Linear, Network, ExactLinear, Forest, Boosted]
LEARNERS = {learner.name: learner for learner in _LEARNERS}
PREDICTORS = {predictor.kind: predictor for predictor in _PREDICTORS}


def learner_for(model: Any) -> type[Learner]:
    """For a family's name, or for a team's own unfitted estimator or torch module."""
    torch = sys.modules.get("torch")
    if isinstance(model, str):
        if model in LEARNERS:
            return LEARNERS[model]
        raise InputError(f"there is no model '{printable(model, 60)}'; choose from {', '.join(LEARNERS)}")
    if torch is not None and isinstance(model, torch.nn.Module):
        return OwnNetworkLearner
    if hasattr(model, "get_params") and not isinstance(model, type):
        parameters = model.get_params(deep=False)
        if "min_samples_leaf" in parameters and "learning_rate" not in parameters:
            return OwnForestLearner
        if "fit_intercept" in parameters:
            return OwnLinearLearner
    raise InputError("model: give a name, or an instance of a scikit-learn linear model or forest, or a torch module")
