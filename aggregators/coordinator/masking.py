"""The coordinator's half of a secure sum: add the masked words, and give the totals to the ordinary round.

Masks cancel only if every clinic of the roster sends its words. So one missing or malformed payload voids the
exchange: no state changes, its sender leaves for good, and the others send again under new masks.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from aggregators.coordinator.stopping import EarlyStopping
from aggregators.errors import AggregationError, PayloadError, printable
from aggregators.kernels import ring
from aggregators.kernels.devices import Array
from aggregators.payloads.codec import Decoder
from aggregators.payloads.fields import validated
from aggregators.payloads.limits import Limits
from aggregators.payloads.masked import MASKED, Frame, Roster, plus_words
from aggregators.payloads.validation import EARLY_STOPPING, SUMMED
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.report import blank_report
from aggregators.pipeline.settings import RoundOptions
from aggregators.pipeline.summing import Summands
from aggregators.pipeline.voting import SAME_START, difference, majority, most

_CORRUPT = "the total fails its check word, so a payload was corrupted on its way"
_SIDELINED = "its group has lost a clinic, whose part a further total of the group would show"


def refuse_masked(data: list[Any]) -> None:
    """For a run that the coordinator does not know to be secure."""
    sent = [payload for payload in data if isinstance(payload, dict) and not payload.get("abstain")]
    if most(MASKED in payload for payload in sent):
        raise AggregationError(
            "the payloads are masked, but the run's roster is lost: the coordinator was restarted, "
            "or newer runs displaced this one; start the run again"
        )


class _AbstainedError(PayloadError):
    """It voids the exchange like any fault, but fails no round under on_invalid="fail"."""


@dataclass(frozen=True)
class Received:
    """The masked payloads of one exchange."""

    frame: Frame
    #: By group, the sum of its clinics' words. They mean nothing if there are faults.
    totals: dict[str, Array]
    #: By clinic, why it voids the exchange.
    faults: dict[str, PayloadError]


class SecureSum:
    """One secure run at the coordinator."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self._failed_last_time = False

    def receive(self, data: list[Any], exchange: int) -> Received | None:
        """Sort the payloads into usable ones and faults. None if all abstain. Clinics that have left are not heard."""
        by_sender = defaultdict(list)
        for payload in data:
            if isinstance(payload, dict) and isinstance(payload.get("client_id"), str):
                by_sender[payload["client_id"]].append(payload)
        sent: dict[str, dict[str, Any]] = {}
        faults = {}
        for name in self.roster.members:
            try:
                sent[name] = self._current_payload(by_sender[name], exchange)
            except PayloadError as error:
                faults[name] = error
        if not sent:
            if _only_abstentions(faults):
                return None
            raise AggregationError(f"no usable payload: {_listed(faults)}")
        text = _agreed_frame([payload["frame"] for payload in sent.values()])
        frame, totals = _frame(text), dict[str, Array]()
        group_of = {member: name for name, group in frame.groups(self.roster).items() for member in group}
        for name, payload in sent.items():
            try:
                if payload["frame"] != text:
                    raise PayloadError(_objection(payload["frame"], text))
                if (group := group_of.get(name)) is not None:
                    totals[group] = plus_words(totals.get(group), payload[MASKED], frame.words)
            except PayloadError as error:
                faults[name] = error
        return Received(frame, totals, faults)

    def _current_payload(self, payloads: list[dict[str, Any]], exchange: int) -> dict[str, Any]:
        """The one payload that a clinic has masked for this exchange. A replay beside it does no harm."""
        if not payloads:
            raise PayloadError("no payload came under its id")
        fields = ("frame", "context", MASKED)
        masked = [one for one in payloads if all(isinstance(one.get(name), str) for name in fields)]
        current = [one for one in masked if one["context"] == self.roster.context(exchange, one["frame"])]
        if any((one["frame"], one[MASKED]) != (current[0]["frame"], current[0][MASKED]) for one in current):
            raise PayloadError("came with different payloads; give each client its own id", "client_id")
        if current:
            return current[0]
        if masked:
            raise PayloadError("is not this exchange's: the payload is a replay, or for another roster", "context")
        if reason := next(filter(None, (one.get("abstain") for one in payloads)), None):
            raise _AbstainedError(printable(reason, 400) if isinstance(reason, str) else "no reason given", "abstained")
        raise PayloadError("is missing, and a secure run takes no payload in the clear", MASKED)

    def leave(self, received: Received, aggregator: Aggregator[Any, Any]) -> dict[str, Any]:
        """The reply to an exchange with faults. Their senders leave."""
        faults, frame = received.faults, received.frame
        strict = aggregator.settings_in_force(frame.options, frame.round)[RoundOptions].on_invalid == "fail"
        if strict and not _only_abstentions(faults):
            raise AggregationError(f"on_invalid is 'fail', and a payload is invalid: {_listed(faults)}")
        before = self.roster.members
        try:
            self.roster = self.roster.only(name for name in before if name not in faults)
        except AggregationError as error:
            raise AggregationError(f"{error}. Left: {_listed(faults)}") from None
        return self._void(frame, before, faults, f"{_listed(faults)}; the others send again")

    def aggregate(
        self, received: Received, aggregator: Aggregator[Any, Any], meta: Any, stopping: EarlyStopping
    ) -> dict[str, Any]:
        """The aggregator's reply to the totals, with the clinics in its report and its receipt."""
        frame, groups = received.frame, received.frame.groups(self.roster)
        expected = aggregator.summing(aggregator.settings_in_force(frame.options, frame.round))
        same_groups = expected.grouped == frame.grouped or aggregator.follows_training
        if frame.method not in (expected.method, expected.formerly) or not same_groups:
            raise AggregationError(
                f"the clinics and the coordinator have different aggregators under the name {frame.aggregator}; "
                "give the Session the same aggregators as register_all"
            )
        limits = aggregator.limits
        if len(frame.pieces) > limits.max_tensors or frame.words > 2 * limits.max_elements:
            raise AggregationError("the payloads are past max_tensors or max_elements; send a smaller model")
        if not groups:
            raise AggregationError("no group of clinics is still large enough to be summed securely; start again")
        totals = {name: total for name, group in groups.items() if (total := _total(name, group, received, aggregator))}
        if not totals:
            return self._failed_check(frame, _CORRUPT)
        aggregator.summed_clients = sum(len(groups[name]) for name in totals)
        try:
            reply = aggregator.aggregate(stopping.collect(list(totals.values())), len(totals), meta)
        except AggregationError as error:
            error.report = None  # it speaks of totals, where its readers expect clinics
            if error.refusals.keys() != totals.keys():
                raise
            return self._failed_check(frame, next(iter(error.refusals.values())))
        self._failed_last_time = False
        return reply | self._accounts(reply["report"], groups, aggregator)

    def _failed_check(self, frame: Frame, cause: str) -> dict[str, Any]:
        if self._failed_last_time:
            raise AggregationError(
                f"the secure sum was unusable twice in a row ({cause}). A sum does not show whose fault that is; "
                "check the clinics' versions and code, or run without secure on made-up rows to find it"
            )
        self._failed_last_time = True
        return self._void(frame, self.roster.members, {}, f"{cause}; all send again")

    def _void(self, frame: Frame, clinics: tuple[str, ...], faults: Mapping[str, object], cause: str) -> dict[str, Any]:
        report = blank_report() | {"weighting": "none: the exchange is void", "notes": [f"void exchange: {cause}"]}
        report["clients"] = [_line(name, str(faults[name]) if name in faults else None) for name in clinics]
        return {"status": "void", "round": frame.round, "report": report, "receipt": {"roster": self.roster.members}}

    def _accounts(
        self, report: dict[str, Any], groups: Mapping[str, tuple[str, ...]], aggregator: Aggregator[Any, Any]
    ) -> dict[str, Any]:
        """The round has spoken of totals. Say the same of the clinics behind them, whose weights nobody knows."""
        assert aggregator.receipt is not None
        reasons: dict[str, str | None] = dict.fromkeys(self.roster.members, _SIDELINED)
        reasons |= {member: f"{name}: {_CORRUPT}" for name, group in groups.items() for member in group}
        for name in aggregator.receipt.weights:
            reasons |= dict.fromkeys(groups[name])
        for name, reason in aggregator.receipt.refusals.items():
            reasons |= dict.fromkeys(groups[name], f"the total of its {name} was set aside: {reason}")
        notes = [*report["notes"], *(note for line in report["clients"] for note in line["notes"])]
        how = "the coordinator saw only the sum of " + ("each group" if len(groups) > 1 else "the payloads")
        report = report | {
            "clients": [_line(name, reason) for name, reason in reasons.items()],
            "weighting": f"{report['weighting']}; {how}",
            "notes": notes,
            "summed": {name: list(group) for name, group in groups.items()},
        }
        weights = {name: None for name, reason in reasons.items() if reason is None}
        return {"report": report, "receipt": aggregator.receipt.for_broadcast() | {"weights": weights}}


