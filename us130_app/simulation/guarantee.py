"""What only a simulation can know of a run under `epsilon`, since it sees all clinics' rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.privacy.accountant import epsilon_for
from clients.run.plan import Plan
from us130_app.data.partitions import Federation

#: The faults that a clinic can have under `epsilon`. The others forge fields that such a run does not send.
_POSSIBLE_ATTACKS = ("label-flip", "noisy-labels", "missed-events", "miscalibrated", "nan", "wrong-shape")
_BY_HAND = (
    "These clinics were changed after `partition`, so they are taken as they are. The guarantee covers their rows, "
    "but not how those were read, held out and dealt."
)
_OTHER_TEST_ROWS = (
    "Under epsilon no row may decide whether another is held out, so this run has other test rows than one without "
    "epsilon. Judge its model by its own figures, since it has trained on some of those other rows."
)


def _clinics_by_patient(federation: Federation) -> Array:
    patients = np.concatenate([np.unique(cohort.patients) for cohort in federation.readable.values()])
    return np.unique(patients, return_counts=True)[1]


def require_a_guarantee(federation: Federation, plan: Plan, attack: str | None) -> Federation:
    """The federation to train on. Refuses what would make the guarantee false, or cannot be simulated under it.

    `load` and `partition` let one row decide about others: it may show a column's decimal mark, or shift all later
    patients to another clinic. So under `epsilon` their work is done again, in a way that lets no row do that.
    """
    if plan.privacy.epsilon is None:
        return federation
    if federation.folds:
        raise InputError(
            f"epsilon: {federation.folds} folds are {federation.folds} more runs on the same patients, and each would "
            "spend the whole budget again; leave out either folds or epsilon"
        )
    plan.privacy.require_patient_ids(plan.task.patient, federation.dataset.without_patient_ids)
    for cohort in federation.readable.values():
        plan.privacy.require_rows_apart(cohort.leaks)
    if attack not in (None, *_POSSIBLE_ATTACKS):
        raise InputError(
            f"under epsilon, clinics send no model, row count or exact histogram to forge; "
            f"choose the attack from {', '.join(_POSSIBLE_ATTACKS)}"
        )
    if cut_short := federation.dataset.cut_short:
        raise InputError(
            f"epsilon: rows= took only the first rows of {cut_short[0]}, so one more patient would push others out; "
            "leave rows= out, or save those rows as a file of their own"
        )
    try:
        private = federation.made_privately()
    except InputError as error:
        raise InputError(f"under epsilon, {error}") from None
    if private is None:
        return replace(federation, test_notes=[*federation.test_notes, _BY_HAND])
    plan.privacy.require_patient_ids(plan.task.patient, private.dataset.without_patient_ids)
    plan.require_clinics(len(private.readable), len(private.clinics))
    if np.array_equal(private.test.encounters, federation.test.encounters):
        return private
    return replace(private, test_notes=[*private.test_notes, _OTHER_TEST_ROWS])


def too_few_patients(federation: Federation, plan: Plan) -> str | None:
    patients = int(_clinics_by_patient(federation).sum())
    return plan.privacy.too_few_patients(patients, len(federation.readable), len(plan.task.column_names))


def warnings_before_training(federation: Federation, plan: Plan) -> list[str]:
    privacy = plan.privacy
    if privacy.epsilon is None or privacy.delta is None:
        return []
    patients, warnings = int(_clinics_by_patient(federation).sum()), [too_few_patients(federation, plan)]
    if privacy.delta * patients >= 1:
        warnings.append(
            f"warning: with {patients:,} patients, delta {privacy.delta:g} would allow one of them to be exposed; "
            f"keep it far below {1 / patients:.1g}"
        )
    return [warning for warning in warnings if warning]


def shared_patients(federation: Federation, plan: Plan) -> dict[str, Any]:
    """For the `privacy` of metrics.json. Each clinic bounds a patient apart, so k clinics cost up to k^2 rho."""
    privacy = plan.privacy
    if privacy.delta is None or (clinics := _clinics_by_patient(federation)).max() == 1:
        return {}
    most = int(clinics.max())
    epsilon = float(np.ceil(100 * epsilon_for(most**2 * privacy.rho, privacy.delta)) / 100)
    return {"shared_patients": {"patients": int((clinics > 1).sum()), "most_clinics": most, "epsilon": epsilon}}
