"""Faulty clinics: ordinary clients, with one fault each."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from aggregators import pack, unpack
from aggregators.errors import printable
from aggregators.kernels.devices import Array
from aggregators.payloads.codec import is_packed
from clients.errors import InputError
from clients.learners.base import Conduct
from clients.learners.descent import DescentLearner, Parameters
from clients.run.plan import Plan
from clients.tables.cohort import Cohort
from clients.us130.vocabulary import FEATURES, Number
from us130_app.choices import ATTACKS
from us130_app.simulation import informed

#: These see the honest clinics' updates before they send their own, as the papers assume.
_INFORMED = {"inner-product": informed.inner_product, "min-max": informed.min_max, "mimic": informed.mimic}
_ON_UPDATES = ("sign-flip", "noise", "little-is-enough", *_INFORMED)


class Overheard(Conduct):
    """An honest clinic whose updates the attackers see."""

    def __init__(self, wiretap: informed.Wiretap, name: str) -> None:
        self.wiretap, self.name = wiretap, name

    def update(self, honest: Parameters, train_on: Any) -> Parameters:
        self.wiretap.post(self.name, _flat(honest))
        return honest

    def close(self) -> None:
        self.wiretap.leave(self.name)


def _flat(update: Parameters) -> Array:
    return np.concatenate([values.ravel() for values in update.values() if values.dtype.kind == "f"], dtype=float)


class Attacker(Conduct):
    def __init__(self, attack: str, seed: int, place: int, wiretap: informed.Wiretap) -> None:
        self.attack, self.random = attack, np.random.default_rng([seed, place])
        self.wiretap, self.round = wiretap, 0

    def scores(self, honest: dict[str, Any]) -> dict[str, Any]:
        if self.attack != "calibration":
            return honest
        counts = np.array([unpack(honest["positives"]), unpack(honest["negatives"])], dtype=np.int64)
        for outcome, end in zip(counts, (0, -1), strict=True):
            moved = self.random.multivariate_hypergeometric(outcome, int(np.ceil(0.02 * outcome.sum())))
            outcome -= moved
            outcome[end] += moved.sum()
        return honest | {"positives": pack(counts[0]), "negatives": pack(counts[1])}

    def records(self, cohort: Cohort) -> Cohort:
        chance, labels = self.random.random(len(cohort)), cohort.labels
        self.rows = len(cohort)
        if self.attack in ("label-flip", "noisy-labels"):
            return replace(cohort, labels=labels ^ (chance < (1 if self.attack == "label-flip" else 0.25)))
        if self.attack == "missed-events":
            return replace(cohort, labels=labels & (chance >= 0.6))
        if self.attack == "miscalibrated":
            values = cohort.values.copy()
            for feature, column in zip(FEATURES, values.T, strict=True):
                if isinstance(feature, Number):
                    column[:] = column * self.random.uniform(0.5, 2) + self.random.uniform(0, 2) * (feature.unit or 1)
            return cohort.with_values(values)
        return cohort

    def update(self, honest: Parameters, train_on: Callable[[Array], Parameters]) -> Parameters:
        if self.attack not in _ON_UPDATES:
            return honest
        floats = {name: values for name, values in honest.items() if values.dtype.kind == "f"}
        self.round += 1
        if self.attack in _INFORMED:
            overheard = self.wiretap.updates(self.round)
            flat = _INFORMED[self.attack](np.array(overheard or [_flat(honest)]))
            pieces = np.split(flat, np.cumsum([values.size for values in floats.values()])[:-1])
            forged = {name: piece.reshape(floats[name].shape) for name, piece in zip(floats, pieces, strict=True)}
        elif self.attack == "sign-flip":
            forged = {name: -10 * values for name, values in floats.items()}
        elif self.attack == "noise":
            forged = {name: self.random.standard_normal(values.shape) for name, values in floats.items()}
        else:
            # Its own update stands in for the honest mean, and its resampled rows for the other clinics.
            others = [train_on(self.random.integers(self.rows, size=self.rows)) for _ in range(4)]
            forged = {
                name: v - 1.5 * np.std([other[name] for other in others], axis=0, ddof=1) for name, v in floats.items()
            }
        return honest | {name: np.asarray(values, honest[name].dtype) for name, values in forged.items()}

    def payload(self, honest: dict[str, Any]) -> dict[str, Any]:
        if self.attack == "inflate-samples":
            return honest | {"n_samples": 1000 * honest["n_samples"]}
        if self.attack not in ("nan", "wrong-shape"):
            return honest
        field = next(name for name in honest if name not in ("n_samples", "options", "oui", "coef"))
        return honest | {field: self._spoiled(honest[field])}

    def _spoiled(self, value: Any) -> Any:
        """With a fault in its first tensor. Packed, so that a NaN gets past JSON."""
        if isinstance(value, list):
            return [self._spoiled(value[0]), *value[1:]]
        if isinstance(value, dict) and not is_packed(value):
            first = next(iter(value))
            return value | {first: self._spoiled(value[first])}
        values = unpack(value).astype(float)
        if self.attack == "wrong-shape":
            return pack(np.append(values, 0))
        values.flat[0] = np.nan
        return pack(values)


def attackers_among(clinics: list[str], count: int | None, attack: str | None, plan: Plan) -> list[str]:
    """The first `count` clinics get the fault; one, if only the attack is named."""
    if attack is None:
        if count:
            raise InputError(f"attackers need an attack; add one of {', '.join(ATTACKS)}")
        return []
    if attack not in ATTACKS:
        raise InputError(f"there is no attack '{printable(attack, 60)}'; choose from {', '.join(ATTACKS)}")
    count = 1 if count is None else count
    if not 0 <= count < len(clinics):
        raise InputError(
            f"attackers must be from 0 to {len(clinics) - 1}, so that one of the {len(clinics)} clinics is honest"
        )
    if attack in _ON_UPDATES and not issubclass(plan.learner, DescentLearner):
        raise InputError(f"{attack} forges a model update, and {plan.learner.name} sends none; try label-flip or nan")
    return clinics[:count]


def conducts(clinics: list[str], attackers: list[str], attack: str | None, seed: int) -> dict[str, Conduct]:
    """How each clinic behaves in one run."""
    honest = [name for name in clinics if name not in attackers]
    wiretap = informed.Wiretap(honest)
    found: dict[str, Conduct] = {name: Overheard(wiretap, name) for name in honest if attack in _INFORMED}
    return found | {name: Attacker(str(attack), seed, place, wiretap) for place, name in enumerate(attackers)}
