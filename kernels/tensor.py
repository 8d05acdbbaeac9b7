"""Named buffers, as a plan sees them. A back end decides where and how they are stored."""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np


class Real(enum.Enum):
    """A floating-point dtype that the back end chooses. Gradient checks run both in float64."""

    WORKING = enum.auto()  # activations, their gradients and GEMM weights: the run's precision
    FULL = enum.auto()  # master weights, their gradients, statistics, logits: fp32


@dataclass(eq=False)  # a Struct could not be deep-copied, since it and its arena form a cycle
class Tensor:
    """Feature maps are N x D x H x W x C; one vector per sample is N x 1 x 1 x 1 x C.

    A back end may pad the `padded` axes. The padding holds zeros, and every operation preserves
    that. A `persistent` tensor has its own allocation, and starts as `initial` or as zeros. Any
    other tensor is scratch: it lives from its first writer to its last reader in the same program.
    """

    name: str
    shape: tuple[int, ...]
    dtype: Real | np.dtype = Real.WORKING
    padded: tuple[int, ...] = (-1,)
    persistent: bool = False
    initial: np.ndarray | None = field(default=None, repr=False)
    arena: "Arena | None" = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[-1]

    def like(self, name: str, dtype: Real | np.dtype | None = None) -> "Tensor":
        return Tensor(name, self.shape, self.dtype if dtype is None else dtype, self.padded)

    def with_shape(self, shape: tuple[int, ...]) -> "Tensor":
        return replace(self, shape=shape)


class Arena:
    """Persistent tensors of one dtype in one flat buffer, so that one launch can process them all.

    Arenas whose parts have the same shapes put them at the same offsets, whatever their dtypes.
    """

    def __init__(self, parts: Iterable[Tensor]) -> None:
        self.parts = tuple(parts)
        for part in self.parts:
            part.arena, part.persistent = self, True


class ArenaPart(Arena):
    """One part of an arena, with the gap after it, for a launch that processes only that part."""

    def __init__(self, part: Tensor) -> None:
        self.parts = (part,)


def constant(name: str, values: np.ndarray, padded: tuple[int, ...] = ()) -> Tensor:
    dtype = Real.FULL if values.dtype.kind == "f" else values.dtype
    return Tensor(name, values.shape, dtype, padded, persistent=True, initial=values)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
