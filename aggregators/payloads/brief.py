"""The brief form in which a reply travels to many clinics, and back into the reply that it stands for.

A reply has a line for every clinic, and every clinic gets it, so those lines grow by the square of their number.
Most say the same but for the id. So each distinct one is sent once, and the ids only in the handshake's reply.
The SDK also copies a reply value by value for each clinic, so all but the tensors travel as one text.
"""

import json
from collections.abc import Sequence
from typing import Any

from aggregators.errors import PayloadError
from aggregators.payloads.codec import is_array, is_packed

#: The field that holds the text. It is no identifier, so no team's reply has it by chance.
BRIEF = "brief reply"
#: A clinic's greeting names the version that it reads.
VERSION = 1
#: Fewer clinics gain little, so their replies stay readable in the platform's logs.
FEWEST_CLINICS = 16
#: The platform hands the last reply to `save_model` as it was sent, so these stay fields of their own.
_ENVELOPE = ("status", "round", "communication_id", "aggregator")


def listed(lines: list[dict[str, Any]]) -> list[str]:
    """The ids that brief replies refer to by place: those in the report of the run's handshake."""
    return sorted({str(line.get("client_id")) for line in lines})


def shortened(reply: dict[str, Any], ids: Sequence[str], with_ids: bool = False) -> dict[str, Any]:
    """The brief form. A reply without weights, or about an unlisted clinic, or about one twice, stays as it is."""
    report, receipt = dict(reply["report"]), dict(reply.get("receipt", {}))
    sent = report.pop("clients")
    lines = {line["client_id"]: line for line in sent if isinstance(line.get("client_id"), str)}
    weights = receipt.pop("weights", None)
    if weights is None or len(lines) < len(sent) or not {*lines, *weights} <= set(ids):
        return reply
    kinds: dict[str, int] = {}
    places = []
    for name in ids:
        account = {"line": lines[name] | {"client_id": None}} if name in lines else {}
        account |= {"weight": weights[name]} if name in weights else {}
        try:
            places.append(kinds.setdefault(json.dumps(account), len(kinds)))
        except TypeError:  # a team's aggregator has put an array into a line
            return reply
    fields = reply | {"report": report, "receipt": receipt}
    apart = {name: fields.pop(name) for name in reply if name in _ENVELOPE or _holds_a_tensor(fields[name])}
    parts = [fields, [json.loads(kind) for kind in kinds], places, *([list(ids)] if with_ids else [])]
    return apart | {BRIEF: json.dumps(parts, separators=(",", ":"))}


def restored(reply: Any, ids: Sequence[str]) -> Any:
    """Undoes `shortened`, but for the order of the report's lines, which is now that of the ids.

    >>> lines = [{"client_id": name, "reason": None} for name in "ab"]
    >>> reply = {"report": {"clients": lines}, "receipt": {"weights": {"a": 0.5, "b": 0.5}}}
    >>> list(shortened(reply, "ab")), restored(shortened(reply, "ab"), "ab") == reply
    (['brief reply'], True)
    """
    if not isinstance(reply, dict) or BRIEF not in reply:
        return reply
    try:
        fields, kinds, places, *sent_ids = json.loads(reply[BRIEF])
        ids = sent_ids[0] if sent_ids else ids
        fields |= {name: value for name, value in reply.items() if name != BRIEF}
        accounts = [(name, kinds[place]) for name, place in zip(ids, places, strict=True)]
        lines = [account["line"] | {"client_id": name} for name, account in accounts if "line" in account]
        weights = {name: account["weight"] for name, account in accounts if "weight" in account}
        return fields | {
            "report": fields["report"] | {"clients": lines},
            "receipt": fields["receipt"] | {"weights": weights},
        }
    except (ValueError, TypeError, LookupError, RecursionError):
        raise PayloadError("is malformed, or is for other clinics than the handshake's", BRIEF) from None


def _holds_a_tensor(value: Any) -> bool:
    if is_packed(value) or is_array(value):
        return True
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(map(_holds_a_tensor, items))
