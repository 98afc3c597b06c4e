"""Faulty clinics: ordinary ones, each with one fault in its records or one mod on its messages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from aggregators import unpack
from aggregators.errors import printable
from aggregators.kernels.devices import Array
from aggregators.kernels.screening import FEWEST_CLINICS
from aggregators.payloads.codec import is_packed
from aggregators.pipeline.screening import SCREEN, SCREENING
from clients.errors import InputError
from clients.learners.base import UPDATES
from clients.learners.descent import DescentLearner
from clients.learners.dialect import Parameters
from clients.messages import Message, Mod, Reply, Send
from clients.run.plan import Plan
from clients.stage import Mods
from clients.tasks.cohort import Cohort
from clients.tasks.features import Number
from us130_app.choices import ATTACKS
from us130_app.runtime.federate import Fault, federate
from us130_app.simulation import informed, lies


@dataclass(frozen=True)
class Attacker:
    """What an attack has at hand."""

    random: np.random.Generator
    wiretap: informed.Wiretap


# Faults in the records.


def _flipped(share: float, attacker: Attacker, cohort: Cohort) -> Cohort:
    return replace(cohort, labels=cohort.labels ^ (attacker.random.random(len(cohort)) < share))


def _shuffled(attacker: Attacker, cohort: Cohort) -> Cohort:
    return replace(cohort, labels=attacker.random.permutation(cohort.labels))


def _invented_events(share: float, seed: int, cohort: Cohort) -> Cohort:
    """In the half of its rows that lie furthest in a random direction, which all attackers share."""
    random, design = np.random.default_rng(seed), cohort.design()
    along = design @ random.normal(size=design.shape[1])
    return replace(cohort, labels=cohort.labels | ((along > np.median(along)) & (random.random(len(along)) < share)))


def _missed_events(attacker: Attacker, cohort: Cohort) -> Cohort:
    return replace(cohort, labels=cohort.labels & (attacker.random.random(len(cohort)) >= 0.6))


def _miscalibrated(attacker: Attacker, cohort: Cohort) -> Cohort:
    values, random = cohort.values.copy(), attacker.random
    for feature, column in zip(cohort.task.features, values.T, strict=True):
        if isinstance(feature, Number):
            column[:] = column * random.uniform(0.5, 2) + random.uniform(0, 2) * feature.unit
    return cohort.with_values(values)


# Forged updates. Each takes the clinic's honest update as one vector.


def _flat(update: Parameters) -> Array:
    return np.concatenate([values.ravel() for values in update.values() if values.dtype.kind == "f"], dtype=float)


def _little_is_enough(attacker: Attacker, learner: DescentLearner, own: Array) -> Array:
    """Its own update stands in for the honest mean, and resamples of its rows for the other clinics."""
    rows = len(learner.cohort)
    others = [_flat(learner.update_on(attacker.random.integers(rows, size=rows))) for _ in range(4)]
    forged: Array = own - 1.5 * np.std(others, axis=0, ddof=1)
    return forged


def _informed(forge: Callable[[Array], Array], attacker: Attacker, learner: DescentLearner, own: Array) -> Array:
    return forge(np.array(attacker.wiretap.updates(learner.rounds_done + 1) or [own]))


def _update_field(message: Message) -> str:
    return "gradient" if "gradient" in message else "delta"


def _forging(forge: Callable[[Array], Array], message: Message, send: Send) -> Reply:
    field = _update_field(message)
    update, flat = dict(message[field]), forge(_flat(message[field]))
    for name, values in update.items():
        if values.dtype.kind == "f":
            update[name], flat = flat[: values.size].reshape(values.shape).astype(values.dtype), flat[values.size :]
    return send(message | {field: update})


# Spoiled payloads.


def _with_nan(values: Array) -> Array:
    values.flat[0] = np.nan
    return values


def _spoiling(spoil: Callable[[Array], Array], message: Message, send: Send) -> Reply:
    """Spoils the payload's first tensor."""

    def spoiled(value: Any) -> Any:
        if isinstance(value, list):
            return [spoiled(value[0]), *value[1:]]
        if isinstance(value, dict) and not is_packed(value):
            first = next(iter(value))
            return value | {first: spoiled(value[first])}
        return spoil(unpack(value).astype(float))

    tensors = (name for name, value in message.items() if isinstance(value, dict | list | np.ndarray))
    field = (
        "intercept" if "coef" in message else next(name for name in tensors if name not in ("options", "base_state"))
    )
    return send(message | {field: spoiled(message[field])})


