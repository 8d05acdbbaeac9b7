"""Rearrangements, written as steps on channel-first samples (C x D x H x W).

Applying the steps to an array of element indices gives the table for a single `Gather`.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from cudacnn.kernels.tensor import Tensor

LARGEST_TABLE = 1 << 26


class Reshape(Struct, frozen=True):
    shape: tuple[int, ...]  # four lengths, one of which may be -1


class Transpose(Struct, frozen=True):
    axes: tuple[int, ...]


class Pad(Struct, frozen=True):
    margins: tuple[int, ...]  # zeros on both sides of each axis


class Slice(Struct, frozen=True):
    axis: int
    start: int
    stop: int


class Concat(Struct, frozen=True):
    """Joins the sources. Steps before it apply to each of them."""

    axis: int


Move = Reshape | Transpose | Pad | Slice | Concat
FLATTEN = Reshape((-1, 1, 1, 1))


def table_of(sources: Sequence[Tensor], moves: Sequence[Move]) -> np.ndarray:
    """For each element of the D x H x W x C result, its index in the sources, or -1."""
    ends = np.cumsum([0] + [math.prod(source.shape[1:]) for source in sources])
    _require_small(int(ends[-1]))
    samples = [
        np.moveaxis(np.arange(start, end, dtype=np.int32).reshape(source.shape[1:]), -1, 0)
        for source, start, end in zip(sources, ends, ends[1:], strict=False)
    ]
    for move in moves:
        if isinstance(move, Concat):
            samples = [np.concatenate(samples, move.axis)]
        else:
            samples = [_moved(sample, move) for sample in samples]
    if len(samples) != 1 or samples[0].ndim != 4:
        raise ValueError("the moves must leave one C x D x H x W sample; Concat joins several")
    return np.ascontiguousarray(np.moveaxis(samples[0], 0, -1))


def _moved(sample: np.ndarray, move: Reshape | Transpose | Pad | Slice) -> np.ndarray:
    match move:
        case Reshape(shape):
            return sample.reshape(shape)
        case Transpose(axes):
            return sample.transpose(axes)
        case Pad(margins):
            _require_small(math.prod(n + 2 * m for n, m in zip(sample.shape, margins, strict=True)))
            return np.pad(sample, [(m, m) for m in margins], constant_values=-1)
        case Slice(axis, start, stop):
            if not 0 <= start < stop <= sample.shape[axis]:
                raise ValueError(f"cannot slice {start}:{stop} from {sample.shape[axis]} values")
            return sample.take(np.arange(start, stop), axis)


def _require_small(elements: int) -> None:
    if elements > LARGEST_TABLE:
        raise ValueError(f"rearranges {elements:,} values an image; the limit is {LARGEST_TABLE:,}")
