"""Writing an update in whichever dense family an aggregator takes, and reading the global model from its reply."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from aggregators.dense.families import FAMILIES, DensePayload, Key
from aggregators.errors import PayloadError
from aggregators.kernels.devices import Array
from aggregators.payloads.codec import Decoder
from aggregators.payloads.limits import Limits
from clients.messages import Message, Reply, Send, checked

Parameters = dict[str, Array]


def minus(first: Parameters, second: Parameters) -> Parameters:
    """Bool buffers have no difference, and travel as they are."""
    return {name: v if v.dtype == bool else np.asarray(v - second[name]) for name, v in first.items()}


def plus(first: Parameters, second: Parameters) -> Parameters:
    return {name: second[name] if v.dtype == bool else np.asarray(v + second.get(name, 0)) for name, v in first.items()}


class Dialect:
    """A mod. Learners and the mods before this one deal in updates, under the name `delta` or `gradient`."""

    def __init__(self, family: str, current: Callable[[], Parameters], column_names: list[str]) -> None:
        """`current` gives the global model that the round starts from."""
        self.family, self._current, self._column_names = family, current, column_names

    def __call__(self, message: Message, send: Send) -> Reply:
        if self.family in ("delta", "gradient"):
            return send(message)
        others = {name: value for name, value in message.items() if name != "delta"}
        return send(others | self._whole(plus(self._current(), message["delta"])))

    def column_order(self) -> list[str]:
        """The float tensors, in the order in which a rule sees them side by side."""
        names = [name for name, values in self._current().items() if values.dtype.kind == "f"]
        return names if self.family == "vector" else sorted(names, key=lambda name: str(Key(self.family, name)))

    def _whole(self, model: Parameters) -> Message:
        if self.family == "coef":
            if not all(np.isfinite(values).all() for values in model.values()):
                # JSON has no NaN, but a packed array has. So a model that has diverged is sent, and set aside.
                return {"coef": dict.fromkeys(self._column_names, 0.0), "intercept": np.array(np.nan)}
            coef = dict(zip(self._column_names, model["weights"].tolist(), strict=True))
            return {"coef": coef, "intercept": float(model["bias"])}
        if self.family == "weights":
            return dict(model)
        if self.family == "vector":
            return {"vector": np.concatenate([values.ravel() for values in model.values()], dtype=float)}
        return {self.family: model}

    def global_model(self, reply: Mapping[str, Any], server_steps: bool) -> Parameters:
        """An aggregator with a server optimizer sends the model. Any other answers in the family that it was sent."""
        family, model = "state_dict" if server_steps else self.family, self._current()
        tensors = self.tensors(reply, family, list(model))
        return plus(model, tensors) if family == "delta" else tensors

    def tensors(self, reply: Mapping[str, Any], family: str, names: list[str]) -> Parameters:
        """The model's tensors of these `names`, from a reply in `family`, checked like a payload."""
        model = self._current()
        found = checked(DensePayload, {field: reply.get(field) for field in FAMILIES[family]})
        found.screen(Decoder(Limits()))
        tensors = {key.name or key.field: tensor.values for key, tensor in found.tensors.items()}
        if found.coef and "intercept" in tensors:
            weights = np.array([found.coef[name] for name in self._column_names if name in found.coef])
            tensors = {"weights": weights, "bias": tensors["intercept"]}
        sizes = [model[name].size for name in names]
        if "vector" in tensors and tensors["vector"].shape == (sum(sizes),):
            pieces = np.split(tensors["vector"], np.cumsum(sizes)[:-1])
            tensors = {name: piece.reshape(model[name].shape) for name, piece in zip(names, pieces, strict=True)}
        if {name: values.shape for name, values in tensors.items()} != {name: model[name].shape for name in names}:
            raise PayloadError("is missing, or does not have this model's tensors and shapes", family)
        return {name: tensors[name].astype(model[name].dtype) for name in names}
