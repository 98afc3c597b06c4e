"""The record of all that a clinic hands to the SDK: a line for each payload and each upload.

The platform stores the record too. So a line describes the bytes that left, and holds nothing of their content.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from aggregators.errors import printable
from aggregators.payloads.masked import MASKED
from aggregators.sdk import FLNetSerializer
from clients.run.exchange import Exchange
from clients.stage import EVALUATION
from clients.storage import write_csv
from us130_app.report.verdicts import counted

RECORD_FILE = "record.csv"
_FORMAT_VERSION = 1
CLEAR = "in the clear"
_NOT_SUMMED = ("greeting", "abstention")
#: The SDK writes the run's last reply there, while or after the record is written.
_SDK_FILES = ("aggregated.csv",)


@dataclass
class Line:
    #: A payload, the coordinator's reply, or one of the uploads: a file, an output, the model, a metric or a message.
    kind: str
    what: str
    bytes: int
    sha256: str
    form: str = CLEAR
    exchange: int | None = None
    #: How many clinics' payloads were added up with this one, itself included.
    clinics: int | None = None
    #: Under `epsilon`, the share of its patients' budget that it spent.
    budget_share: float | None = None


class Outbox:
    """One clinic's record of one training or prediction."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self._exchange: Exchange | None = None

    def note(self, kind: str, what: str, content: str | bytes, **more: Any) -> Line:
        raw = content.encode(errors="replace") if isinstance(content, str) else content
        self.lines.append(Line(kind, printable(what, 300), len(raw), hashlib.sha256(raw).hexdigest(), **more))
        return self.lines[-1]

    def watch(self, exchange: Exchange) -> None:
        """From now on, the exchange reaches the SDK only through this record."""
        self._exchange, exchange.communicator = exchange, _Watched(exchange.communicator, self._pass_on)
        on_reply = exchange.on_reply

        def answered(reply: dict[str, Any]) -> None:
            line = next(line for line in reversed(self.lines) if line.kind == "payload")
            line.what = line.what or printable(reply["aggregator"], 100)
            if line.clinics is None and line.what not in _NOT_SUMMED and reply["status"] == "ok":
                line.clinics = len((reply.get("receipt") or {}).get("weights", ()))
            on_reply(reply)

        exchange.on_reply = answered

    def _pass_on(self, send: Callable[..., Any], payload: dict[str, Any], name: str, **address: Any) -> Any:
        exchange = self._exchange
        assert exchange is not None
        number, masked = exchange.used, MASKED in payload
        purpose, share = exchange.record.charges.get(number, ("", None))
        what = "greeting" if "nonce" in payload else purpose
        what = "abstention" if payload.get("abstain") else what
        form = " and ".join(["noised"] * bool(share) + ["masked"] * masked) or CLEAR
        line = self.note("payload", what, _on_the_wire(payload), form=form, exchange=number, budget_share=share)
        if masked:
            assert exchange.roster is not None
            frame = json.loads(payload["frame"])
            totals = (frame.get("summed") or exchange.roster.groups(frame["grouped"])).values()
            line.clinics = next((len(group) for group in totals if exchange.client_id in group), 0)
        package = send(payload, name, **address)
        reply = getattr(package, "data", None)
        # A message that stops the run gets no reply.
        if exchange.client_id == exchange.coordinator_id and isinstance(reply, dict) and "status" in reply:
            self.note("reply", str(reply.get("aggregator")), _on_the_wire(reply), exchange=number)
        return package

    def note_files(self, folder: Path) -> None:
        """The platform stores every file of the output folder, whoever wrote it."""
        for file in sorted(folder.rglob("*")):
            if file.is_file() and (name := file.relative_to(folder).as_posix()) not in (RECORD_FILE, *_SDK_FILES):
                self.note("file", name, file.read_bytes())

    def summary(self) -> list[str]:
        """For the output `report`, which is itself recorded afterwards."""
        payloads = [line for line in self.lines if line.kind == "payload"]
        of_rows = [line for line in payloads if line.what not in _NOT_SUMMED]
        kinds = Counter(line.kind for line in self.lines)
        lines = [f"What left this clinic, line by line with sizes and hashes, is in {RECORD_FILE}."]
        if payloads:
            forms = [f"{count} {form}" for form, count in Counter(line.form for line in of_rows).items()]
            forms.append(f"{len(payloads) - len(of_rows)} greetings or abstentions")
            size = sum(line.bytes for line in payloads) / 1e3
            lines.append(
                f"To the coordinator: {counted(len(payloads), 'payload')}, {size:,.0f} kB; {', '.join(forms)}."
            )
        if sums := [line.clinics for line in of_rows if line.clinics and "masked" in line.form]:
            lines.append(f"Each masked payload could be read only in a total of at least {min(sums)} clinics.")
        if any(line.budget_share for line in payloads):
            held_out = sum(line.budget_share or 0 for line in payloads if line.what == EVALUATION)
            training = sum(line.budget_share or 0 for line in payloads if line.what != EVALUATION)
            lines.append(
                f"Privacy budget spent: {training:.0%} of the training patients', {held_out:.0%} of the held-out."
            )
        if kinds["reply"]:
            lines.append(f"As the coordinator, to all clinics: a reply in {counted(kinds['reply'], 'exchange')}.")
        uploads = [counted(kinds[kind], kind) for kind in ("file", "model", "metric", "message") if kinds[kind]]
        return [*lines, f"To the platform: {', '.join([*uploads, 'this report'])} and the record."]

    def write(self, folder: Path) -> None:
        purposes = self._exchange.record.purposes if self._exchange else {}
        rows = []
        for line in self.lines:
            purpose = purposes.get(line.exchange or 0) if line.kind == "payload" else None
            what = line.what if purpose in (None, line.what) else f"{purpose}: {line.what}"
            rows.append({"format_version": _FORMAT_VERSION, **asdict(line), "what": what or "not answered"})
        columns = ["format_version", "kind", "exchange", "what", "form", "clinics", "bytes", "sha256", "budget_share"]
        write_csv(
            folder / RECORD_FILE, pd.DataFrame(rows, columns=columns).astype({"exchange": "Int64", "clinics": "Int64"})
        )


class _Watched:
    """The SDK's communicator. It has only the methods that are listed here, so nothing can be sent past the record."""

    def __init__(self, communicator: Any, pass_on: Callable[..., Any]) -> None:
        self._communicator, self._pass_on = communicator, pass_on

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._communicator, name)
        if name in ("aggregate", "send_data_to_aggregator"):
            return lambda *message, **address: self._pass_on(method, *message, **address)
        if name in ("await_data_from_aggregator", "publish_result"):  # the latter stays inside the coordinator
            return method
        raise AttributeError(name)


def _on_the_wire(message: Any) -> str:
    return json.dumps(FLNetSerializer().serialize(message))
