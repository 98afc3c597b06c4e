"""The leaderboard as a table and as a page."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from aggregators.errors import printable
from clients.storage import csv_text
from us130_app.contest.entries import Entry, StatedPrivacy
from us130_app.contest.ranking import RESAMPLES
from us130_app.contest.scoring import Board
from us130_app.report.sheets import render_sheet
from us130_app.report.verdicts import enumerated, named

TABLE, PAGE = "leaderboard.csv", "leaderboard.html"
#: How each file begins, which tells it from someone's own file of that name.
OPENINGS = {TABLE: rb"rank,run,(\w+),\1_low,", PAGE: rb"(?s)<!doctype html>.*<title>Leaderboard<"}


def _privacy_in_words(privacy: StatedPrivacy | None) -> str:
    if privacy is None:
        return "not stated"
    parts = ["secure sums"] if privacy.secure else []
    if privacy.epsilon is not None:
        delta = "" if privacy.delta is None else f", delta {privacy.delta:g}"
        unit = f" ({printable(privacy.unit, 80)})" if privacy.unit else ""
        parts.append(f"epsilon {privacy.epsilon:g}{delta}{unit}")
    if privacy.shared_patients:
        parts.append(f"up to {privacy.shared_patients.epsilon:g} for patients at several clinics")
    return "; ".join(parts) or "none"


def _about(entry: Entry) -> dict[str, Any]:
    privacy = entry.metrics.privacy
    return {
        "model": printable(entry.model),
        "aggregator": printable(entry.metrics.aggregator),
        **entry.metrics.cost.model_dump(),
        "privacy": _privacy_in_words(privacy),
        **{name: getattr(privacy, name, None) for name in ("secure", "epsilon", "delta")},
        "possible_leak": printable(", ".join(entry.leaks), 1000),
        "trained_on": "synthetic data" if entry.synthetic else "",
        "note": "; ".join(entry.notes),
    }


def lines(board: Board) -> list[dict[str, Any]]:
    """One for each entry that has a rank."""
    best, found, lead = next(iter(board.standings)), [], board.terms.lead.name
    for name, standing in board.standings.items():
        difference, low, high = standing.differences[best]
        figures = {
            "rank": standing.rank,
            "run": name,
            lead: standing.figures[lead],
            f"{lead}_low": standing.interval[0],
            f"{lead}_high": standing.interval[1],
            "versus_best": difference,
            "versus_best_low": low,
            "versus_best_high": high,
            "tied_with": "; ".join(standing.ties),
            **standing.figures,
        }
        found.append(figures | _about(board.entries[name]) | {"behind": "; ".join(standing.behind)})
    return found


def places(board: Board) -> dict[str, str]:
    """Each entry's rank as people read it, with "(tie)" where it is shared."""
    counts = Counter(standing.rank for standing in board.standings.values())
    return {name: f"{s.rank} (tie)" if counts[s.rank] > 1 else str(s.rank) for name, s in board.standings.items()}


def verdict(board: Board) -> str:
    first = [name for name, standing in board.standings.items() if standing.rank == 1]
    if len(board.standings) == 1:
        text = f"{first[0]} is the only entry that could be scored."
    elif len(first) > 1:
        text = f"{enumerated(first)} share first place: none is clearly better than another."
    elif ties := board.standings[first[0]].ties:
        text = f"{first[0]} is first, though not clearly better than {enumerated(ties)}."
    else:
        text = f"{first[0]} is first, and clearly better than every other scored entry."
    if board.failures:
        text += f" Not scored, and so not ranked: {named(list(board.failures), 'run')}."
    if leaking := [name for name in board.standings if board.entries[name].leaks]:
        text += f" POSSIBLE LEAK: a feature of {', '.join(leaking)} can see the future, so the score may be too good."
    return text


def about_the_test(board: Board) -> str:
    rows = board.test.cohort
    words = rows.task.words
    left_out = "".join(f" Left out {count:,} rows: {cause}." for cause, count in board.test.left_out.items())
    whose = f" of {len(np.unique(rows.patients)):,} patients" if rows.task.patient else ""
    events = f", with {rows.labels.sum():,} {words.event}s" if board.terms.is_risk else ""
    return (
        f"Every entry predicts {words.question} for the same {len(rows):,} {words.row}s{whose} in {board.source}"
        f"{events}.{left_out}"
    )


def files(board: Board, notes: list[str]) -> dict[str, str]:
    """Their texts, by name. In the table, an entry without a rank comes last, with the cause as its note."""
    ranked = lines(board)
    unranked = [{"run": name, "note": cause} for name, cause in board.failures.items()]
    table, synthetic = pd.DataFrame([*ranked, *unranked], dtype=object), board.test.cohort.synthetic
    if synthetic:
        table["tested_on"] = "synthetic data"
    page = render_sheet(
        "leaderboard.html",
        board=board,
        lines=ranked,
        places=places(board),
        verdict=verdict(board),
        about=about_the_test(board),
        notes=notes,
        resamples=RESAMPLES,
        synthetic=synthetic,
        credit=board.test.cohort.task.words.credit,
    )
    return {TABLE: csv_text(table), PAGE: page}
