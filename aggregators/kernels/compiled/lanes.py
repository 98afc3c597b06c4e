"""Formulas on one value of each client, written out as vector instructions for a given number of clients.

A formula is ordinary Python on `Lanes`. It runs once, at compile time, and each operation leaves an instruction
behind. So a sorting network becomes straight code without a branch, and no source file has to be generated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from aggregators.kernels.addresses import VECTOR_BYTES
from aggregators.kernels.networks import selection_network

#: The processor foresees only a few streams of reads, and each client is one. So memory is asked for this far ahead.
_AHEAD_BYTES = 512


@dataclass(frozen=True)
class Lanes:
    """A few neighbouring columns of one row, as a value in the code that is being written."""

    builder: Any
    value: Any

    def __add__(self, other: "Lanes") -> "Lanes":
        return Lanes(self.builder, self.builder.fadd(self.value, other.value))

    def __mul__(self, other: "Lanes") -> "Lanes":
        return Lanes(self.builder, self.builder.fmul(self.value, other.value))

    def __truediv__(self, number: int) -> "Lanes":
        divisor = ir.Constant(self.value.type, [float(number)] * self.value.type.count)
        return Lanes(self.builder, self.builder.fdiv(self.value, divisor))

    def __lt__(self, other: "Lanes") -> "Lanes":
        return Lanes(self.builder, self.builder.fcmp_ordered("<", self.value, other.value))

    def choose(self, if_true: "Lanes", if_false: "Lanes") -> "Lanes":
        """Like `np.where`, on the result of a comparison."""
        return Lanes(self.builder, self.builder.select(self.value, if_true.value, if_false.value))

    def as_float64(self) -> "Lanes":
        wide = ir.VectorType(ir.DoubleType(), self.value.type.count)
        return Lanes(self.builder, self.builder.fpext(self.value, wide))


def _through(network: list[tuple[int, int, bool, bool]], rows: list[Lanes]) -> list[Lanes]:
    """The compiler drops a minimum or a maximum that nothing reads, so both are always written."""
    rows = list(rows)
    for low, high, _, _ in network:
        first, second = rows[low], rows[high]
        rows[low], rows[high] = (first < second).choose(first, second), (second < first).choose(first, second)
    return rows


def _trimmed_mean(rows: list[Lanes], trim: int) -> Lanes:
    middle = _through(selection_network(len(rows), trim), rows)[trim : len(rows) - trim]
    return reduce(add, middle) / len(middle)


def _mean_around_median(rows: list[Lanes], keep: int) -> Lanes:
    count = len(rows)
    ordered = [row.as_float64() for row in _through(selection_network(count), rows)]
    twice_the_median = ordered[(count - 1) // 2] + ordered[count // 2]
    # The nearest values are a run of the sorted ones. It starts as the lowest run, and gives up its lowest value
    # for the next one above it, for as long as that one is nearer to the median.
    run = ordered[:keep]
    for place in range(count - keep):
        low, high = ordered[place], ordered[place + keep]
        run[place % keep] = (low + high < twice_the_median).choose(high, run[place % keep])
    return reduce(add, run) / keep


_FORMULAS: dict[str, Callable[[list[Lanes], int], Lanes]] = {
    "trimmed_mean": _trimmed_mean,
    "mean_around_median": _mean_around_median,
}


class _Step:
    """Writes the reads and writes of one step of a loop. `arguments` has each argument's numba type and value."""

    def __init__(self, context: Any, builder: Any, arguments: dict[str, tuple[Any, Any]]) -> None:
        self._builder, self._column = builder, arguments["column"][1]
        self._arrays = {
            name: context.make_array(kind)(context, builder, value).data
            for name, (kind, value) in arguments.items()
            if isinstance(kind, types.Array)
        }
        dtype = arguments["out"][0].dtype
        self._number = context.get_data_type(dtype)
        self._vector = ir.VectorType(self._number, VECTOR_BYTES * 8 // dtype.bitwidth)

    def _at(self, numbers: Any, place: Any) -> Any:
        return self._builder.bitcast(self._builder.gep(numbers, [place]), self._vector.as_pointer())

    def _load(self, pointer: Any) -> Lanes:
        return Lanes(self._builder, self._builder.load(pointer, align=1))

    def _item(self, array: str, place: int) -> Any:
        return self._builder.load(cgutils.gep(self._builder, self._arrays[array], place))

    def _prefetch(self, pointer: Any) -> None:
        """Only a hint, which does no harm past the end of an array."""
        word, anywhere = ir.IntType(32), cgutils.voidptr_t
        signature = ir.FunctionType(ir.VoidType(), [anywhere, word, word, word])
        function = self._builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        ahead = cgutils.pointer_add(self._builder, pointer, _AHEAD_BYTES, anywhere)
        for_reading, keep_in_cache, is_data = word(0), word(3), word(1)
        self._builder.call(function, [ahead, for_reading, keep_in_cache, is_data])

    def rows(self, clients: int) -> list[Lanes]:
        """Each client's values at the column. Their squares are added to `squares`."""
        rows = []
        for client in range(clients):
            numbers = self._builder.inttoptr(self._item("addresses", client), self._number.as_pointer())
            rows.append(self._load(self._at(numbers, self._column)))
            self._prefetch(self._at(numbers, self._column))
        squares = self._at(self._arrays["squares"], cgutils.intp_t(0))
        self._builder.store((reduce(add, [row * row for row in rows]) + self._load(squares)).value, squares, align=1)
        return rows

    def weight(self, client: int) -> Lanes:
        """The client's weight in every lane."""
        empty, first = self._vector(None), ir.IntType(32)(0)
        one = self._builder.insert_element(empty, self._item("weights", client), first)
        always_the_first = ir.VectorType(ir.IntType(32), self._vector.count)(None)
        return Lanes(self._builder, self._builder.shuffle_vector(one, empty, always_the_first))

    def out(self) -> Lanes:
        return self._load(self._at(self._arrays["out"], self._column))

    def store(self, result: Lanes) -> None:
        narrowed = self._builder.fptrunc(result.value, self._vector)
        self._builder.store(narrowed, self._at(self._arrays["out"], self._column), align=1)


def _instructions(write: Callable[[_Step], None], **kinds: Any) -> Any:
    """What numba wants from an intrinsic: its signature, and a function that writes its code."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        write(_Step(context, builder, dict(zip(kinds, zip(signature.args, values, strict=True), strict=True))))
        return context.get_dummy_value()

    return types.void(*kinds.values()), generate


# Compiled code calls the next two, with constants for `name`, `clients` and `option`.


@intrinsic(prefer_literal=True)
def apply_formula(
    typing: Any, name: Any, option: Any, clients: Any, addresses: Any, column: Any, out: Any, squares: Any
) -> Any:
    """Set one vector of `out` to the formula's result."""

    def write(step: _Step) -> None:
        step.store(_FORMULAS[name.literal_value](step.rows(clients.literal_value), option.literal_value))

    return _instructions(
        write, name=name, option=option, clients=clients, addresses=addresses, column=column, out=out, squares=squares
    )


@intrinsic(prefer_literal=True)
def add_weighted(typing: Any, weights: Any, clients: Any, addresses: Any, column: Any, out: Any, squares: Any) -> Any:
    """Add the clients' weighted sum to one vector of `out`."""

    def write(step: _Step) -> None:
        terms = [step.weight(client) * row for client, row in enumerate(step.rows(clients.literal_value))]
        step.store(step.out() + reduce(add, terms))

    return _instructions(
        write, weights=weights, clients=clients, addresses=addresses, column=column, out=out, squares=squares
    )
