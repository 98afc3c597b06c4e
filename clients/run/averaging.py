"""One round of federating a torch module that a team trains by itself, in an app of its own."""

from collections.abc import Callable, Mapping
from typing import Any

import aggregators
from aggregators.dense.buffers import is_buffer
from aggregators.errors import OptionError, printable
from aggregators.pipeline.aggregator import Aggregator
from aggregators.pipeline.contract import Contract
from clients.errors import InputError, RunError
from clients.learners.choice import is_module
from clients.learners.dialect import Parameters, minus
from clients.learners.networks.modules import averageable, load_state
from clients.messages import Message, Reply


class Averaging:
    """Sends whole models where it may, and to a server optimizer the change since its last reply."""

    def __init__(self, own: Mapping[str, Aggregator[Any, Any]]) -> None:
        self._own = own
        #: By server optimizer, the global model; and those optimizers that have been sent their first.
        self._models: dict[str, Parameters] = {}
        self._begun: set[str] = set()

    def round(self, send: Callable[[str, Message], Reply], module: Any, name: str, fields: Message) -> Reply:
        if not is_module(module) or not isinstance(name, str):
            raise InputError('average takes a torch module, its rows and a name, as in average(net, len(x), "median")')
        import torch

        contract = self._contract(name, fields)
        parameters = dict(module.named_parameters(remove_duplicate=False))
        state = module.state_dict()
        # A mask of -inf is left out. A parameter that has diverged is not, so that it is refused with that cause.
        buffers = averageable(module, without=parameters)
        model = {key: value for key, value in state.items() if key in parameters or key in buffers}
        if contract is None or "state_dict" in contract.families:
            reply = send(name, fields | {"state_dict": model})
        elif name not in self._models:
            # The clinics have no common model yet to measure a change from, so this round gives them one.
            first = "fedavg" if contract.options.get("rule") == "mean" else "median"
            reply = send(first, {"n_samples": fields["n_samples"], "state_dict": model})
        else:
            reply = send(name, self._change(name, model, buffers, fields))
            self._begun.add(name)
        averaged = reply.get("state_dict", {})
        if not _fits(averaged, state, parameters):
            raise RunError(
                f"the reply of {printable(name)} has no state_dict that fits this module; use one network everywhere"
            )
        if contract and "state_dict" not in contract.families:
            self._models[name] = {key: values.copy() for key, values in averaged.items()}
        load_state(torch, module, averaged)
        return reply

    def _contract(self, name: str, fields: Message) -> Contract | None:
        """None for a team's aggregator that is unknown here, or is not dense. It is taken to want a `state_dict`."""
        if name not in self._own and name not in aggregators.names():
            return None
        if not isinstance(options := fields.get("options") or {}, Mapping):
            raise InputError('options: give a dict, such as {"trim": 1}')
        try:
            contract = (self._own.get(name) or aggregators.create(name)).contract(options)
        except OptionError as error:
            raise InputError(f"option {error.option}: {error.cause}") from None
        if not contract.dense and name not in aggregators.names():
            return None
        steps = "delta" in contract.families and contract.fields == ("base_state",)
        if not ("state_dict" in contract.families or steps) or contract.setup:
            raise InputError(f"average: {name} needs more than a network, or something else; use fedavg, or call send")
        for field in (*contract.signals, *contract.vectors):
            if field not in fields:
                raise InputError(f"average: {name} needs {field} too; write average(module, n, {name!r}, {field}=...)")
        return contract

    def _change(self, name: str, model: dict[str, Any], buffers: Parameters, fields: Message) -> Message:
        start, mine = self._models[name], aggregators.unpack(model)
        if any(key not in start or start[key].shape != values.shape for key, values in mine.items()):
            raise InputError(f"average: {name} keeps one model, and has another; join your modules in a ModuleList")
        # A server optimizer must not step what is measured and not learned, and knows only the usual names of that.
        unusual = [key for key, values in buffers.items() if values.dtype.kind == "f" and not is_buffer(key)]
        options = ({"buffers": ",".join(unusual)} if unusual else {}) | dict(fields.get("options") or {})
        first = {} if name in self._begun else {"base_state": start}
        return fields | first | {"delta": minus(mine, start), "options": options}


def _fits(averaged: Any, state: Mapping[str, Any], parameters: Mapping[str, Any]) -> bool:
    """A clinic with another network is set aside, and gets the majority's. It must not load just a part of that."""
    return (
        isinstance(averaged, dict)
        and parameters.keys() <= averaged.keys() <= state.keys()
        and all(getattr(values, "shape", ()) == state[key].shape for key, values in averaged.items())
    )
