"""Dense payloads in a secure sum: each clinic sends rows times tensor, and rows; their quotient is the mean."""

from collections import defaultdict
from typing import Any

import numpy as np

from aggregators.dense.combining import Parts
from aggregators.dense.families import Bundle, DensePayload, Key, in_its_structure
from aggregators.payloads.codec import Tensor, encode
from aggregators.payloads.replies import plain
from aggregators.pipeline.settings import Cap
from aggregators.pipeline.summing import NotSummableError, Summands, Summing

_ROWS = "rows"


def summing(name: str, parts: Parts, cap: Cap, further: list[str]) -> Summing:
    """`further` are the signals and vectors that clients send beside their updates."""
    rule, optimizer = parts.rule, parts.optimizer
    if not parts.by_size:
        raise NotSummableError(name, "it weighs each clinic by what that clinic alone has sent")
    if not (sums := rule.promises("works_on_sums")):
        raise NotSummableError(name, f"the rule {rule.name} needs each clinic's own update")
    if further:
        raise NotSummableError(name, f"it needs each clinic's own {further[0]}")
    if cap.max_weight < 1:
        raise NotSummableError(name, "max_weight needs each clinic's own row count", "leave that option out")
    if optimizer and (obstacle := optimizer.why_not_summable()):
        raise NotSummableError(name, *obstacle)
    return Summing("mean", grouped=sums == "groups")


def summands(payload: DensePayload, first: bool) -> Summands:
    rows, names = payload.n_samples or 1, sorted(payload.coef or ())
    controls = {Key("control_delta", name): tensor for name, tensor in (payload.control_delta or {}).items()}
    tensors = dict(sorted((payload.aligned(names) | controls).items(), key=lambda item: str(item[0])))
    factors = {key: rows for key, tensor in tensors.items() if tensor.kind == "float" and key not in controls}
    arrays = {key: t.values if key in factors else rows * t.values.astype(np.float64) for key, t in tensors.items()}
    public = {
        "tensors": [[*key, tensor.dtype, tensor.form] for key, tensor in tensors.items()],
        "coef": names,
        # The starting model comes from no rows, and the round demands that it is the same everywhere.
        "base_state": plain(in_its_structure(payload.base_state)) if payload.base_state and first else None,
    }
    single = frozenset(key for key, tensor in tensors.items() if tensor.kind == "float" and tensor.dtype != "float64")
    return Summands({_ROWS: np.array(rows), **arrays}, public, single, frozenset(controls), factors)


def from_total(total: Summands) -> dict[str, Any]:
    bundles: dict[str, Bundle] = defaultdict(dict)
    for field, name, dtype, form in total.public["tensors"]:
        mean = total.arrays[field, name] / total.arrays[_ROWS]
        # A sum cannot give the maximum of counters, so they take their rounded mean.
        bundles[field][name] = encode(
            Tensor(mean if "float" in dtype else np.rint(mean), dtype, form), for_the_wire=False
        )
    payload = {field: in_its_structure(bundle) for field, bundle in bundles.items()}
    if "coef" in payload:
        payload["coef"] = dict(zip(total.public["coef"], payload["coef"], strict=True))
    return payload | {"base_state": total.public["base_state"]}
