"""Signals at a clinic: the single numbers that an aggregator's contract asks for beside the model."""

from aggregators.payloads.fields import real
from clients.errors import InputError
from clients.learners.base import Learner
from clients.messages import Message, Reply, Send


class Signals:
    """Adds each signal to the message: by the team's function if the contract has one, else by the learner's method."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def __call__(self, message: Message, send: Send) -> Reply:
        learner, signals = self.learner, {}
        for name, function in learner.job.contract.signals.items():
            value = function(learner.cohort, learner.predictor()) if function else getattr(learner, name)()
            try:
                signals[name] = real(value)
            except ValueError as error:
                raise InputError(f"the signal {name} {error}; return one float from its function") from None
        return send(message | signals)
