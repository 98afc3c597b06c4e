"""The exchange that learns a task's rates. It comes before all others, since the learner is made on its result."""

from dataclasses import replace

import numpy as np

from aggregators.errors import PayloadError
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Reals
from aggregators.sums.rates import CELLS, FOLDS, MIN_PATIENTS, CodeRatesAggregator
from clients.errors import InputError
from clients.messages import Message, checked
from clients.model.rates import Rates, cells_of, with_rates
from clients.privacy.levels import without_rare_codes
from clients.stage import SET_UP, Channel, Site
from clients.tasks.cohort import Cohort, lots
from clients.tasks.task import Task

CODE_RATES = CodeRatesAggregator.name


class _Reply(Rates):
    #: A line for each fold, from the rows of the other folds.
    out_of_fold: Reals


def require_no_epsilon(task: Task, epsilon: float | None) -> None:
    if task.rates and epsilon is not None:
        raise InputError(
            f"epsilon: the feature '{next(iter(task.rates.values())).title}' is learned from counts of outcomes that "
            "have no noise, which epsilon forbids; use a task without any Rate, or secure in place of epsilon"
        )


def folds_of(patients: Array) -> Array:
    """By the patient alone, so that pooled and federated runs have the same folds."""
    # Test and validation rows are chosen by a hash of the same ids, so these are changed first.
    return (lots(patients ^ 0x2545F4914F6CDD1D) * FOLDS).astype(np.intp)


def counts_payload(rows: Cohort, merged: tuple[Array, Array] | None = None) -> Message:
    """Under `min_cell`, the rows are counted in the `merged` cells and folds."""
    cells, folds = merged or (cells_of(rows), folds_of(rows.patients))
    shape = (FOLDS, cells.shape[1], CELLS)
    in_folds = folds[:, None] * shape[1] * CELLS + cells
    patients = np.unique(rows.patients, return_inverse=True)[1]
    once_a_patient = np.unique(patients[:, None] * shape[1] * CELLS + cells) % (shape[1] * CELLS)

    def counted(places: Array, shape: tuple[int, ...]) -> Array:
        counts = np.bincount(places.ravel(), minlength=np.prod(shape)).reshape(shape)
        return counts.astype(np.min_scalar_type(-counts.max() - 1))  # most cells are empty, so few bytes will do

    sums = {
        "events": counted(in_folds[rows.labels == 1], shape),
        "rows": counted(in_folds, shape),
        "patients": counted(once_a_patient, shape[1:]),
    }
    return {"n_samples": len(rows), "sums": sums}


def learn_rates(site: Site, channel: Channel) -> tuple[Site, list[str]]:
    """The site with its `rates`, and with its training and validation rows as a learner sees them; and any notes."""
    rows, merged = site.train, None
    if site.min_cell:
        merged = without_rare_codes(cells_of(rows), folds_of(rows.patients), rows.patients, channel, site.min_cell)
    reply = channel.exchange(SET_UP, CODE_RATES, lambda send: send(counts_payload(rows, merged)))
    learned = checked(_Reply, reply)
    learned.require_fit(rows.task)
    if learned.out_of_fold.size != FOLDS * len(learned.cells):
        raise PayloadError(f"must have {FOLDS} values for each cell", "out_of_fold")
    tables = np.zeros((FOLDS, CELLS * len(rows.task.rates)))
    tables[:, learned.cells] = learned.out_of_fold.reshape(FOLDS, -1)
    train = with_rates(rows, tables[folds_of(rows.patients)[:, None], cells_of(rows)])
    rates = Rates.model_construct(cells=learned.cells, log_odds=learned.log_odds)
    validation = None if site.validation is None else rates.applied(site.validation)
    notes = [
        f"{rate.title} is the same for every row, since none of its codes has {MIN_PATIENTS} training patients"
        for number, rate in enumerate(rows.task.rates.values())
        if number not in learned.cells // CELLS
    ]
    if reply.rejection:
        notes.append(f"this clinic's counts are in no rate, since they were set aside: {reply.rejection}")
    return replace(site, train=train, validation=validation, rates=rates), notes
