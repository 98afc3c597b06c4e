"""The clinics' half of a run: a team's method, completed by those of ours that the aggregator's contract calls for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from aggregators.kernels.devices import Array
from aggregators.payloads.fields import real
from aggregators.pipeline.contract import Contract
from clients.errors import InputError
from clients.learners.base import LOCAL_STEPS, Learner
from clients.learners.descent import DescentLearner
from clients.messages import Message, Reply, Send
from clients.methods.base import Ask, BuiltIn, Method
from clients.methods.fedcrf import FEDCRF
from clients.methods.fedoui import FEDOUI
from clients.methods.local import Local, sent_by
from clients.methods.scaffold import SCAFFOLD
from clients.tasks.cohort import Cohort

_BUILT_IN = (SCAFFOLD, FEDCRF, FEDOUI)


@dataclass(frozen=True)
class ClientHalf:
    """What each clinic does for a method, with one kind of learner."""

    method: Method
    learner: type[Learner]
    contract: Contract

    @property
    def _ours(self) -> list[BuiltIn]:
        contract, signals = self.contract, [name for name, function in self.contract.signals.items() if not function]
        # A team's learner may send a field or a signal itself.
        wanted = ({*contract.fields, *signals} - {*self.learner.extras, *self.learner.signals}) | {*contract.setup}
        return [method for method in _BUILT_IN if wanted.issuperset(method.supplies)]

    @property
    def client(self) -> Callable[[Local], object] | None:
        return next((method.client for method in (self.method, *self._ours) if method.client), None)

    @property
    def set_up(self) -> Callable[[Cohort, int, Ask], Array] | None:
        return next((method.set_up for method in self._ours if method.set_up), None)

    def incompatibility(self) -> str | None:
        """Why the learner cannot be trained by this method, if so."""
        learner, contract, method = self.learner, self.contract, self.method
        if (family := learner.family_for(contract)) is None:
            return learner.incompatibility(contract)
        if refusals := [ours.refusal for ours in self._ours if ours.needs and ours.needs not in learner.abilities]:
            return refusals[0]
        if method.client or method.keep_local:
            if LOCAL_STEPS not in learner.abilities:
                return "client= and keep_local= change local steps, which only logistic, svm, mlp and networks take"
            if family == "gradient":
                return "it takes one gradient a round, so there are no local steps for client= or keep_local= to change"
        if family in ("coef", "weights") and (method.keep_local or contract.vectors):
            return "it takes a whole linear model by its names, where keep_local= and vectors= need mean or a rule"
        if contract.vectors and not method.client:
            return f"it needs the vector {contract.vectors[0]}; send that from the client of a Method"
        supplied = {name for ours in self._ours for name in ours.supplies}
        if method.client:
            supplied |= contract.signals.keys()
        return learner.incompatibility(
            replace(
                contract,
                fields=tuple(name for name in contract.fields if name not in supplied),
                setup=tuple(name for name in contract.setup if name not in supplied),
                signals={name: function for name, function in contract.signals.items() if name not in supplied},
            )
        )

    def terms(self) -> dict[str, str]:
        """For the handshake. Code cannot be compared, so a client function is known by its name."""
        client = {"the client function": self.method.report_name("")} if self.method.client else {}
        return client | ({"keep_local": ", ".join(self.method.keep_local)} if self.method.keep_local else {})

    def turns(self, learner: Learner) -> Callable[[Send], Reply]:
        """A function that takes the learner's turn in one training round after another."""
        client, state = self.client, dict[Any, Any]()

        def take_turn(send: Send) -> Reply:
            send = partial(self._with_signals, learner, send)
            if client is None:
                return send(learner.payload())
            return sent_by(client, Local(cast(DescentLearner, learner), state, send))

        return take_turn

    def _with_signals(self, learner: Learner, send: Send, message: Message) -> Reply:
        signals = {}
        for name in self.contract.signals:
            value = message[name] if name in message else self._signal(learner, name)
            try:
                signals[name] = real(value)
            except ValueError as error:
                raise InputError(f"the signal {name} {error}; let its function give one float") from None
        return send(message | signals)

    def _signal(self, learner: Learner, name: str) -> Any:
        if function := self.contract.signals[name]:
            return function(learner.cohort, learner.predictor())
        if name in learner.signals:
            return getattr(learner, name)()
        for method in self._ours:
            if method.signal and name in method.supplies:
                return method.signal(learner)
        raise InputError(f"local.send lacks the signal {name}; write local.send(update, {name}=...)")


def planned_options(contract: Contract, rounds: int) -> dict[str, Any]:
    """The options of our methods that follow from the run, unless the user gives others."""
    return {"horizon": rounds} if "crowd" in contract.methods and "horizon" in contract.options else {}
