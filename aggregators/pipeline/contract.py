"""What an aggregator tells its clients before a run, so that no client has to look at its class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

#: Computes a signal at a clinic, from its training rows and the global model.
SignalFunction = Callable[[Any, Any], float]


@dataclass(frozen=True)
class Contract:
    """What clients must send, under the options that they asked for.

    >>> import aggregators
    >>> contract = aggregators.create("scaffold", lr=0.5).contract({"lr": 2})
    >>> contract.families, contract.fields, contract.options["lr"]
    (('delta',), ('base_state', 'control_delta'), 0.5)
    """

    #: Every option with the value that is in force: pinned, else wished for, else the default.
    options: Mapping[str, Any]
    #: The options that the coordinator has fixed, whatever the clients wish.
    pinned: frozenset[str] = frozenset()
    #: The shapes of payload that it takes, each named by its main field.
    families: tuple[str, ...] = ()
    #: Further fields that it needs beside the family's.
    fields: tuple[str, ...] = ()
    #: Single numbers that every payload must carry. With None, the client must know how to compute it.
    signals: Mapping[str, SignalFunction | None] = field(default_factory=dict)
    #: The exchanges that come before the first training round, each named by its main field.
    setup: tuple[str, ...] = ()
    #: The names of the methods that it is made of, by which clients can look up options that suit their data.
    methods: tuple[str, ...] = ()
    #: Whether the sum of the payloads is all that it needs.
    summable: bool = False
    #: Flat vectors that every payload must carry beside its model.
    vectors: tuple[str, ...] = ()
    #: Whether it only combines the models that clients have trained, so that its options do not define the model.
    dense: bool = False
