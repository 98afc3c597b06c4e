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

from aggregators.kernels.compiled.sizes import VECTOR_BYTES
from aggregators.kernels.networks import selection_network

#: The processor foresees only a few streams of reads, and each client is one. So memory is asked for this far ahead.
_AHEAD_BYTES = 256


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


def _prefetch(builder: Any, pointer: Any) -> None:
    """Only a hint, which does no harm past the end of an array."""
    word, anywhere = ir.IntType(32), cgutils.voidptr_t
    signature = ir.FunctionType(ir.VoidType(), [anywhere, word, word, word])
    for_reading, keep_in_cache, is_data = word(0), word(3), word(1)
    ahead = cgutils.pointer_add(builder, pointer, _AHEAD_BYTES, anywhere)
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
    builder.call(function, [ahead, for_reading, keep_in_cache, is_data])


@intrinsic(prefer_literal=True)
def apply_formula(
    typing: Any, name: Any, clients: Any, option: Any, addresses: Any, column: Any, out: Any, squares: Any
) -> Any:
    """In compiled code: write one vector of results to `out` at `column`, and add the values' squares to `squares`.

    `name`, `clients` and `option` must be constants. Here each argument is its numba type, and `write` gets its value.
    """

    def write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, results, sums = (
            context.make_array(signature.args[place])(context, builder, values[place]).data for place in (3, 5, 6)
        )
        number = context.get_data_type(out.dtype)
        vector = ir.VectorType(number, VECTOR_BYTES * 8 // out.dtype.bitwidth)

        def at_column(pointer: Any) -> Any:
            return builder.bitcast(builder.gep(pointer, [values[4]]), vector.as_pointer())

        rows = []
        for client in range(clients.literal_value):
            address = builder.load(cgutils.gep(builder, table, client))
            pointer = at_column(builder.inttoptr(address, number.as_pointer()))
            rows.append(Lanes(builder, builder.load(pointer, align=1)))
            _prefetch(builder, pointer)
        sums = builder.bitcast(sums, vector.as_pointer())
        total = reduce(add, [row * row for row in rows]) + Lanes(builder, builder.load(sums, align=1))
        builder.store(total.value, sums, align=1)
        result = _FORMULAS[name.literal_value](rows, option.literal_value)
        builder.store(builder.fptrunc(result.value, vector), at_column(results), align=1)
        return context.get_dummy_value()

    return types.void(name, clients, option, addresses, column, out, squares), write
