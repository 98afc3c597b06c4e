"""The exchange that merges rare levels under `min_cell`. It comes before any outcome is summed."""

from dataclasses import replace

import numpy as np

from aggregators.errors import PayloadError
from aggregators.kernels.devices import Array
from aggregators.payloads.envelope import Schema, Wholes
from aggregators.payloads.fields import Count
from aggregators.sums.levels import RareLevelsAggregator
from aggregators.sums.rates import CELLS, FOLDS
from clients.errors import RunError
from clients.messages import Message, Reply, checked
from clients.model.merges import Merges
from clients.privacy.policy import PolicyError
from clients.privacy.settings import Privacy
from clients.stage import SET_UP, Channel, Site
from clients.tasks.cohort import Cohort
from clients.tasks.features import MISSING, OTHER, Category, Number
from clients.tasks.task import Task

RARE_LEVELS = RareLevelsAggregator.name
#: The tool cuts a longer line of its report short.
_LONGEST_NOTE = 1800


class _Options(Schema):
    min_cell: Count = 0


class _Reply(Schema):
    rare: Wholes
    ample: Wholes
    rest_is_ample: Wholes
    commonest: Wholes


def require_one_cell(train: Cohort, held_out: Cohort, min_cell: int) -> None:
    """A clinic with fewer patients than a cell must have could send nothing at all."""
    if min_cell and train.patient_count < min_cell:
        raise PolicyError(f"min_cell is {min_cell}, but this clinic has fewer training patients; it needs more")
    if min_cell and 0 < held_out.patient_count < min_cell:
        raise PolicyError(f"min_cell is {min_cell}, but this clinic holds out fewer patients; raise validation_share")


def _shape(task: Task) -> tuple[int, int]:
    levels = [len(one.levels) for one in task.features if isinstance(one, Category)]
    has_indicators = any(isinstance(one, Number) and one.indicator for one in task.features)
    return len(task.features), max([4 if has_indicators else 2, *levels])


def _payload(counts: Array, min_cell: int, coordinates: bool) -> Message:
    counts = counts.astype(np.min_scalar_type(-counts.max() - 1))  # most codes have no patient, so few bytes will do
    sums = {"others": counts * (not coordinates), "own": counts * coordinates}
    return {"sums": sums, "options": {"min_cell": min_cell}}


def levels_payload(rows: Cohort, min_cell: int, coordinates: bool) -> Message:
    """Each level's patients, without outcomes.

    A number that is 0 for all but one patient gives that patient away just as a rare level does. So a number has two
    counts: the patients who are not at its centre, and those who differ from the clinic's commonest value. An
    indicator adds two more: the patients without a value, and those with one.
    """
    counts, patients = np.zeros(_shape(rows.task), int), np.unique(rows.patients, return_inverse=True)[1]
    width = counts.shape[1]
    for line, feature, values in zip(counts, rows.task.features, rows.values.T, strict=True):
        if isinstance(feature, Category):
            line[:] = np.bincount(np.unique(patients * width + values.astype(int)) % width, minlength=width)
        elif isinstance(feature, Number):
            distinct, often = np.unique(scaled := feature.scaled(values), return_counts=True)
            line[:2] = [len(np.unique(patients[scaled != usual])) for usual in (0, distinct[often.argmax()])]
            if feature.indicator:
                line[2:4] = [len(np.unique(patients[side])) for side in (np.isnan(values), ~np.isnan(values))]
    return _payload(counts, min_cell, coordinates)


def _verdict(reply: Reply, shape: tuple[int, int], min_cell: int) -> _Reply:
    found = checked(_Reply, reply)
    if not (
        found.rare.shape == found.ample.shape == shape
        and found.commonest.shape == found.rest_is_ample.shape == shape[:1]
    ):
        raise PayloadError(f"rare, ample and commonest: must describe {shape[0]} features of {shape[1]} levels")
    if found.commonest.min() < 0 or found.commonest.max() >= shape[1]:
        raise PayloadError("must be levels", "commonest")
    if checked(_Options, reply.options).min_cell < min_cell:
        raise RunError(f"the coordinator has used a min_cell under {min_cell}, so this clinic sends nothing more")
    if reply.rejection:  # the merges would not allow for this clinic's own rare levels
        raise RunError(f"this clinic's levels were not counted for min_cell, so it sends no more: {reply.rejection}")
    return found


