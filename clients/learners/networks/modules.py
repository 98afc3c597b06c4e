"""Making, copying and calling a team's torch module."""

import copy
import random
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any

import numpy as np

from aggregators import unpack
from aggregators.errors import PayloadError, located, printable
from aggregators.kernels.devices import Array
from aggregators.payloads.limits import Limits
from clients.errors import InputError
from clients.learners.dialect import Parameters
from clients.learners.trial import trial_rows
from clients.tasks.cohort import Cohort
from clients.tasks.features import Category, Number
from clients.tasks.task import Task

_TORCH = threading.Lock()
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


@contextmanager
def seeded(seed: int) -> Iterator[Any]:
    """Gives torch, seeded and on one thread.

    Its random numbers and thread count are global, and simulated clinics share one process. So the
    clinics take turns, and each puts both back as it found them.
    """
    with _TORCH:
        try:
            import torch
        except ModuleNotFoundError:
            raise InputError(
                "a neural network needs torch 2.5 or newer; install it, or on an Intel Mac choose another model"
            ) from None

        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                yield torch
        finally:
            torch.set_num_threads(threads)


@contextmanager
def _all_seeded(seed: int) -> Iterator[None]:
    """A factory may also draw from numpy's global generator, or from Python's."""
    with seeded(seed):
        numpys, pythons = np.random.get_state(), random.getstate()  # noqa: NPY002
        np.random.seed(seed)  # noqa: NPY002
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpys)  # noqa: NPY002
            random.setstate(pythons)


def _required(function: Callable[..., Any]) -> list[str]:
    """The names of its positional arguments that have no default."""
    try:
        arguments = signature(function).parameters.values()
    except ValueError:  # as for the forward of a traced module, which is compiled
        return []
    return [one.name for one in arguments if one.kind in _BY_POSITION and one.default is Parameter.empty]


@dataclass(frozen=True)
class Inputs:
    """What a module's `forward` is given: the design matrix; or, if it takes two arguments, numbers and categories."""

    task: Task
    indexed: bool

    @classmethod
    def of(cls, module: Any, task: Task) -> "Inputs":
        return cls(task, indexed=len(_required(module.forward)) == 2)

    @property
    def levels(self) -> list[int]:
        """For each category, how many levels it has."""
        return [len(feature.levels) for feature in self.task.features if isinstance(feature, Category)]

    @property
    def n_inputs(self) -> int:
        """The columns of the first argument."""
        return len(self.task.features) - len(self.levels) if self.indexed else len(self.task.column_names)

    def matrix(self, cohort: Cohort) -> Array:
        """Both arguments side by side, so that a batch is one selection of rows."""
        if not self.indexed:
            return cohort.design()
        columns = list(zip(self.task.features, cohort.values.T, strict=True))
        numbers = [feature.scaled(values) for feature, values in columns if isinstance(feature, Number)]
        categories = [values for feature, values in columns if isinstance(feature, Category)]
        return np.stack(numbers + categories, axis=1).astype(np.float32)

    def arguments(self, rows: Any) -> tuple[Any, ...]:
        """For `forward`, from a tensor of rows of `matrix`."""
        if not self.indexed:
            return (rows,)
        return rows[:, : self.n_inputs].contiguous(), rows[:, self.n_inputs :].long()

    def call(self, torch: Any, module: Any, cohort: Cohort) -> Any:
        return module(*self.arguments(torch.from_numpy(self.matrix(cohort))))

    def __str__(self) -> str:
        if self.indexed:
            return f"{self.n_inputs} numbers and {len(self.levels)} categories"
        return f"{self.n_inputs} columns"


