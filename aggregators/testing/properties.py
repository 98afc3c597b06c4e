"""What must hold in every round. Each check raises `Broken`, with the cause in plain words."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from aggregators.errors import located, printable
from aggregators.sdk import FLNetSerializer
from aggregators.testing.mutations import halved
from aggregators.testing.scenarios import Payloads

#: The fields that say who sends a payload. All others hold its model.
_SENDER_FIELDS = {"client_id", "round", "n_samples"}
#: The keys and indices that lead to one value in a reply.
Place = tuple[Any, ...]


class Broken(AssertionError):
    def __init__(self, cause: str, payload: Any = ...) -> None:
        super().__init__(cause)
        self.payload = payload


def on_the_wire(value: Any, *, strict: bool = False) -> str:
    return json.dumps(FLNetSerializer().serialize(value), allow_nan=not strict, sort_keys=True)


def _model(reply: Any) -> str:
    """The reply without its report, which rightly mentions what was set aside."""
    return on_the_wire(
        {key: value for key, value in reply.items() if key != "report"} if isinstance(reply, dict) else reply
    )


def _by_place(value: Any, place: Place = ()) -> dict[Place, Any]:
    """Every single value in a piece of JSON.

    >>> _by_place({"mean": [1.5, 2.5], "n_clients": 8})
    {('mean', 0): 1.5, ('mean', 1): 2.5, ('n_clients',): 8}
    """
    if not isinstance(value, dict | list):
        return {place: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: leaf for key, item in items for inner, leaf in _by_place(item, (*place, key)).items()}


def _sender(payload: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in payload.items() if name in _SENDER_FIELDS}


def _scribble(value: Any) -> None:
    """Overwrite it in place, so that whatever shares its memory changes too."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value[...] = 77
    elif isinstance(value, dict | list):
        for item in list(value.values() if isinstance(value, dict) else value):
            _scribble(item)
        value.clear()


def _as_arrays(value: Any) -> Any:
    """The coordinator's own payload arrives unserialized, so its arrays can be shared or changed."""
    if isinstance(value, dict) and "__packed__" not in value:
        return {key: _as_arrays(item) for key, item in value.items()}
    if isinstance(value, list) and value:
        return [_as_arrays(item) for item in value] if isinstance(value[0], dict) else np.array(value)
    return value


def _reply_of(aggregator: Any, payloads: list[Any]) -> Any:
    try:
        with np.errstate(all="ignore"):
            return aggregator.aggregate(payloads, len(payloads), None)
    except Exception as error:
        raise Broken(f"the round was lost to {located(error)}") from None


def aggregate(aggregator: Any, payloads: list[Any]) -> Any:
    """One round, which must succeed, leave its inputs alone and give strict JSON."""
    before = on_the_wire(payloads)
    reply = _reply_of(aggregator, payloads)
    if isinstance(reply, dict) and reply.get("status") == "failed":
        raise Broken(f"the round was lost: {printable(reply.get('error'), 300)}")
    try:
        on_the_wire(reply, strict=True)
    except (TypeError, ValueError) as error:
        raise Broken(f"the reply holds NaN or infinity, or cannot be sent ({error})") from None
    if reply is None or on_the_wire(payloads) != before:
        raise Broken("it returned None" if reply is None else "it changed its inputs")
    return reply


