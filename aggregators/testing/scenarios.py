"""Honest runs for every kind of payload, and the way to find one that an aggregator takes."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from aggregators.dense.families import DensePayload
from aggregators.errors import AggregationError
from aggregators.kernels import scores
from aggregators.kernels.boosting import SCALE
from aggregators.payloads.codec import Decoder
from aggregators.payloads.fields import validated
from aggregators.payloads.limits import Limits
from aggregators.payloads.packing import pack
from aggregators.registry import as_aggregator

Payloads = list[dict[str, Any]]
#: Gives one client's fields, from its random numbers and the replies so far.
Writer = Callable[[np.random.Generator, int, list[Any]], dict[str, Any]]

#: Krum with f = 2 and Bulyan with f = 1 need 7 clients, and a check takes one away.
CLIENTS = 8
ROUNDS = 4


def _numbers(random: np.random.Generator, *shape: int) -> Any:
    return random.normal(1, 0.3, shape).round(2).tolist()


def _network(random: np.random.Generator) -> dict[str, Any]:
    weight = np.array(_numbers(random, 2, 2), np.float32)
    return {
        "weight": pack(weight),
        "bias": _numbers(random, 2),
        "num_batches_tracked": int(random.integers(9)),
    }


def _update(field: str, *also: str) -> Writer:
    def write(random: np.random.Generator, rows: int, replies: list[Any]) -> dict[str, Any]:
        fields = {name: {"weight": _numbers(random, 2, 2), "bias": _numbers(random, 2)} for name in (field, *also)}
        return fields if replies else fields | {"base_state": {"weight": [[0.0, 1.0], [2.0, 3.0]], "bias": [0.5, 0.5]}}

    return write


def _clusters(random: np.random.Generator, rows: int, replies: list[Any]) -> dict[str, Any]:
    groups = [{"count": 30, "mean": _numbers(random, 2)} for _ in range(2)]
    cells = [
        group | {"cluster": i, "rate": round(random.uniform(0.1, 0.3), 2), "variance": 1.0}
        for i, group in enumerate(groups)
    ]
    stages: list[dict[str, Any]] = [
        {"n_features": 2, "prototypes": groups},
        {"n_features": 2, "cells": cells},
    ]
    return stages[len(replies)] if len(replies) < 2 else {"vector": _numbers(random, 3)}


def _forest(random: np.random.Generator, rows: int, replies: list[Any]) -> dict[str, Any]:
    tree = {"left": [1, -1, 3, -1, -1], "right": [2, -1, 4, -1, -1], "feature": [0, -2, 1, -2, -2]}
    values = {"threshold": _numbers(random, 5), "probability": random.random(5).round(2).tolist()}
    return {"n_features": 2, "trees": [tree | values]}


def _newton(random: np.random.Generator, rows: int, replies: list[Any]) -> dict[str, Any]:
    features = random.normal(size=(rows, 2))
    return {
        "gradient": _numbers(random, 2),
        "hessian": (features.T @ features / 4).tolist(),
        "loss": rows / (2 + len(replies)),
    }


def _candidates(random: np.random.Generator, rows: int, replies: list[Any]) -> dict[str, Any]:
    def sums() -> dict[str, float]:
        return dict(zip(("g_left", "h_left", "g_right", "h_right"), np.abs(_numbers(random, 4)).tolist(), strict=True))

    return {"candidates": {"age:3": sums(), "visits:1": sums()}}


def _histograms(random: np.random.Generator, rows: int, replies: list[Any]) -> dict[str, Any]:
    if not replies:
        return {"bins": [4, 4], "categorical": [0, 1], "positives": rows // 2}
    own = np.random.default_rng(rows)  # a client's rows are the same in every round
    binned = own.integers(4, size=(2, rows))
    sums = np.column_stack([np.where(own.random(rows) < binned.sum(axis=0) / 6, -2, 2), np.ones(rows)]) * SCALE // 4
    nodes = np.zeros(rows, int)
    for reply in replies:
        for split in reply["splits"]:
            here = nodes == split["node"]
            nodes[here] = 2 * split["node"] + 2 - np.isin(binned[split["feature"], here], split["left_bins"])
        nodes *= not reply["tree_done"]
    request = replies[-1]["request"]
    cells = [
        [(nodes == node) & (binned[f] == b) for f in request["features"] for b in range(4)] for node in request["nodes"]
    ]
    return {"histograms": [[[*sums[cell].sum(axis=0).tolist(), int(cell.sum())] for cell in node] for node in cells]}


def _scores(random: np.random.Generator, rows: int, replies: list[Any]) -> dict[str, Any]:
    labels = np.arange(rows) % 3 == 0
    positives, negatives = scores.histograms(random.normal(labels - 1.0), labels)
    return {"positives": pack(positives), "negatives": pack(negatives)}


def _groups(random: np.random.Generator, rows: int, replies: list[Any]) -> dict[str, Any]:
    sums = {"true_positives": 9, "false_positives": 7, "probability_sum": rows / 3, "squared_error": rows / 5}
    return {"groups": {"all": _scores(random, rows, replies) | sums}}


def _with_signals(write: Writer, names: Iterable[str]) -> Writer:
    """A loss is above 0 and an OUI is below 1, so values between the two suit most signals."""

    def write_more(random: np.random.Generator, rows: int, replies: list[Any]) -> dict[str, Any]:
        return write(random, rows, replies) | {name: round(random.uniform(0.3, 0.7), 2) for name in names}

    return write_more


def _with_vectors(write: Writer, names: Collection[str]) -> Writer:
    """Most vectors of a method have one number for each parameter, so these are as long as the model."""

    def write_more(random: np.random.Generator, rows: int, replies: list[Any]) -> dict[str, Any]:
        fields = write(random, rows, replies)
        model = validated(DensePayload, fields, Decoder(Limits())).aligned(list(fields.get("coef", ())))
        width = sum(tensor.values.size for tensor in model.values() if tensor.kind == "float")
        return fields | {name: _numbers(random, width) for name in names}

    return write_more if names else write


WRITERS: dict[str, Writer] = {
    "vector": lambda random, *_: {"vector": _numbers(random, 3)},
    "parameters": lambda random, *_: {"parameters": _numbers(random, 3)},
    "coef": lambda random, *_: {
        "coef": {"age": _numbers(random), "visits": _numbers(random)},
        "intercept": _numbers(random),
    },
    "weights": lambda random, *_: {"weights": _numbers(random, 3), "bias": _numbers(random)},
    "state_dict": lambda random, *_: {"state_dict": _network(random)},
    "delta": _update("delta"),
    "gradient": _update("gradient"),
    "delta with control": _update("delta", "control_delta"),
    "state_dict with oui": _with_signals(lambda random, *_: {"state_dict": _network(random)}, ["oui"]),
    "sums": lambda random, rows, _: {"sums": {"rows": rows, "values": _numbers(random, 3)}},
    "prototypes and cells": _clusters,
    "trees": _forest,
    "predictions": lambda random, *_: {"predictions": random.random(3).round(2).tolist()},
    "candidates": _candidates,
    "gradient with hessian": _newton,
    "histograms": _histograms,
    "scores": _scores,
    "groups": _groups,
    "plan": lambda random, *_: {
        "plan": {"model": "logistic"},
        "exchanges": 5,
        "nonce": str(random.integers(10**9)),
    },
}


def writer_for(kind: str, aggregator: Any) -> Writer:
    """The writer of a kind of payload, with the signals and vectors that the aggregator's contract asks for."""
    contract = as_aggregator(aggregator).contract({})
    return _with_vectors(_with_signals(WRITERS[kind], contract.signals), contract.vectors)


