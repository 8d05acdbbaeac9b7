"""Turns an operation into the steps that compute it. This allocates and compiles nothing."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from cudacnn.kernels.cpu.jit.control import loop
from cudacnn.kernels.cpu.jit.kernel import Launch
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.values import Value, lanes, minimum
from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.ops import Op
from cudacnn.kernels.tensor import Real, Tensor, ceil_div

TASK_ELEMENTS = 1 << 13  # the least that repays handing out a task
MOST_TASKS = 256  # enough to balance 64 threads


class Context(Struct, frozen=True):
    target: CpuTarget
    written: Collection[Tensor]  # by any operation of the program


class Prepacking(NamedTuple):
    """Launches that depend only on `source`, and so run only when it has changed."""

    source: Tensor
    launches: list[Launch]


Step = Launch | Prepacking | Callable[[Memory], None]


@functools.singledispatch
def lower(op: Op, context: Context) -> list[Step]:
    """Operations with compiled kernels register here. The others register with `run`."""
    return [functools.partial(run, op)]


def workspace(count: int, dtype: Real | np.dtype = Real.FULL) -> Tensor:
    """Memory that one step of an operation leaves for another."""
    return Tensor("workspace", (count,), dtype, ())


def zeros(count: int) -> Tensor:
    """What a kernel reads in place of a pixel outside the image."""
    return Tensor("zeros", (count,), Real.FULL, (), persistent=True)


class Chunks(NamedTuple):
    """Divides `total` items into tasks of `size` each. Inside a kernel, both are values."""

    total: int
    size: int

    @classmethod
    def of_rows(cls, rows: int, width: int) -> "Chunks":
        """For work that is bound by memory, on rows of `width` elements."""
        return cls(rows, max(ceil_div(TASK_ELEMENTS, width), ceil_div(rows, MOST_TASKS)))

    @classmethod
    def for_column_sums(cls, rows: int, width: int) -> "Chunks":
        """With enough rows in each that its partial sums are much smaller than they."""
        return cls(rows, max(cls.of_rows(rows, width).size, 64))

    @classmethod
    def of_elements(cls, count: int) -> "Chunks":
        return cls(count, ceil_div(count, MOST_TASKS * TASK_ELEMENTS) * TASK_ELEMENTS)

    @classmethod
    def evenly(cls, total: int, about: int, multiple: int = 1) -> "Chunks":
        """As few as have `about` items or fewer, with their size rounded up to a `multiple`."""
        size = ceil_div(total, ceil_div(total, about))
        return cls(total, ceil_div(size, multiple) * multiple)

    @classmethod
    def into(cls, total: int, tasks: int, least: int = 1) -> "Chunks":
        """About that many tasks. Where they would be smaller than `least`, it is a lower power of
        two, which most numbers of threads divide evenly."""
        enough = 1 << (ceil_div(total, least) - 1).bit_length()
        return cls(total, ceil_div(total, min(tasks, enough)))

    @property
    def tasks(self) -> int:
        return ceil_div(self.total, self.size)

    def bounds(self, task: Value) -> tuple[Value, Value]:
        first = task * self.size
        return first, minimum(first + self.size, self.total)

    def items(self, task: Value) -> Iterator[Value]:
        return loop(*self.bounds(task))

    def vectors(self, task: Value) -> Iterator[Value]:
        """Loops over its items a vector at a time. `size` must be a multiple of the lanes."""
        return loop(*self.bounds(task), lanes())


def unravel(task: Value, *axes: Chunks) -> list[Value]:
    """A task's place along each of the axes, the last the fastest, after that along all others."""
    places = []
    for axis in reversed(axes):
        places.append(task % axis.tasks)
        task //= axis.tasks
    return [task, *reversed(places)]
