"""A team's own FL-Net app, on any data, with the protocol that our clinics use."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from aggregators.errors import AggregationError, PayloadError
from aggregators.payloads.packing import unpack
from aggregators.payloads.replies import sendable
from aggregators.registry import as_aggregator
from clients.errors import InputError, RunError
from clients.messages import Message, Mod, Reply, through
from clients.privacy.masking import Masking
from clients.privacy.policy import Policy, PolicyError
from clients.privacy.settings import Privacy
from clients.run.averaging import Averaging
from clients.run.exchange import Exchange

logger = logging.getLogger(__name__)

#: All apps that use a session agree on this in the handshake. It has no schedule, so their exchanges are routed.
_TERMS = {"protocol": "session"}


class Session:
    """Exchanges arrays with the aggregators of `register_all`, from inside any `BaseFederatedApp`.

    Use it in a `with` block around all of the training, the reading of the data included. If the block
    raises, this clinic abstains until the others have finished, and then the error goes on its way.
    Exchanges that are left over at the end are sat out.

    Args:
        app: The app whose `run_train` is running.
        exchanges: The run's number of exchanges: one for the handshake, and one for each `send`.
            By default, `federated_rounds` of the app's config.
        mods: Functions `(message, send) -> reply` that every payload passes through, the first one first.
        secure: Mask every payload, so that the coordinator sees only their sum. It takes at least 3 clinics, whose
            arrays have the same names and shapes. An exchange in which one of them fails is made again without
            it, so plan two spare exchanges.
        colluders: With `secure`, how many clinics may pool their secrets, the coordinator among them.
        aggregators: With `secure`, the team's own aggregators as `register_all` got them. They say what is summed.
        policy: A policy file, or a dict of its keys. The session keeps to its `secure` and `min_clinics`. It refuses
            the keys about patients, models and epsilon, which it cannot check. `upload_rows` is up to your app.

    >>> from us130_app import run_local
    >>> def total(session: Session, ages):
    ...     return session.send("sum", {"sums": {"years": np.sum(ages)}})["sums"]["years"]
    >>> run_local(total, {"north": [70, 80], "south": [50]})
    {'north': 200.0, 'south': 200.0}
    """

    #: Whether the run may be ended as soon as every clinic has finished, which only a local runner can bear.
    _stops_when_idle = False

    def __init__(
        self,
        app: Any,
        exchanges: int | None = None,
        mods: Iterable[Mod] = (),
        *,
        secure: bool | None = None,
        colluders: int = 1,
        aggregators: Mapping[str, Any] | None = None,
        policy: str | Path | Mapping[str, Any] | None = None,
    ) -> None:
        if getattr(app, "communicator", None) is None:
            raise InputError("Session takes a BaseFederatedApp in a federated run; write Session(self) in run_train")
        counts = (getattr(app.config, name, None) for name in ("federated_rounds", "total_rounds"))
        if not (exchanges := exchanges or next(filter(None, counts), None)):
            raise InputError("the app's config has no federated_rounds; add it, or give the Session its exchanges")
        self._exchange, self._mods = Exchange.of(app, int(exchanges)), list(mods)
        self._policy = self._exchange.policy = Policy.of(policy)
        self._privacy = Privacy(self._policy.secure if secure is None else secure, colluders)
        try:
            self._aggregators = {name: as_aggregator(own) for name, own in (aggregators or {}).items()}
        except AggregationError as error:
            raise InputError(f"aggregators: {error}") from None
        self._averaging = Averaging(self._aggregators)
        self._shown: dict[str, object] = {}
        #: This clinic's id in the run.
        self.client_id: str = self._exchange.client_id
        #: How many clinics take part; known inside the `with` block.
        self.clients = 0

    @property
    def exchanges_left(self) -> int:
        """How many more times `send` can be called."""
        return self._exchange.total - self._exchange.used

    @property
    def fingerprint(self) -> str | None:
        """Of a secure run's keys. If it differs between the clinics, somebody has swapped a key."""
        roster = self._exchange.record.roster
        return roster.session if roster else None

    def __enter__(self) -> Self:
        if self._exchange.used:
            raise InputError("the session has begun already; leave out the second `with`, which run_local does for you")
        privacy = self._privacy
        masking = Masking(self.client_id, privacy.colluders, self._aggregators) if privacy.secure else None
        try:
            self._keep_to_the_policy()
            reply = self._exchange.greet({"plan": _TERMS}, masking)
            if not reply.accepted:
                raise InputError(f"this clinic's settings differ from the majority's. {reply.rejection}")
        except (InputError, RunError) as error:
            self._exchange.withdraw(error, self._stops_when_idle)
            raise
        self.clients = reply["clients"]
        return self

    def _keep_to_the_policy(self) -> None:
        try:
            self._policy.require_session()
            self._policy.require_run(self._privacy.secure, epsilon=None, delta=None)
            self._policy.require_clinics(self._exchange.counted)
        except PolicyError as error:
            with suppress(RunError):  # it must still greet the others, or they would wait for it
                self._exchange.greet({"abstain": str(error)})
            raise
        if not self._policy.upload_rows:
            logger.warning("the policy has upload_rows = false, and a Session cannot see what your app uploads")

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self._exchange.finish(stop_when_idle=self._stops_when_idle)
        else:
            self._exchange.withdraw(error, self._stops_when_idle)

    def send(self, aggregator: str, payload: Mapping[str, Any]) -> Reply:
        """Send one payload, wait for all the other clinics', and return the aggregator's reply.

        The reply is a dict with numpy arrays. Its `accepted` says whether this clinic's payload counted,
        and `weight` for how much, or `rejection` why not. A round that fails raises `RunError` at every clinic.

        Args:
            aggregator: A registered name. All clinics must name the same one.
            payload: The aggregator's fields, with arrays or torch tensors. The id and the round are added.
        """
        if self._exchange.agreement is None:
            raise InputError("the session has not begun; use it as `with Session(self) as session:`")
        if not isinstance(aggregator, str) or not isinstance(payload, Mapping):
            raise InputError('send takes a name and a dict, as in send("mean", {"n_samples": 50, "vector": weights})')
        return through(self._mods, lambda message: self._send(aggregator, message))(dict(payload))

    def average(self, module: Any, n_samples: int, aggregator: str = "fedavg", **fields: Any) -> Reply:
        """Federate a torch module for one round: send its tensors, and load the result into it, in place.

        It takes one exchange, and returns the reply. The module stays on its device, and an optimizer stays valid.

        Args:
            module: This clinic's network, after its local training.
            n_samples: The rows that it was trained on.
            aggregator: A registered name. A server optimizer such as fedadam needs a common model to start from,
                so its first call is a plain average, or under a robust rule the median.
            **fields: Further fields of the payload, such as `options={"trim": 2}`, or `loss=0.4` for qfedavg.

        >>> import torch
        >>> from us130_app import run_local
        >>> def train(session: Session, rows):
        ...     net = torch.nn.Linear(1, 1)
        ...     torch.nn.init.constant_(net.bias, sum(rows) / len(rows))
        ...     session.average(net, len(rows))
        ...     return net.bias.item()
        >>> run_local(train, {"north": [70, 80, 90], "south": [40]})
        {'north': 70.0, 'south': 70.0}
        """
        return self._averaging.round(self.send, module, aggregator, fields | {"n_samples": n_samples})

    def _send(self, aggregator: str, message: Message) -> Reply:
        try:
            reply = self._exchange.send(aggregator, message)
            reply.update(sendable(unpack(dict(reply)), "reply"))
            if reply.accepted:
                _check_shapes(message, reply)
        except AggregationError as error:
            raise RunError(f"the reply of {aggregator} is invalid ({error}); check the aggregator") from None
        self._show(aggregator, reply)
        return reply

    def _show(self, aggregator: str, reply: Reply) -> None:
        """Logs what the reply has to say. Most of that is the same in every round, so each line is logged once."""
        lines = [f"{aggregator}: {note}" for note in reply.notes]
        if not reply.accepted:
            lines.append(f"{self.client_id} was set aside by {aggregator}: {reply.rejection}")
        for line in lines:
            # In a local run the clinics are threads that share `_shown`, and `setdefault` lets only one of them in.
            if self._shown.setdefault(line, token := object()) is token:
                logger.warning("%s", line)


def _check_shapes(sent: Mapping[str, Any], received: Mapping[str, Any]) -> None:
    """An array that comes back under the name that it was sent under must have the same shape."""
    for name in sent.keys() & received.keys():
        mine, theirs = sent[name], received[name]
        if isinstance(mine, Mapping) and isinstance(theirs, Mapping):
            _check_shapes(mine, theirs)
        elif hasattr(mine, "shape") and isinstance(theirs, np.ndarray) and theirs.shape != tuple(mine.shape):
            raise PayloadError(f"has shape {theirs.shape}, but was sent with {tuple(mine.shape)}", name)
