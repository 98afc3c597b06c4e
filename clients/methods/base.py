"""A method of federated learning: what the coordinator does and what each clinic does, in one value."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import aggregators
from aggregators.errors import defined_at
from aggregators.kernels.devices import Array
from clients.errors import InputError
from clients.messages import Message, Reply
from clients.methods.local import Local
from clients.tasks.cohort import Cohort

#: Makes one exchange. It is given a function for the message, since a replayed run has no rows to make it from.
Ask = Callable[[Callable[[], Message]], Reply]


@dataclass(frozen=True)
class Method:
    """Both halves of a method. It goes wherever an aggregator does, and trains logistic, svm, mlp or a team's network.

    Args:
        aggregator: The coordinator's half: a name, an aggregator or a rule function.
        client: One clinic's part in one training round: a function of `local`, which calls `local.send` once.
            By default it is `local.send(local.train())`.
        keep_local: Names or patterns, such as "*.norm.*", of the tensors that never leave a clinic. Each clinic
            trains its own, and its model is then `result.adapted(clinic)`.

    >>> def anchored(local):
    ...     local.send(local.train(gradient=lambda weights: 0.1 * (weights - local.start)))
    >>> from us130_app import load, partition, simulate
    >>> clinics = partition(load("synthetic", rows=500), 2)
    >>> simulate(clinics, "logistic", Method("mean", client=anchored), rounds=2, baselines=False).metrics["aggregator"]
    'anchored'
    """

    aggregator: Any
    client: Callable[[Local], object] | None = None
    keep_local: Sequence[str] = ()

    def __post_init__(self) -> None:
        try:
            if self.client is not None:
                inspect.signature(self.client).bind("local")
        except (TypeError, ValueError):
            raise InputError(
                "client: give a function of one argument, such as lambda local: local.send(local.train())"
                + defined_at(self.client)
            ) from None
        patterns = [self.keep_local] if isinstance(self.keep_local, str) else self.keep_local
        if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
            raise InputError('keep_local: give a list of tensors\' names or patterns, such as ["*.norm.*"]')
        if isinstance(self.aggregator, Method):
            raise InputError("Method takes a name, an aggregator or a rule first; give the other method's .aggregator")
        object.__setattr__(self, "keep_local", tuple(patterns))

    def server_half(self) -> Any:
        """What `register_all` and `check_aggregator` take in the method's place."""
        return aggregators.create(self.aggregator) if isinstance(self.aggregator, str) else self.aggregator

    def report_name(self, aggregator: str) -> str:
        """It must not pass for its `aggregator` alone, which gives another model."""
        if self.client is not None:
            name = getattr(self.client, "__name__", "")
            return name if name.isidentifier() else f"{aggregator} with its own client"
        return f"{aggregator} with personal layers" if self.keep_local else aggregator


@dataclass(frozen=True, kw_only=True)
class BuiltIn(Method):
    """One of our methods. Its aggregator may be used alone or in parts, so its contract is what calls for it."""

    #: The fields, set-up exchanges or signals of a contract that it supplies.
    supplies: tuple[str, ...]
    #: The learner's ability that it needs, if any, and why a learner without it is refused.
    needs: str | None = None
    refusal: str = ""
    #: Takes part in the set-up with these rows and this seed, and returns the centres that the model keeps.
    set_up: Callable[[Cohort, int, Ask], Array] | None = None
    #: Works out the signal that it supplies, from the learner as it is after local training.
    signal: Callable[[Any], float] | None = None
