"""The account that every round gives of itself."""

from collections import Counter
from typing import Any

from aggregators.payloads.replies import plain
from aggregators.pipeline.round import Outcome
from aggregators.pipeline.voting import Entry


def build_report(
    entries: list[Entry[Any]], combined: list[Entry[Any]], outcome: Outcome, options: dict[str, Any]
) -> dict[str, Any]:
    """One line for each of `entries`; the outcome's weights and signals follow `combined`."""
    places = {entry: place for place, entry in enumerate(combined)}
    weights = plain(outcome.weights)
    clients = []
    for entry in entries:
        place = places.get(entry)
        clients.append(
            {
                "client_id": entry.client_id,
                "accepted": entry.reason is None,
                "weight": None if weights is None else 0.0 if place is None else weights[place],
                "reason": entry.reason,
                "signals": {} if place is None else {k: plain(v[place]) for k, v in outcome.signals.items()},
                "notes": list(entry.notes),
            }
        )
    report = {"device": "cpu", "weighting": outcome.explanation, "options": options, "notes": outcome.notes}
    whole: dict[str, Any] = {"clients": clients} | plain(report | outcome.details)
    return whole


def blank_report() -> dict[str, Any]:
    """For a round that gave no account of itself."""
    return build_report([], [], Outcome({}, "unknown"), {})


def common_reasons(entries: list[Entry[Any]]) -> str:
    counts = Counter(entry.reason for entry in entries if entry.reason is not None)
    commonest = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:3]
    return " | ".join(f"{reason} ({count} of {len(entries)})" for reason, count in commonest)


def for_broadcast(report: dict[str, Any]) -> dict[str, Any]:
    """Exact weights would let a clinic work out every other's row count from its own, so they are rounded."""

    def blurred(value: Any) -> Any:
        return round(value, 2) if isinstance(value, float) else value

    def line(client: dict[str, Any]) -> dict[str, Any]:
        signals = {name: blurred(value) for name, value in client["signals"].items()}
        public = client | {"weight": blurred(client["weight"]), "signals": signals}
        # Every clinic gets every line, so leave out what says nothing.
        silent = {"signals": signals in ({}, {"size_share": public["weight"]}), "notes": not client["notes"]}
        return {name: value for name, value in public.items() if not silent.get(name)}

    return report | {"clients": [line(client) for client in report["clients"]]}
