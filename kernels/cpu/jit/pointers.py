"""Loads and stores.

A vector load always reads all its lanes, even past the end of a row or a tensor: every buffer is
followed by `OVERREAD_BYTES`. What such lanes hold is arbitrary, so they must never be stored.
"""

import functools
from collections.abc import Sequence

import numpy as np

from cudacnn.kernels.cpu.jit.control import when
from cudacnn.kernels.cpu.jit.simd import lanes_below
from cudacnn.kernels.cpu.jit.values import (
    FLOATS,
    TRACING,
    Int,
    Operand,
    Value,
    call,
    constant,
    element_of,
    instruction,
    lanes,
    mangled,
    minimum,
    real,
    statement,
    where,
)

OVERREAD_BYTES = 1024
CACHE_LINE = 64


def cache_line() -> int:
    """In elements of the real type."""
    return CACHE_LINE // TRACING.get().target.real.itemsize


class Pointer:
    """To elements of a NumPy dtype. Indexing reads or writes one scalar."""

    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.address, self.dtype, self.element = Value(name, "ptr"), dtype, element_of(dtype)

    def __add__(self, count: Int) -> "Pointer":
        size = f"[{self.dtype.itemsize} x i8]"
        moved = instruction(f"getelementptr {size}, {self.address}, {constant(count)}")
        return Pointer(moved, self.dtype)

    def viewed_as(self, dtype: np.dtype) -> "Pointer":
        return Pointer(self.address.name, dtype)

    def as_integer(self) -> Value:
        return self.address.cast("ptrtoint", "i64")

    def distance_from(self, other: "Pointer") -> Value:
        """In elements. `other` must not be further on."""
        return (self.as_integer() - other.as_integer()) // self.dtype.itemsize

    def field(self, name: str) -> "Pointer":
        """A pointer to one field of the record that this points to."""
        assert self.dtype.fields
        dtype, offset, *_ = self.dtype.fields[name]
        return Pointer(instruction(f"getelementptr i8, {self.address}, i64 {offset}"), dtype.base)

    def or_else(self, valid: Value, other: "Pointer") -> "Pointer":
        """Itself if `valid`, else `other`."""
        return Pointer(where(valid, self.address, other.address).name, self.dtype)

    def pointer_at(self, index: Int, dtype: np.dtype) -> "Pointer":
        """Reads a pointer that was stored as an integer."""
        return Pointer(instruction(f"load ptr, {(self + index).address}"), dtype)

    def __getitem__(self, index: Int) -> Value:
        return self._read(index, False).to(real() if self.element in FLOATS else "i64")

    def __setitem__(self, index: Int, value: Operand) -> None:
        self._write(index, self._converted(value))

    def load(self, index: Int = 0) -> Value:
        return self._read(index, True)

    def store(self, index: Int, value: Operand, count: Int | None = None) -> None:
        """Writes a vector, or only its first `count` lanes, if that is fewer than it has."""
        vector = self._converted(value).broadcast()
        if count is None:
            return self._write(index, vector)
        masked = constant(True)
        if not TRACING.get().target.has_masks:
            with when(constant(count) >= lanes()):
                self._write(index, vector)
            masked = (constant(count) - 1).is_index_below(lanes() - 1)
        with when(masked):
            operands = vector, (self + index).address, constant(1, "i32"), lanes_below(count)
            call(f"llvm.masked.store.{mangled(vector)}.p0", None, *operands)

    def store_all(self, stores: Sequence[tuple[Int, Value, Int]]) -> None:
        """The arguments of several calls of `store`, which share one branch where they can.

        With a branch each, LLVM would also put off computing each vector until its turn.
        """
        each_alone = constant(True)
        if len(stores) > 1 and not TRACING.get().target.has_masks:
            fewest = functools.reduce(minimum, (constant(count) for *_, count in stores))
            with when(~(each_alone := fewest < lanes())):
                for index, vector, _ in stores:
                    self.store(index, vector)
        with when(each_alone):
            for store in stores:
                self.store(*store)

    def add_to(self, index: Int, value: Operand) -> None:
        self.store(index, self.load(index) + value)

    def gather(self, indices: Value, element: str = "") -> Value:
        """What lies at a vector of indices, read as its own elements or as another type."""
        addresses = instruction(f"getelementptr {self.element}, {self.address}, {indices}")
        result = Value("poison", element or self.element, True)
        operands = Value(addresses, "ptr", True), constant(1, "i32"), constant(True, "i1", True)
        return call(f"llvm.masked.gather.{mangled(result)}.v{lanes()}p0", result, *operands, result)

    def prefetch(self, index: Int, to_write: bool = False) -> None:
        """Into the L2 cache. The address need not be valid.

        `to_write` also takes the line from any other core, which the store would have to wait for.
        """
        access, second_level, data = (constant(number, "i32") for number in (to_write, 2, 1))
        call("llvm.prefetch.p0", None, (self + index).address, access, second_level, data)

    def _converted(self, value: Operand) -> Value:
        return constant(value, self.element).to(self.element)

    def _read(self, index: Int, is_vector: bool) -> Value:
        result = Value("", self.element, is_vector)
        result.name = instruction(f"load {result.type}, {(self + index).address}, align 1")
        return result

    def _write(self, index: Int, value: Value) -> None:
        statement(f"store {value}, {(self + index).address}, align 1")
