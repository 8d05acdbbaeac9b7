"""Kernel launches as plain data, so that a step can be planned and counted with no GPU."""

import functools
import math
from collections.abc import Mapping
from typing import Literal

import numpy as np
from msgspec import Struct, field

from cudacnn.kernels.backend import Precision
from cudacnn.kernels.ops import Group, Op
from cudacnn.kernels.tensor import Arena, Real, Tensor, ceil_div

CHANNEL_MULTIPLE = 8  # 16 bytes of a 16-bit type: one vector access, one row of an ldmatrix tile
ARENA_MULTIPLE = 128  # elements, so that each part is 256-byte aligned in 16 or 32 bits

Tier = Literal["plain", "mma", "mma-fp16", "wgmma"]
Define = int | float | str
Defines = Mapping[str, Define]

PRECISIONS: dict[Tier, Precision] = {
    "plain": "fp32", "mma": "bf16", "mma-fp16": "fp16", "wgmma": "bf16",
}  # fmt: skip
STORAGE: dict[Precision, np.dtype] = {
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(np.uint16),  # its bits, since NumPy lacks the type
}
AMPERE = 80  # the first capability with bf16 and cp.async


class GpuTarget(Struct, frozen=True):
    """Everything that kernel selection may depend on."""

    capability: int  # 90 for Hopper
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    tier: Tier

    @property
    def precision(self) -> Precision:
        """The precision of WORKING tensors."""
        return PRECISIONS[self.tier]

    @property
    def is_turing(self) -> bool:
        return self.capability < AMPERE

    def storage(self, tensor: Tensor) -> np.dtype:
        """The type of a tensor's elements in device memory."""
        if not isinstance(tensor.dtype, Real):
            return tensor.dtype
        return STORAGE[self.precision if tensor.dtype is Real.WORKING else "fp32"]

    def itemsize(self, tensor: Tensor) -> int:
        return self.storage(tensor).itemsize

    def is_bf16(self, tensor: Tensor) -> bool:
        return tensor.dtype is Real.WORKING and self.precision == "bf16"

    def type_name(self, tensor: Tensor | None) -> str:
        """The C++ type of a real tensor's elements; for None, that of WORKING ones."""
        working = tensor is None or tensor.dtype is Real.WORKING
        return self.precision if working and self.tier != "plain" else "float"

    def bytes(self, tensor: Tensor) -> int:
        return stored_size(tensor) * self.itemsize(tensor)


class TiledMap(Struct, frozen=True):
    """A TMA map of boxes, with the 128-byte swizzle, over bf16 data. Axes are outermost first."""

    tensor: Tensor
    shape: tuple[int, ...]
    box: tuple[int, ...]


class WindowMap(Struct, frozen=True):
    """A TMA im2col map over N x H x W x C: 64 channels of one tap of `pixels` filter windows.

    Pairs are (height, width). Windows' corners run from `lower` to size - 1 + `upper`.
    """

    tensor: Tensor
    shape: tuple[int, ...]
    lower: tuple[int, int]
    upper: tuple[int, int]
    stride: tuple[int, int]
    pixels: int


# A tensor or an arena is passed as a pointer, None as a null pointer, and the rest by value.
# An array holds a single record, which is a struct in C++.
Argument = Tensor | Arena | None | np.generic | np.ndarray | TiledMap | WindowMap


class Launch(Struct, frozen=True, eq=False):
    """One kernel launch.

    Its arguments may include tensors that the operation does not name: a workspace, which lives
    only while the operation runs, or persistent ones such as lookup tables and counters.
    """

    file: str
    kernel: str
    defines: Defines
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    flops: int = 0  # of GEMMs, not counting padding
    # What the arguments say of the tile, named like defines, for the tools that describe launches.
    choices: Defines = field(default_factory=dict)
    reduces_wgrad: bool = False  # whether it only adds up the splits of an earlier launch's wgrad

    @property
    def settings(self) -> Defines:
        return {**self.defines, **self.choices}


class Fft(Struct, frozen=True, eq=False):
    """cuFFT on dense planes, unscaled both ways. The inverse may overwrite its input."""

    planes: Tensor  # count x D x H x W of float32
    spectrum: Tensor
    inverse: bool


class Collective(Struct, frozen=True, eq=False):
    """An in-place NCCL all-reduce (sum) of `count` floats, starting at the tensor `first`."""

    first: Tensor
    count: int


Call = Launch | Fft | Collective


@functools.singledispatch
def calls(op: Op, target: GpuTarget) -> list[Call]:
    """The calls that run `op`, in order. Each launcher module registers its operations here."""
    raise NotImplementedError(type(op).__name__)


def in_turn(group: Group, target: GpuTarget) -> list[Call]:
    """The calls of a group's parts, for a target that has no kernel for the whole."""
    return [call for part in group.parts for call in calls(part, target)]


def stored_shape(tensor: Tensor) -> tuple[int, ...]:
    return _padded_shape(tensor.shape, tensor.padded)


@functools.lru_cache(1024)
def _padded_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    padded = list(shape)
    for axis in axes:
        padded[axis] = ceil_div(shape[axis], CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE
    return tuple(padded)


def matrix_shape(tensor: Tensor) -> tuple[int, int]:
    """The rows and columns of a stored tensor, where every axis but the last counts rows."""
    *rows, columns = stored_shape(tensor)
    return math.prod(rows), columns


def stored_size(tensor: Tensor) -> int:
    return math.prod(stored_shape(tensor))


def arena_offsets(arena: Arena) -> list[int]:
    """Each part's offset in elements, followed by the arena's length. Gaps hold zeros."""
    offsets = [0]
    for part in arena.parts:
        offsets.append(offsets[-1] + ceil_div(stored_size(part), ARENA_MULTIPLE) * ARENA_MULTIPLE)
    return offsets
