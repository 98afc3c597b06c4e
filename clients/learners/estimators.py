"""What a team's scikit-learn estimators have in common."""

from inspect import signature
from typing import Any

from clients.tasks.agreement import shortened

#: These do not change what kind of model is fitted.
_LOCAL = ("random_state", "n_jobs", "verbose")


def estimator_terms(estimator: Any) -> dict[str, str]:
    """For the handshake: its class, and the parameters that are not that class's defaults.

    >>> from sklearn.svm import LinearSVC
    >>> estimator_terms(LinearSVC(C=0.1, random_state=3))
    {'the estimator': 'LinearSVC(C=0.1)'}
    """
    defaults = {name: one.default for name, one in signature(type(estimator)).parameters.items()}
    chosen = [
        f"{name}={value!r}"
        for name, value in estimator.get_params(deep=False).items()
        if name not in _LOCAL and repr(value) != repr(defaults.get(name))
    ]
    return {"the estimator": shortened(f"{type(estimator).__name__}({', '.join(chosen)})")}
