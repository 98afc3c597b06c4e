"""What a method's client function is given: one clinic in one training round, with the model as a flat vector."""

from collections.abc import Callable, Mapping
from copy import copy
from numbers import Integral
from typing import Any

import numpy as np

from aggregators.errors import AggregationError, defined_at, own_line, printable
from aggregators.kernels.devices import Array
from aggregators.payloads.packing import unpacked_tensors
from aggregators.payloads.replies import require_real
from clients.errors import InputError
from clients.learners.descent import MAX_STEPS, DescentLearner
from clients.learners.dialect import Parameters
from clients.messages import Reply, Send


class _Options(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise InputError(
            f"local.options has no {printable(name, 60)}; declare it, as in DenseAggregator(rule=..., rule_options=...)"
        )


class Local:
    """One clinic's part in one training round.

    A vector has one number for each of the model's shared parameters, in the order of a rule's columns.
    """

    def __init__(self, learner: DescentLearner, state: dict[Any, Any], send: Send) -> None:
        self._learner, self._send, job = learner, send, learner.job
        self._shapes = {name: learner.model[name].shape for name in learner.dialect.column_order()}
        #: Integer tensors, such as BatchNorm's count of batches, are in no vector. They are sent as training left them.
        self._counters = {name: values for name, values in learner.standstill().items() if name not in self._shapes}
        self._training = False
        #: The global model that the round starts from. It is read-only, since `update = mine - start` relies on it.
        self.start = self._flat(learner.model)
        self.start.flags.writeable = False
        #: The round, from 1.
        self.round = learner.rounds_done + 1
        #: How many steps `train` takes; once it has been called, how many it took.
        self.steps: int = job.settings.steps
        #: This round's size of a step.
        self.step_size = learner.step_size
        #: This clinic's training rows.
        self.n_samples = len(learner.cohort)
        #: The aggregator's options that are in force; and with `client.` in front, the learner's.
        self.options = _Options({**job.contract.options, **{f"client.{name}": value for name, value in job.settings}})
        #: A dict that is this clinic's own, and lasts for the run.
        self.state = state
        #: The reply as it came, once there is one.
        self.received: Reply | None = None

    def train(self, gradient: Callable[[Array], Any] | None = None, steps: int | None = None) -> Array:
        """Takes local steps from the global model, and returns the update: how far they have moved it.

        Args:
            gradient: A function of the current parameters, whose result is added to the gradient in every step.
            steps: How many to take. Their batches keep their size, so more steps make more passes over the rows.
        """
        self._require_outside_training("train")
        if gradient is not None and not callable(gradient):
            raise InputError("local.train: gradient must be a function; for a constant, write gradient=lambda _: term")
        if steps is not None and not (isinstance(steps, Integral) and 1 <= steps <= MAX_STEPS):
            raise InputError(f"local.train: steps must be a whole number from 1 to {MAX_STEPS:,}; round it with int()")

        def term(model: Parameters) -> Parameters:
            assert gradient is not None
            return self._tensors(gradient(self._flat(model)), "what local.train's gradient returns")

        self.steps, self._training = int(steps or self._learner.job.settings.steps), True
        try:
            update = self._learner.update_on(np.arange(self.n_samples), self.steps, term if gradient else None)
        finally:
            self._training = False
        self._counters = {name: update[name] for name in self._counters}
        return self._flat(update)

    def send(self, update: Any, **fields: Any) -> Reply:
        """Sends the update, waits for all clinics, and returns the reply, with its arrays as vectors.

        Args:
            update: How far this clinic wants the global model to move.
            **fields: A number for each of the aggregator's `signals`, and a vector for each of its `vectors`.
        """
        self._require_outside_training("send")
        if self.received is not None:
            raise InputError("local.send was called twice in one round; send everything at once, as further fields")
        learner, contract = self._learner, self._learner.job.contract
        if lacking := [name for name in contract.vectors if name not in fields]:
            raise InputError(f"local.send lacks the vector {lacking[0]}; write local.send(update, {lacking[0]}=...)")
        tensors = self._tensors(update, "local.send's update") | self._counters
        message = learner.message({name: tensors[name] for name in learner.shared})
        self.received = self._send(message | {name: self._field(name, value) for name, value in fields.items()})
        reply = copy(self.received)
        reply.update({name: self._as_vector(value) for name, value in unpacked_tensors(self.received).items()})
        return reply

    def _require_outside_training(self, name: str) -> None:
        # Simulated clinics take turns at training, so a call from within would wait for itself.
        if self._training:
            raise InputError(f"local.{name} was called inside local.train's gradient; call it before or after")

    def _flat(self, tensors: Mapping[str, Array]) -> Array:
        """A tensor that is absent counts as 0."""
        parts = (tensors[name] if name in tensors else np.zeros(shape, bool) for name, shape in self._shapes.items())
        return np.concatenate([np.ravel(part) for part in parts])

    def _tensors(self, vector: Any, what: str) -> Parameters:
        try:
            require_real(vector, what)
            values = np.array(vector, self.start.dtype)
        except AggregationError as error:
            raise InputError(str(error)) from None
        except (TypeError, ValueError):
            values = None
        if values is None or values.shape != self.start.shape:
            found = f"a {type(vector).__name__}" if values is None or not values.ndim else f"of shape {values.shape}"
            raise InputError(f"{what} is {found}; give a vector of {len(self.start)} numbers, like local.start")
        tensors, start = {}, 0
        for name, shape in self._shapes.items():
            end = start + self._learner.model[name].size
            tensors[name], start = values[start:end].reshape(shape), end
        return tensors

    def _field(self, name: str, value: Any) -> Any:
        contract = self._learner.job.contract
        if name in contract.fields:  # a server optimizer's field, which it takes tensor by tensor
            tensors = self._tensors(value, f"local.send's {name}")
            return {one: tensors[one] for one in self._learner.trainable if one in tensors}
        if name not in (*contract.signals, *contract.vectors, *contract.families):
            kind = "vectors" if np.ndim(value) else "signals"
            raise InputError(
                f"local.send: the aggregator takes no {name}; list it in DenseAggregator(rule=..., {kind}=['{name}'])"
            )
        return np.array(value) if name in contract.vectors else value

    def _as_vector(self, value: Any) -> Any:
        if isinstance(value, Mapping) and value and value.keys() <= self._learner.model.keys():
            return self._flat(self._learner.dialect.tensors({"delta": value}, "delta", list(value)))
        return value


def sent_by(client: Callable[[Local], object], local: Local) -> Reply:
    """Runs a client function, and returns the reply that it got."""
    try:
        client(local)
    except InputError as error:
        raise InputError(f"{error}{own_line(error)}") from error
    if local.received is None:
        raise InputError(
            f"the client function ended without a reply; call local.send(update) in every round{defined_at(client)}"
        )
    return local.received