def payloads_for(write: Writer, replies: list[Any]) -> Payloads:
    """The honest clients' payloads for the round after these replies."""
    number = len(replies) + 1
    return [
        {"client_id": f"clinic-{place}", "round": number, "n_samples": (rows := 100 + 20 * place)}
        | write(np.random.default_rng([number, place]), rows, replies)
        for place in range(CLIENTS)
    ]


def honest_runs(
    factory: Callable[[], Any], refusals: dict[str, Exception] | None = None
) -> Iterator[tuple[str, list[Payloads]]]:
    """Each kind of payload that the aggregator takes, with a run's payloads round by round.

    `refusals` gets what the other kinds raised.
    """
    taken = set()
    for kind in WRITERS:
        if kind.partition(" with ")[0] in taken:  # it would only ignore the further fields
            continue
        aggregator = factory()
        write = writer_for(kind, aggregator)
        replies: list[Any] = []
        rounds: list[Payloads] = []
        try:
            for _ in range(ROUNDS):
                rounds.append(payloads_for(write, replies))
                replies.append(aggregator.aggregate(copy.deepcopy(rounds[-1]), CLIENTS, None))
                if isinstance(replies[-1], dict) and replies[-1].get("status") == "failed":
                    raise AggregationError(replies[-1].get("error"))
        except Exception as error:  # a stranger's aggregator may refuse a kind in any way
            if refusals is not None:
                refusals[kind] = error
            continue
        taken.add(kind)
        yield kind, rounds
