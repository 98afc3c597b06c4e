"""A run as it was asked for, in one value."""

import json
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from aggregators.errors import printable
from aggregators.payloads.masked import COLLUDERS
from clients.errors import InputError
from clients.learners.base import Learner
from clients.privacy.policy import NO_POLICY, Policy
from clients.privacy.settings import COLLUDERS_OPTION, MIN_CELL, Privacy
from clients.run.settings import SETTINGS, RunSettings

#: The handshake has these in another form: as the number of exchanges, and as the term `COLLUDERS`.
_AGREED_OTHERWISE = ("rounds", "secure")
#: Clinics with different hardware must still agree.
_NO_TERMS = (*_AGREED_OTHERWISE, "device")


class RunSpec(BaseModel, RunSettings):
    """What to train, and with which of the `RunSettings`. `Plan.of` works out all that follows from it.

    >>> RunSpec(model="mlp", epsilon=1).terms()
    {'seed': '0', 'epsilon': '1.0', 'delta': '1e-06'}
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    #: Our name for one, or a team's own. Either may be `Named`. None for the first of ours that fits the task.
    model: Any = None
    #: The same; None for the model's own.
    aggregator: Any = None
    #: The aggregator's, and with `client.` in front, the learner's.
    options: dict[str, Any] = {}
    #: The clinic's floor. A setting that is left out takes its value, and one that is below it is refused.
    policy: Policy = NO_POLICY

    def __init__(self, **given: Any) -> None:
        stated, policy = set(given), Policy.of(given.get("policy"))
        if given.get("model") is None:
            given.pop("model", None)
        given = policy.defaults() | given | {"policy": policy}
        if given.get("epsilon") is None and "delta" not in stated:  # a delta without an epsilon would be refused
            given.pop("delta", None)
        if policy.min_cell and isinstance(options := given.get("options") or {}, Mapping):
            given["options"] = {MIN_CELL: policy.min_cell, **options}
        # pydantic would read secure=0 as false, and epsilon=True as 1. Privacy is never guessed, so it goes first.
        Privacy(given.get("secure", False), epsilon=given.get("epsilon"), delta=given.get("delta"))
        try:
            super().__init__(**given | {"options": given.get("options") or {}})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            if name in SETTINGS:
                raise InputError(f"{name}: must be {SETTINGS[name].about.allowed}") from None
            if name == "options":
                raise InputError('options: give a dict, such as {"trim": 2, "client.lr": 0.1}') from None
            raise InputError(f"there is no setting {printable(name, 60)}; choose from {', '.join(SETTINGS)}") from None
        if self.patience and self.epsilon is not None:
            raise InputError(
                "patience: the validation loss would leave without noise, which epsilon forbids; leave it out"
            )
        policy.require_run(self.secure, self.epsilon, self.delta)
        if policy.min_cell:
            policy.require_min_cell(self.privacy.min_cell)

    def changed(self, **changes: Any) -> Self:
        return type(self)(**dict(self) | changes)

    @property
    def privacy(self) -> Privacy:
        colluders, min_cell = self.options.get(COLLUDERS_OPTION, 1), self.options.get(MIN_CELL, 0)
        return Privacy(self.secure, colluders, self.epsilon, self.delta, min_cell)

    def incompatibility(self, learner: type[Learner]) -> str | None:
        """Why this model cannot be trained under these settings, if so."""
        if self.patience and learner.max_rounds == 1:
            return f"the model {learner.name} is made in a single round, so patience has nothing to stop"
        return self.privacy.incompatibility(learner)

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    def terms(self) -> dict[str, str]:
        """For the handshake. A setting at its default is left out, so adding one keeps older clinics' terms valid."""
        chosen = {
            name: json.dumps(value)
            for name, value in self.settings.items()
            if name == "seed" or (value != SETTINGS[name].default and name not in _NO_TERMS)
        }
        return chosen | self.privacy.terms()

    @classmethod
    def from_terms(cls, terms: Mapping[str, str]) -> Self:
        """What the clinics agreed on in a handshake, with the model and the aggregator by name."""
        options = json.loads(terms["options"])
        for term, option in ((COLLUDERS, COLLUDERS_OPTION), (MIN_CELL, MIN_CELL)):
            if term in terms:
                options[option] = int(terms[term])
        settings = {name: json.loads(terms[name]) for name in SETTINGS if name in terms} | {
            "secure": COLLUDERS in terms
        }
        return cls(model=terms["model"], aggregator=terms["aggregator"], options=options, **settings)
