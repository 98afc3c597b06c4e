"""A team's own federated function, tried on one machine."""

import itertools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from aggregators.errors import AggregationError, printable
from aggregators.registry import every_aggregator
from clients.errors import InputError, RunError
from clients.messages import Message, Reply, Send
from clients.privacy.policy import Policy
from clients.privacy.settings import Privacy
from clients.run.session import Session
from us130_app.runtime.allocator import keep_freed_memory
from us130_app.runtime.progress import Progress, progress, set_aside_in
from us130_app.runtime.runner import Failure, SimulatedApp, root_cause, run_clinics

#: The SDK wants its number of exchanges in advance. A local run ends when all have finished, so this is never reached.
_UNLIMITED = 10**9


class _LocalSession(Session):
    _stops_when_idle = True

    def __init__(self, app: SimulatedApp, shown: dict[str, object], **arguments: Any) -> None:
        """All clinics write to one log, so they share what has been `shown`."""
        super().__init__(app, **arguments)
        self._shown = shown


def _counting(watched: Progress, rounds: int | None) -> Callable[[dict[str, Any]], None]:
    """Tells `watched` of each reply. The first is the handshake's, which is no round."""
    numbers = itertools.count()

    def on_reply(reply: dict[str, Any]) -> None:
        if reply["status"] != "idle":
            watched("run_local", next(numbers), rounds, "round", set_aside_in(reply))

    return on_reply


def run_local(
    function: Callable[[Session, Any], Any],
    clinics: Mapping[str, Any] | Sequence[Any],
    aggregators: Mapping[str, Any] | None = None,
    *,
    exchanges: int | None = None,
    secure: bool | None = None,
    colluders: int = 1,
    device: str = "auto",
    policy: Any = None,
    on_payloads: Callable[[list[Any]], None] = lambda payloads: None,
) -> dict[str, Any]:
    """Call `function(session, data)` once for each clinic, all at once, through the SDK's runner.

    Returns by clinic what its call returned. A clinic whose call raises abstains, and the others go on: it is
    left out of the result, with a warning that gives the cause and the line. If all raise, this raises `RunError`.

    Args:
        function: One clinic's part of the federation. It exchanges payloads through its `clients.Session`.
        clinics: Each clinic's data, of any kind, by name; or a list, for the names clinic_001, clinic_002, ...
        aggregators: A team's own aggregators or rule functions by name, beside ours.
        exchanges: The platform's `federated_rounds`, to try whether a number is enough. By default there is no limit.
            With it, a long run can show its time left.
        secure: Mask every payload, so that the coordinator sees only their sum. See `clients.Session`.
        colluders: With `secure`, how many clinics may pool their secrets, the coordinator among them.
        device: Where networks are aggregated: "auto", "cpu" or "cuda". The function chooses where it trains.
        policy: A policy file, or a dict of its keys, for every clinic. See `clients.Session`.
        on_payloads: Called with each exchange's payloads, the handshake's first, just as the coordinator gets them.

    >>> def mean_age(session, ages):
    ...     reply = session.send("mean", {"n_samples": len(ages), "vector": [sum(ages) / len(ages)]})
    ...     return float(reply["vector"][0])
    >>> run_local(mean_age, {"north": [70, 80, 90], "south": [40]})
    {'north': 70.0, 'south': 70.0}
    """
    if isinstance(clinics, list | tuple):
        clinics = {f"clinic_{place:03}": data for place, data in enumerate(clinics, 1)}
    if not callable(function) or not isinstance(clinics, Mapping) or not clinics:
        raise InputError('run_local takes a function (session, data), and data by clinic, such as {"north": rows}')
    names = {printable(name): name for name in clinics}
    if len(names) < len(clinics) or "" in names:
        raise InputError("clinics: give each a name of its own")
    try:
        registered = every_aggregator(aggregators or {})
    except AggregationError as error:
        raise InputError(f"aggregators: {error}") from None
    try:
        registered = {name: aggregator.on_device(device) for name, aggregator in registered.items()}
    except AggregationError as error:
        raise InputError(str(error)) from None
    policy = Policy.of(policy)
    secure = policy.secure if secure is None else secure
    Privacy(secure, colluders).require_clinics(len(clinics))
    interrupted, shown = threading.Event(), dict[str, object]()

    def unless_interrupted(message: Message, send: Send) -> Reply:
        if interrupted.is_set():
            raise RunError("the run was interrupted")
        return send(message)

    def work(data: Any, app: SimulatedApp) -> Any:
        privacy: dict[str, Any] = {
            "secure": secure,
            "colluders": colluders,
            "aggregators": registered,
            "policy": policy,
        }
        with _LocalSession(app, shown, mods=[unless_interrupted], **privacy) as session:
            return function(session, data)

    works = {text: partial(work, clinics[name]) for text, name in names.items()}
    keep_freed_memory()
    with progress() as watched:
        on_reply = _counting(watched, exchanges and exchanges - 1)
        outcomes, _ = run_clinics(works, registered, exchanges or _UNLIMITED, interrupted, on_reply, on_payloads)
    failures = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Failure)}
    if len(failures) == len(outcomes):
        raise root_cause(list(failures.values()))
    for name, failure in failures.items():
        warnings.warn(f"{name} dropped out, and the others went on without it: {failure.cause}", stacklevel=2)
    return {names[text]: outcome for text, outcome in outcomes.items() if text not in failures}
