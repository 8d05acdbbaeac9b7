"""Named buffers, as a plan sees them. A back end decides where and how they are stored."""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np


class Real(enum.Enum):
    """The two widths of real numbers. For gradient checks, the CPU runs both in float64."""

    WORKING = enum.auto()  # activations, their gradients, weights as multiplied: bf16 or fp32
    FULL = enum.auto()  # master weights, their gradients, statistics, logits: fp32


@dataclass(eq=False)
class Tensor:
    """Feature maps are N x D x H x W x C; a vector a sample is N x 1 x 1 x 1 x C.

    A back end may lengthen the `padded` axes. What it adds holds zeros, and every operation
    keeps it so. A `persistent` tensor starts as `initial`, or as zeros, and has memory of its own.
    Any other is written by one operation and lives until its last reader in the same program.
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


class Arena:
    """Kept tensors of one type that lie end to end, so that one launch can sweep them all.

    Arenas whose parts have the same shapes put them at the same offsets, whatever their types.
    """

    def __init__(self, parts: Iterable[Tensor]) -> None:
        self.parts = tuple(parts)
        for part in self.parts:
            part.arena, part.persistent = self, True


def constant(name: str, values: np.ndarray, padded: tuple[int, ...] = ()) -> Tensor:
    dtype = Real.FULL if values.dtype.kind == "f" else values.dtype
    return Tensor(name, values.shape, dtype, padded, persistent=True, initial=values)