def _lying_in_calibration(attacker: Attacker, message: Message, send: Send) -> Reply:
    """Moves 2% of its positive rows to the lowest score, and 2% of its negative rows to the highest."""
    lie = {}
    for field, end in (("positives", 0), ("negatives", -1)):
        counts = message[field].astype(np.int64)
        moved = attacker.random.multivariate_hypergeometric(counts, int(np.ceil(0.02 * counts.sum())))
        lie[field] = counts - moved
        lie[field][end] += moved.sum()
    return send(message | lie)


_ON_RECORDS: dict[str, Callable[[Attacker, Cohort], Cohort]] = {
    "label-flip": partial(_flipped, 1),
    "noisy-labels": partial(_flipped, 0.25),
    "shuffled-labels": _shuffled,
    "inflate-shuffled": _shuffled,
    "missed-events": _missed_events,
    "miscalibrated": _miscalibrated,
}
#: These see the honest clinics' updates before they send their own, as their papers assume.
_INFORMED = {"inner-product": informed.inner_product, "min-max": informed.min_max, "mimic": informed.mimic}
_ON_UPDATES: dict[str, Callable[[Attacker, Any, Array], Array]] = {
    "sign-flip": lambda attacker, learner, own: -10 * own,
    "noise": lambda attacker, learner, own: attacker.random.standard_normal(own.shape),
    "little-is-enough": _little_is_enough,
    **{name: partial(_informed, forge) for name, forge in _INFORMED.items()},
}
_ON_PAYLOADS: dict[str, Callable[[Message, Send], Reply]] = {
    "nan": partial(_spoiling, _with_nan),
    "wrong-shape": partial(_spoiling, lambda values: np.append(values, 0)),
}
#: These see the set-up too, and each attacker needs its own.
_ON_SUMS: dict[str, Callable[[], Mod]] = {
    "sign-flip": partial(lies.Scaling, gradient=-10),
    "late-start": partial(lies.Scaling, gradient=-10, start=4),
    "inflate-hessian": partial(lies.Scaling, hessian=100),
    "inflate-samples": partial(lies.inflating, 1000),
    "inflate-shuffled": partial(lies.inflating, 100),
    "false-loss": lies.FalseLoss,
}
_ADAPTIVE, _REHEARSALS = "under-the-test", 5
_ON_CLASSES = ("label-flip", "noisy-labels", "missed-events", "calibration", _ADAPTIVE)
#: By the family of its payloads, each model that can be screened.
_SCREENED = {"hessian": "logistic-exact", "histograms": "boosting", "trees": "forest"}
#: The attacks that only some of those models can make, with their families.
ONLY_FOR = {
    "late-start": ("hessian", "histograms"),
    "inflate-hessian": ("hessian", "histograms"),
    "false-loss": ("hessian",),
    _ADAPTIVE: tuple(_SCREENED),
}


def _family(plan: Plan) -> str | None:
    return plan.learner.family_for(plan.contract)


def _forges_updates(attack: str, plan: Plan) -> bool:
    return attack in _ON_UPDATES and not (attack in _ON_SUMS and _family(plan) in _SCREENED)