def made_by(factory: Any, task: Task, seed: int) -> Any:
    """What `factory()`, `factory(n_inputs)` or `factory(n_inputs, levels)` returns, whichever it asks for."""
    name, required = printable(getattr(factory, "__name__", "the factory")), _required(factory)
    inputs = Inputs(task, indexed="levels" in required)
    # An argument with a default may mean anything, such as a layer's width. It is left alone unless it has our name.
    named: dict[str, Any] = {"levels": inputs.levels} if inputs.indexed else {}
    positional = []
    if "n_inputs" in signature(factory).parameters:
        named["n_inputs"] = inputs.n_inputs
    elif required and required[0] != "levels":
        positional.append(inputs.n_inputs)
    try:
        signature(factory).bind(*positional, **named)
    except TypeError as error:
        raise InputError(
            f"{name} is called as {name}(n_inputs), or as {name}(n_inputs, levels) for embeddings ({error}); "
            "give its other arguments defaults"
        ) from None
    try:
        with _all_seeded(seed):
            made = factory(*positional, **named)
    except Exception as error:  # a team's code may raise anything
        raise InputError(f"making {name} for rows of {inputs} raised {located(error)}; correct that") from error
    if hasattr(made, "forward") and (positional or named) and Inputs.of(made, task) != inputs:
        raise InputError(
            f"{name} and its forward disagree on categories; write both {name}(n_inputs, levels) and "
            f"forward(self, numbers, categories), or both {name}(n_inputs) and forward(self, rows)"
        )
    return made


def one_logit_a_row(output: Any, rows: int) -> Any:
    if not hasattr(output, "numel"):
        raise InputError(f"the module returns a {type(output).__name__}; return one tensor, with one logit a row")
    if output.shape == (rows, 2):
        return output[:, 1] - output[:, 0]
    if output.numel() != rows:
        raise InputError("the module must return one logit a row (or two, one a class)")
    return output.reshape(-1)


def copied(torch: Any, module: Any) -> Any:
    """A deep copy.

    The old `weight_norm`, `spectral_norm` and pruning keep a computed weight on the layer, which torch
    refuses to copy. They compute it again in every forward pass, so the copy only needs its values.
    """
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if torch.is_tensor(value) and not value.is_leaf
    }
    try:
        return copy.deepcopy(module, computed)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"each clinic needs a copy of the module, but copy.deepcopy fails ({printable(error)}); "
            "keep no open file, lock or undetached result in its attributes"
        ) from error


def trained_on_the_gpu(module: Any, seed: int, train: Callable[[Any, Any], None]) -> Any:
    """A copy of the module after `train(torch, copy)` on the GPU, back on the host. So a failure loses nothing."""
    with seeded(seed) as torch, torch.random.fork_rng([torch.cuda.current_device()], device_type="cuda"):
        torch.cuda.manual_seed(seed)  # dropout on a GPU draws from the GPU's own generator
        twin = _moved(torch, copied(torch, module), "cuda")
        train(torch, twin)
        return _moved(torch, twin, "cpu")


def _moved(torch: Any, module: Any, device: str) -> Any:
    """torch moves only parameters and buffers. But a team's layer may keep a tensor as a plain attribute too."""
    module.zero_grad()
    for layer in module.modules():
        for name, value in list(vars(layer).items()):
            if torch.is_tensor(value):
                setattr(layer, name, value.detach().to(device))
    return module.to(device)


def trial_output(torch: Any, module: Any, task: Task) -> Any:
    inputs = Inputs.of(module, task)
    try:
        return inputs.call(torch, module.eval(), trial_rows(task))
    except Exception as error:  # a team's forward() may raise anything
        given = "one float32 matrix, whose width a factory Net(n_inputs) is told"
        if inputs.indexed:
            given = "float32 numbers and int64 indices, whose sizes a factory Net(n_inputs, levels) is told"
        raise InputError(
            f"the module cannot take rows of {inputs} ({located(error)}); its forward() gets {given}"
        ) from error


def working_copy(torch: Any, template: Any, task: Task) -> Any:
    module = copied(torch, template).cpu().float()
    if any(map(torch.nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        trial_output(torch, module, task)  # a lazy layer makes its weights when it first sees rows
    return module


def averageable(module: Any, without: Container[str] = ()) -> Parameters:
    """The entries of the `state_dict` that an aggregator takes: real numbers, finite and not huge."""
    entries, bound = {}, Limits().max_magnitude
    for name, value in module.state_dict().items():
        if name in without:
            continue
        with suppress(PayloadError):
            values = unpack({name: value})[name]
            if (np.abs(values.astype(float)) <= bound).all():
                entries[name] = values
    return entries


def load_state(torch: Any, module: Any, state: Parameters) -> Any:
    # Not strict, because a team's module may have entries that are never sent.
    module.load_state_dict({name: torch.tensor(values) for name, values in state.items()}, strict=False)
    return module
