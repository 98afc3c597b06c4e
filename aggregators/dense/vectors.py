"""Further vectors of a method: those that clients send beside their updates."""

from collections.abc import Iterable, Mapping
from typing import Any

from aggregators.dense.signals import TAKEN
from aggregators.errors import AggregationError, PayloadError, printable
from aggregators.payloads.codec import Decoder, Tensor


def declared_vectors(vectors: str | Iterable[str], signals: Iterable[str]) -> tuple[str, ...]:
    names, taken = (vectors,) if isinstance(vectors, str) else tuple(vectors), {*TAKEN, *signals}
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or name in taken:
            raise AggregationError(
                f"vectors: {printable(name, 60)!r} cannot be one; give names that no signal or payload field has, "
                "such as ('change',)"
            )
    return names


def read_vectors(raw: Mapping[Any, Any], names: Iterable[str], decoder: Decoder) -> dict[str, Tensor]:
    """They bypass the combining pass, so their values are checked at once."""
    vectors = {}
    for name in names:
        try:
            vectors[name] = decoder.screen(decoder.tensor(raw[name], name))
        except ValueError as error:
            raise PayloadError(str(error), name) from None
        if vectors[name].values.ndim != 1:
            raise PayloadError("must be a flat vector; send values.ravel(), or list a single number in signals", name)
    return vectors