@dataclass(frozen=True)
class Subject:
    """An aggregator, and a run of honest payloads that it takes."""

    factory: Callable[[], Any]
    rounds: list[Payloads]
    _result_places: dict[int, set[Place]] = field(default_factory=dict, init=False)

    def play(self, rounds: list[list[Any]]) -> list[Any]:
        aggregator = self.factory()
        return [aggregate(aggregator, copy.deepcopy(payloads)) for payloads in rounds]

    def _before_round(self, index: int) -> Any:
        """An aggregator that has had the honest rounds before this one."""
        _ = self.honest  # its first use checks those rounds, so they need no checks each time that they are replayed
        aggregator = self.factory()
        for payloads in self.rounds[:index]:
            _reply_of(aggregator, copy.deepcopy(payloads))
        return aggregator

    @cached_property
    def honest(self) -> list[str]:
        return [_model(reply) for reply in self.play(self.rounds)]

    @cached_property
    def without_the_last(self) -> list[list[str]]:
        """For each round: its result and the next one's, if the last client stays away from that round on."""
        return [[_model(reply) for reply in self.play(self._up_to(index))[index:]] for index in range(len(self.rounds))]

    def _up_to(self, index: int) -> list[list[Any]]:
        """The rounds before `index` in full, then that round and the next without the last client."""
        return self.rounds[:index] + [payloads[:-1] for payloads in self.rounds[index : index + 2]]

    def withstands(self, bad: Any, index: int, position: int) -> None:
        """The last client sends `bad` in round `index`, and it arrives at `position`."""
        rounds = self._up_to(index)
        rounds[index].insert(position, bad)
        try:
            aggregator = self._before_round(index)
            reply = aggregate(aggregator, copy.deepcopy(rounds[index]))
            lines = reply.get("report", {}).get("clients") if isinstance(reply, dict) else None
            if lines and len(lines) != len(rounds[index]):
                raise Broken("the report does not have one line for each payload")
            if not lines or lines[position]["accepted"]:
                return  # it counts, and the result is finite
            if not lines[position]["reason"]:
                raise Broken("it was set aside without a reason")
            later = [aggregate(aggregator, copy.deepcopy(payloads)) for payloads in rounds[index + 1 :]]
            if [_model(one) for one in (reply, *later)] != self.without_the_last[index]:
                raise Broken("it was set aside, yet this round or the next differs from one without it")
        except Broken as broken:
            raise Broken(f"in round {index + 1}, {broken}", bad) from None

    def _reply_to(self, payloads: list[Any], index: int) -> Any:
        """The reply, as JSON and without its report, if round `index` has these payloads."""
        return json.loads(_model(aggregate(self._before_round(index), copy.deepcopy(payloads))))

    def result_places(self, index: int) -> set[Place]:
        """Where the reply of round `index` holds the result, whatever its keys are called.

        A reply may also count or name its clients, and that rightly changes when one is left out.
        The result is the part that changes when the same clients send other models.
        """
        if index not in self._result_places:
            payloads, honest = self.rounds[index], _by_place(json.loads(self.honest[index]))
            places: set[Place] = set()
            for models in ([payloads[0]] * len(payloads), [payloads[-1]] * len(payloads), halved(payloads)):
                changed = [model | _sender(payload) for model, payload in zip(models, payloads, strict=True)]
                with suppress(Broken):  # the changed models may be invalid, and then they tell us nothing
                    reply = _by_place(self._reply_to(changed, index))
                    places |= {place for place, value in honest.items() if reply.get(place, value) != value}
            self._result_places[index] = places
        return self._result_places[index]

    def keeps_out(self, bad: dict[str, Any], index: int) -> None:
        """The last client sends `bad`, which holds a NaN, in round `index`.

        A draft has no report, so judge by the result. It must equal the one without that client, or,
        if nobody reads the field with the NaN, the honest one.
        """
        others = self.rounds[index][:-1]
        found = self._reply_to([*others, bad], index)
        allowed = [json.loads(self.honest[index]), json.loads(self.without_the_last[index][0])]
        sent = (bad.keys() | {"state_dict"}) - _SENDER_FIELDS

        def under_sent_keys(reply: Any) -> Any:
            return {name: reply[name] for name in sent & reply.keys()} if isinstance(reply, dict) else reply

        def result(reply: Any) -> dict[Place, Any]:
            values = _by_place(reply)
            return {place: values.get(place) for place in self.result_places(index)}

        if under_sent_keys(found) in map(under_sent_keys, allowed):
            if result(found) in map(result, allowed):
                return
            # A reply with a figure for each client may keep a blank for the one that it left out.
            # It then matches the round in which that client sends no model at all.
            with suppress(Broken):
                if result(found) == result(self._reply_to([*others, _sender(self.rounds[index][-1])], index)):
                    return
        raise Broken(f"in round {index + 1}, a NaN changed the result; set its payload aside", bad)

    def ignores_order(self, order: list[int]) -> None:
        replies = self.play([[payloads[place] for place in order if place < len(payloads)] for payloads in self.rounds])
        if [_model(reply) for reply in replies] != self.honest:
            raise Broken(f"the result differs when the payloads arrive in the order {order}; sort them first")

    def shares_nothing(self) -> None:
        rounds = [[_as_arrays(payload) for payload in payloads] for payloads in copy.deepcopy(self.rounds)]
        expected, aggregator = [_model(reply) for reply in self.play(rounds)], self.factory()
        for payloads, model in zip(rounds, expected, strict=True):
            reply = aggregate(aggregator, payloads)
            _scribble(payloads)
            if _model(reply) != model:
                raise Broken("editing an input, or an earlier reply, changed a reply; copy what is kept or returned")
            _scribble(reply)

    def starts_afresh(self) -> None:
        if [_model(reply) for reply in self.play(self.rounds * 2)[len(self.rounds) :]] != self.honest:
            raise Broken("a second run differs from the first; clear the state when round 1 comes")
