"""`us130_app.compare`: several runs on the same clinics, and which of them is best."""

import warnings
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from clients.errors import InputError
from clients.learners.choice import Named
from clients.run.settings import listing_settings
from clients.run.spec import RunSpec
from us130_app.data.partitions import Federation
from us130_app.runtime.progress import progress
from us130_app.simulation.compared import Comparison
from us130_app.simulation.comparison import Lineup


def _several(given: Any) -> list[Any]:
    """A network or a forest can be iterated over too, so only a dict, a list or a tuple counts as several."""
    if isinstance(given, Mapping):
        return [Named(str(name), one) for name, one in given.items()]
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _seeds(seeds: Any, first: int) -> list[int]:
    if isinstance(seeds, Integral):
        seeds = range(first, first + int(seeds))
    listed = list(seeds) if isinstance(seeds, Iterable) else []
    if not listed or not all(isinstance(seed, Integral) for seed in listed) or len(set(listed)) < len(listed):
        raise InputError("seeds: give how many, such as 3, or different whole numbers, such as [0, 1, 2]")
    return [int(seed) for seed in listed]


@listing_settings
def compare(
    clinics: Federation,
    models: Any = None,
    aggregators: Any = None,
    *,
    seeds: int | Iterable[int] = 1,
    options: Mapping[str, Any] | None = None,
    attackers: int | None = None,
    attack: str | list[str] | None = None,
    baselines: bool = True,
    leave_one_out: bool = False,
    **settings: Any,
) -> Comparison:
    """Train each model with each aggregator that fits it, and find out which run is best.

    Each run is the one that `simulate` makes of the same arguments.

    Args:
        clinics: What `partition` gives. They keep their rows and any folds under every seed.
        models: One model, a list of them, or a dict by the name to show.
        aggregators: The same for aggregators. A model that none of them fits is trained with its own.
        seeds: How many, from `seed` on; or the seeds themselves.
        options: Each run gets those that it has.
        attackers: How many of the first clinics are faulty; one, if only `attack` is given.
        attack: One, or a list to try in turn, with "none" for a run without any.
        baselines: Also train the pooled model and each clinic's own.
        leave_one_out: Also train without each clinic, under the first seed.
        **settings: The run's settings.

    >>> from us130_app import load, partition
    >>> clinics = partition(load("synthetic", rows=1500), 3)
    >>> comparison = compare(clinics, "logistic", ["mean", "median"], seeds=2, rounds=1, baselines=False)
    >>> comparison.table()[["aggregator", "seed"]].values.tolist()
    [['mean', 0], ['mean', 1], ['median', 0], ['median', 1]]
    >>> comparison.differences()[["aggregator", "against"]].values.tolist()
    [['median', 'logistic (mean)']]
    """
    if not isinstance(clinics, Federation):
        raise InputError("compare takes clinics; call us130_app.partition(us130_app.load()) first")
    if not (models := [None] if models is None else _several(models)):
        raise InputError('models: give at least one, such as "logistic"')
    spec = RunSpec(options=options, **settings)
    lineup = Lineup.of(spec, models, _several(aggregators), _seeds(seeds, spec.seed), clinics.dataset.task)
    for warning in lineup.first_study(clinics).warnings:
        warnings.warn(warning, stacklevel=2)
    with progress() as shown:
        return lineup.run(lambda seed: clinics, attackers, _several(attack), shown, baselines, leave_one_out)
