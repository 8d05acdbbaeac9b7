"""Kernels and their launches.

A kernel is a Python function whose first parameter is the number of a task. A launch runs all its
tasks, in any order and on any threads, so no two may write the same element. What a task does never
depends on the number of threads, and so neither does any result.

Positional arguments are passed at run time, so one compilation serves all sizes: tensors, arrays
and `Scratch` arrive as pointers, and numbers as values. Tuples are passed member by member. None,
strings, booleans and all keyword arguments are compile-time constants.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, cast, overload

import numpy as np
from msgspec import Struct

from cudacnn.kernels.cpu.jit import compiler
from cudacnn.kernels.cpu.jit.pointers import CACHE_LINE, OVERREAD_BYTES, Pointer
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.values import Value
from cudacnn.kernels.tensor import Real, Tensor

INDEX = np.dtype(np.int64)


class Scratch(Struct, frozen=True):
    """Room for `count` elements that belongs to the thread. It is not initialised.

    Each time that it appears among a launch's arguments, it is another buffer.
    """

    count: int
    dtype: Real | np.dtype = Real.FULL


class Reshaped(Tensor):
    """Another tensor's memory, under a shape of its own."""

    def __init__(self, base: Tensor, shape: tuple[int, ...]) -> None:
        super().__init__(base.name, shape, base.dtype)
        self.base: Tensor = underlying(base)


def underlying(tensor: Tensor) -> Tensor:
    return tensor.base if isinstance(tensor, Reshaped) else tensor


Buffer = Tensor | np.ndarray | Scratch


@overload
def pointer(buffer: Buffer) -> Pointer: ...
@overload
def pointer(buffer: Buffer | None) -> Pointer | None: ...
def pointer(buffer: Buffer | None) -> Pointer | None:
    """Gives a member of a named tuple the type that it will have inside the kernel."""
    return cast(Pointer | None, buffer)


def allocate(size: int, zeroed: bool = True) -> np.ndarray:
    """Bytes that start on a cache line, and that kernels may read past."""
    block = (np.zeros if zeroed else np.empty)(size + CACHE_LINE + OVERREAD_BYTES, np.uint8)
    start = -block.ctypes.data % CACHE_LINE
    return block[start : start + size]


class Launch(NamedTuple):
    body: Callable[..., None]
    tasks: int
    arguments: tuple[object, ...]
    constants: tuple[tuple[str, Hashable], ...]

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in _leaves(self.arguments) if isinstance(leaf, Tensor)]

    def scratch_bytes(self, target: CpuTarget) -> int:
        scratches = (leaf for leaf in _leaves(self.arguments) if isinstance(leaf, Scratch))
        return sum(_bytes(scratch, target) for scratch in scratches)

    def words(self, address_of: Callable[[Tensor], int], target: CpuTarget) -> list[int]:
        """The run-time arguments, as the compiled kernel reads them."""
        words, scratch_offset = [], 0
        for leaf in _leaves(self.arguments):
            if isinstance(leaf, Tensor):
                words.append(address_of(leaf))
            elif isinstance(leaf, np.ndarray):
                words.append(leaf.ctypes.data)
            elif isinstance(leaf, Scratch):
                words.append(scratch_offset)
                scratch_offset += _bytes(leaf, target)
            elif isinstance(leaf, float):
                words += struct.unpack("q", struct.pack("d", leaf))
            else:
                words.append(int(cast(int, leaf)))
        return words

    def variant(self, target: CpuTarget) -> "Variant":
        return Variant(self.body, _signature(self.arguments, target), self.constants, target)


def kernel(body: Callable[..., None]) -> Callable[..., Launch]:
    """Calling the result with a number of tasks, and the other arguments, describes a launch."""

    def launch(tasks: int, *arguments: object, **constants: Hashable) -> Launch:
        return Launch(body, tasks, arguments, tuple(constants.items()))

    return launch


def previous_task() -> Value:
    """This thread's last task in the launch, or -1. What that left in its `Scratch` is intact."""
    return Value("%previous", "i64")


class Variant(NamedTuple):
    """All that a kernel's machine code depends on."""

    body: Callable[..., None]
    signature: Hashable
    constants: tuple[tuple[str, Hashable], ...]
    target: CpuTarget

    def trace(self, words: Pointer, task: Value, scratch: Pointer) -> None:
        slots = (words + index for index in itertools.count())
        arguments = cast(tuple, _bind(self.signature, slots, scratch))
        self.body(task, *arguments, **dict(self.constants))


@functools.cache
def entry_point(variant: Variant) -> int:
    """The address of its machine code, which is compiled or read from the cache at first use."""
    return compiler.compile_function(variant.trace, variant.target)


def _is_constant(argument: object) -> bool:
    return argument is None or isinstance(argument, str | bool)


def _leaves(argument: object) -> Iterator[object]:
    if isinstance(argument, tuple):
        for member in argument:
            yield from _leaves(member)
    elif not _is_constant(argument):
        yield underlying(argument) if isinstance(argument, Tensor) else argument


def _dtype(buffer: Buffer, target: CpuTarget) -> np.dtype:
    return target.real if isinstance(buffer.dtype, Real) else buffer.dtype


def _bytes(scratch: Scratch, target: CpuTarget) -> int:
    """With a spare cache line, so that a row's last vector may be stored whole."""
    return (scratch.count * _dtype(scratch, target).itemsize // CACHE_LINE + 2) * CACHE_LINE


def _signature(argument: object, target: CpuTarget) -> tuple[str, object, object]:
    if isinstance(argument, tuple):
        return "tuple", type(argument), tuple(_signature(member, target) for member in argument)
    if _is_constant(argument):
        return "constant", argument, None
    if isinstance(argument, Buffer):
        kind = "scratch" if isinstance(argument, Scratch) else "pointer"
        return kind, _dtype(argument, target), None
    return "real" if isinstance(argument, float) else "integer", None, None


def _bind(signature: Hashable, slots: Iterator[Pointer], scratch: Pointer) -> object:
    """Reads an argument of that signature from the next slots."""
    kind, detail, members = cast(tuple, signature)
    if kind == "tuple":
        bound = [_bind(member, slots, scratch) for member in members]
        return tuple(bound) if detail is tuple else detail(*bound)
    if kind == "constant":
        return detail
    slot = next(slots)
    if kind == "pointer":
        return slot.pointer_at(0, detail)
    if kind == "scratch":
        return (scratch + slot[0]).viewed_as(detail)
    return slot.viewed_as(np.dtype(np.float64))[0] if kind == "real" else slot[0]