def _total(
    name: str, group: tuple[str, ...], received: Received, aggregator: Aggregator[Any, Any]
) -> dict[str, Any] | None:
    """One group's total, as the payload of a single client; None if it is corrupt."""
    frame, total = received.frame, received.totals[name]
    if not ring.is_intact(total):
        return None
    arrays, rows = frame.arrays(total, len(group))
    losses = {name: arrays.pop((EARLY_STOPPING, name)).item() for name in SUMMED} if frame.check else {}
    with np.errstate(all="ignore"):  # bad numbers are caught by the round's checks
        payload = aggregator.from_total(Summands(arrays, frame.public))
    if frame.check:
        payload[EARLY_STOPPING] = dict(frame.check) | losses
    return payload | {"client_id": name, "round": frame.round, "n_samples": rows, "options": frame.options}


def _frame(text: str) -> Frame:
    try:
        return validated(Frame, json.loads(text), Decoder(Limits()), within="frame")
    except (json.JSONDecodeError, RecursionError):
        raise AggregationError("frame: is not JSON at most clinics; use one version everywhere") from None


def _agreed_frame(texts: list[str]) -> str:
    fix = SAME_START if any(_starts_differ(text, texts[0]) for text in set(texts)) else None
    return majority(texts, "what is summed", _contrast, fix=fix)