def _moves(feature: Category, rare: Array, ample: Array, commonest: int) -> dict[str, str]:
    """A rare level joins one that is large enough by itself: its neighbour in an order, "other", or the commonest."""
    names = list(feature.levels)
    hosts = np.flatnonzero(ample[: len(names)]).tolist()
    in_order = [level for level in hosts if feature.ordered and names[level] not in (MISSING, OTHER)]

    def host(level: int) -> int:
        if in_order and names[level] not in (MISSING, OTHER):
            return int(min(in_order, key=lambda other: abs(other - level)))
        return int(next((other for other in hosts if names[other] == OTHER), commonest if hosts else feature.reference))

    moves = {level: host(level) for level in np.flatnonzero(rare[: len(names)]).tolist()}
    if moves and not hosts:  # the few patients of the other clinics must not be told apart at all
        moves = dict.fromkeys(range(len(names)), feature.reference)
    # Odds ratios compare with the reference, which must therefore keep some rows. So its host joins it instead.
    if (its_host := moves.pop(feature.reference, feature.reference)) != feature.reference:
        moves = {level: feature.reference if to == its_host else to for level, to in moves.items()}
        moves[its_host] = feature.reference
    return {names[level]: names[to] for level, to in sorted(moves.items())}


def merges_from(reply: Reply, task: Task, min_cell: int) -> Merges:
    found = _verdict(reply, _shape(task), min_cell)
    levels, numbers = {}, []
    for feature, rare, ample, commonest in zip(task.features, found.rare, found.ample, found.commonest, strict=True):
        if isinstance(feature, Category):
            if commonest >= len(feature.levels):
                raise PayloadError("must be levels", "commonest")
            levels[feature.column] = _moves(feature, rare, ample, int(commonest))
        elif isinstance(feature, Number) and rare.any():
            numbers.append(feature.column)
    return Merges(levels={column: moves for column, moves in levels.items() if moves}, numbers=numbers)


def _notes(merges: Merges, task: Task, min_cell: int) -> list[str]:
    if not merges:
        return [f"min_cell={min_cell} found no level to merge"]
    lines: list[list[str]] = [[]]
    for phrase in merges.in_words(task):
        if lines[-1] and len("; ".join([*lines[-1], phrase])) > _LONGEST_NOTE:
            lines.append([])
        lines[-1].append(phrase)
    return [f"min_cell={min_cell} merged levels, since some were rare. {'; '.join(line)}" for line in lines]


def merge_levels(site: Site, channel: Channel, privacy: Privacy) -> tuple[Site, list[str]]:
    """The site with its `merges`, and with its training and validation rows as a learner sees them; and any notes."""
    if not (min_cell := privacy.smallest_cell):
        idle = f"min_cell={privacy.min_cell} merged nothing, since under epsilon no exact count leaves a clinic"
        return site, [idle] if privacy.min_cell > 1 else []
    rows = site.train
    reply = channel.exchange(
        SET_UP, RARE_LEVELS, lambda send: send(levels_payload(rows, min_cell, channel.coordinates))
    )
    merges = merges_from(reply, rows.task, min_cell)
    validation = None if site.validation is None else merges.applied(site.validation)
    site = replace(site, train=merges.applied(rows), validation=validation, merges=merges or None, min_cell=min_cell)
    return site, _notes(merges, rows.task, min_cell)


def without_rare_codes(
    cells: Array, folds: Array, patients: Array, channel: Channel, min_cell: int
) -> tuple[Array, Array]:
    """For the counts behind rates: each row's new cells and fold. `cells` has a column a rate, as from `cells_of`.

    Those counts are by fold, so a code must be ample in its fold. Rare ones count together as no code, or as the
    commonest if they are rare even together. Each patient is counted by their first row, so that counts add up.
    """
    first_rows, rates = np.unique(patients, return_index=True)[1], cells.shape[1]
    sizes = np.bincount(folds[first_rows], minlength=FOLDS)
    is_small = sizes[folds] < min_cell  # such a fold would be a thin cell itself, so it joins the largest
    folds, codes = np.where(is_small, sizes.argmax(), folds), np.where(is_small[:, None], 0, cells % CELLS)
    lines, shape = folds[:, None] * rates + np.arange(rates), (FOLDS * rates, CELLS)
    counts = np.bincount((lines * CELLS + codes)[first_rows].ravel(), minlength=FOLDS * rates * CELLS).reshape(shape)
    reply = channel.exchange(SET_UP, RARE_LEVELS, lambda send: send(_payload(counts, min_cell, channel.coordinates)))
    found = _verdict(reply, shape, min_cell)
    hosts = np.where(found.rest_is_ample | found.ample[:, 0], 0, found.commonest)
    return cells - cells % CELLS + np.where(found.ample[lines, codes], codes, hosts[lines]), folds
