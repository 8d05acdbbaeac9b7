"""Sums over many tasks. Each writes a row of partial sums, and those are added in a fixed order."""

import operator
from collections.abc import Callable

from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import Launch, Scratch, kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import across_lanes, lanes_below, splat
from cudacnn.kernels.cpu.jit.values import Int, Value, Variable, lanes, where
from cudacnn.kernels.cpu.lowering import TASK_ELEMENTS, Chunks, workspace
from cudacnn.kernels.tensor import Tensor

COLUMNS = 256  # the fewest in a task, and a multiple of any vector's lanes


class PartialSums:
    """`partials` has room for `rows` copies of `total`. With only one, it may be `total` itself."""

    def __init__(self, total: Tensor, rows: int, accumulate: bool = False) -> None:
        self._total, self._rows, self._accumulate = total, rows, accumulate
        self.partials = workspace(rows * total.size) if rows > 1 or accumulate else total

    def launches(self) -> list[Launch]:
        if self.partials is self._total:
            return []
        columns = Chunks.evenly(
            self._total.size, max(TASK_ELEMENTS // self._rows, COLUMNS), COLUMNS
        )
        arguments = self.partials, self._rows, columns, self._total, self._accumulate
        return [_add_rows(columns.tasks, *arguments)]


def sum_in_float64(start: Pointer, count: Int, stride: Int) -> Value:
    """Sums `count` vectors."""
    total = Variable(splat(0).to("double"))
    for index in loop(count):
        total += start.load(index * stride).to("double")
    return total.value


def sum_of_row(count: Value, term: Callable[[Value], Value]) -> Value:
    """Sums `count` elements, which `term` gives a vector at a time."""
    total = Variable(splat(0))
    for index in vectors(whole := count - count % lanes()):
        total += term(index)
    with when(whole < count):
        total += where(lanes_below(count - whole), term(whole), 0)
    return across_lanes(operator.add, total.value)


def clear(sums: Pointer, count: Int) -> None:
    for index in vectors(count):
        sums.store(index, 0)


def copy(source: Pointer, target: Pointer, count: Int) -> None:
    for index in vectors(count):
        target.store(index, source.load(index), count - index)


@kernel
def _add_rows(
    task: Value, partials: Pointer, rows: Value, columns: Chunks, total: Pointer, accumulate: bool
) -> None:
    for column in columns.vectors(task):
        result = Variable(total.load(column) if accumulate else splat(0))
        for row in loop(rows):
            result += partials.load(row * columns.total + column)
        total.store(column, result.value, columns.total - column)


def column_sums(x: Tensor, total: Tensor, accumulate: bool) -> list[Launch]:
    """Sums the columns of x, read as rows as long as `total`."""
    rows = Chunks.for_column_sums(x.size // total.size, total.size)
    sums = PartialSums(total, rows.tasks, accumulate)
    launch = _sum_rows(rows.tasks, x, rows, total.size, sums.partials, Scratch(total.size))
    return [launch, *sums.launches()]


@kernel
def _sum_rows(
    task: Value, x: Pointer, rows: Chunks, width: Value, partials: Pointer, sums: Pointer
) -> None:
    clear(sums, width)
    for row in rows.items(task):
        for column in vectors(width):
            sums.add_to(column, x.load(row * width + column))
    copy(sums, partials + task * width, width)