def _objection(text: str, agreed: str) -> str:
    return f"{_contrast(text, agreed)}; {SAME_START if _starts_differ(text, agreed) else 'send the same as the others'}"


def _described(text: str) -> dict[str, Any] | None:
    """A frame as a flat dict, for messages. None if it is malformed."""
    try:
        frame = json.loads(text)
        pieces = {f"array {one['key']}": f"{one['precision']} of shape {one['shape']}" for one in frame.pop("pieces")}
        return {**frame.pop("public"), **frame, **pieces}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _starts_differ(one: str, other: str) -> bool:
    if one == other or not ((first := _described(one)) and (second := _described(other))):
        return False
    return first != second and first | {"base_state": None} == second | {"base_state": None}


def _contrast(one: str, other: str) -> str:
    if _starts_differ(one, other):
        return "base_state: the starting weights differ"
    first, second = _described(one), _described(other)
    if not first or not second or first == second:
        return "frame: is malformed"
    # Starting weights of other shapes differ too, but the shapes say why.
    return difference(first | {"base_state": None}, second | {"base_state": None}, "and for the others")


def _line(name: str, reason: str | None) -> dict[str, Any]:
    return {"client_id": name, "accepted": reason is None, "weight": None, "reason": reason, "signals": {}, "notes": []}


def _only_abstentions(faults: Mapping[str, PayloadError]) -> bool:
    return all(isinstance(fault, _AbstainedError) for fault in faults.values())


def _listed(faults: Mapping[str, PayloadError]) -> str:
    shown = [f"{printable(name, 60)} ({reason})" for name, reason in list(faults.items())[:3]]
    return ", ".join(shown) + (f" and {len(faults) - 3} more" if len(faults) > 3 else "")