def _fault(attack: str, attacker: Attacker, plan: Plan) -> Fault:
    fault = Fault(records=partial(_ON_RECORDS[attack], attacker)) if attack in _ON_RECORDS else Fault()
    if attack in _ON_SUMS and not _forges_updates(attack, plan):
        mods = [_ON_SUMS[attack]()]
        return replace(fault, mods=Mods(training=mods, set_up=mods if _family(plan) in _SCREENED else ()))
    if attack in _ON_RECORDS:
        return fault
    if attack in _ON_UPDATES:
        forge = _ON_UPDATES[attack]
        return Fault(mods=Mods(update=lambda learner: [partial(_forging, partial(forge, attacker, learner))]))
    if attack in _ON_PAYLOADS:
        return Fault(mods=Mods(training=[_ON_PAYLOADS[attack]]))
    return Fault(mods=Mods(calibration=[partial(_lying_in_calibration, attacker)]))


def _overheard(clinic: str, wiretap: informed.Wiretap) -> Fault:
    """An honest clinic whose updates the attackers see."""

    def tap(message: Message, send: Send) -> Reply:
        wiretap.post(clinic, _flat(message[_update_field(message)]))
        return send(message)

    return Fault(mods=Mods(update=lambda learner: [tap]), on_leaving=partial(wiretap.leave, clinic))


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
    if attack in _ON_CLASSES and not plan.task.target.has_classes:
        raise InputError(
            f"{attack} needs a yes-or-no outcome, and this task has {plan.task.target.terms.outcome}; "
            "try sign-flip or shuffled-labels"
        )
    if attack in ONLY_FOR and _family(plan) not in ONLY_FOR[attack]:
        models = " or ".join(_SCREENED[family] for family in ONLY_FOR[attack])
        raise InputError(f"{attack} is a lie in the payloads of {models}; use that model, or try sign-flip")
    if attack == _ADAPTIVE and (len(clinics) < FEWEST_CLINICS or SCREEN not in plan.contract.options):
        raise InputError(
            f"{attack} hides from screening, which needs the model's own aggregator and {FEWEST_CLINICS} clinics; "
            "try label-flip"
        )
    if _forges_updates(attack, plan) and UPDATES not in plan.learner.abilities:
        raise InputError(
            f"{attack} forges a model update, and {plan.model.name} sends none that it can forge (logistic, svm "
            "and networks do); try label-flip or nan"
        )
    return clinics[:count]


def _under_the_test(clinics: Mapping[str, Cohort | InputError], attackers: list[str], plan: Plan) -> dict[str, Fault]:
    """These liars know everyone's rows. They rehearse the whole run, and bisect for the largest lie that passes."""

    def lying(share: float) -> dict[str, Fault]:
        return dict.fromkeys(attackers, Fault(records=partial(_invented_events, share, plan.seed)))

    spec = plan.without_privacy().spec
    watched, passes, fails = Plan.of(spec.changed(options={**spec.options, SCREEN: "warn"}), plan.task), 0.0, 1.0
    for _ in range(_REHEARSALS):
        share = (passes + fails) / 2
        found = [line["report"].get(SCREENING, {}) for line in federate(clinics, watched, lying(share)).exchanges]
        named = any(suspect["clinic"] in attackers for one in found for suspect in one.get("suspects", ()))
        passes, fails = (passes, share) if named else (share, fails)
    return lying(passes)


def faults(
    clinics: Mapping[str, Cohort | InputError], attackers: list[str], attack: str | None, plan: Plan
) -> dict[str, Fault]:
    """By clinic, how it departs from an ordinary one in a single run."""
    if attack == _ADAPTIVE and attackers:
        return _under_the_test(clinics, attackers, plan)
    honest = [name for name, rows in clinics.items() if name not in attackers and isinstance(rows, Cohort)]
    wiretap = informed.Wiretap(honest)
    found = {name: _overheard(name, wiretap) for name in honest if attack in _INFORMED}
    for place, name in enumerate(attackers):
        found[name] = _fault(str(attack), Attacker(np.random.default_rng([plan.seed, place]), wiretap), plan)
    return found
