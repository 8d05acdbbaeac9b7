"""Launches broadcasts and reductions."""

import itertools
import math

import numpy as np

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.common.packs import PACK, THREADS, element_types, flat_launch, listed
from cudacnn.kernels.cuda.launch import Call, Defines, GpuTarget, Launch, calls, stored_size
from cudacnn.kernels.ops import Broadcast, Reduce
from cudacnn.kernels.tensor import Tensor, ceil_div

TERMS_PER_THREAD = 4  # with fewer, the block reduction costs more than the loads


@calls.register
def _broadcast(op: Broadcast, target: GpuTarget) -> list[Call]:
    tensors = {"x": op.x, "factor": op.factor, "addend": op.addend, "y": op.y}
    pattern, lengths = _shapes(op.y, op.x)
    defines = {**element_types(target, **tensors), **pattern}
    packs = stored_size(op.y) // PACK
    numbers = np.int32(packs), np.float32(op.scale), np.uint32(op.y.channels)
    arguments = (*tensors.values(), *numbers, *lengths)
    return [flat_launch("elementwise/broadcast.cu", "broadcast", defines, packs, *arguments)]


@calls.register
def _reduce(op: Reduce, target: GpuTarget) -> list[Call]:
    packs, terms = stored_size(op.y) // PACK, stored_size(op.x) // stored_size(op.y)
    # A block reads `ways` neighbouring packs together, but more ways leave fewer blocks. In a sum
    # over the channels it is the terms that are neighbours, so a warp keeps four threads for them.
    ways = 8 if op.y.channels < op.x.channels else 32
    while ways > 2 and packs < ways * target.multiprocessors:
        ways //= 2
    threads = min(THREADS, 32 * ceil_div(ways * terms, 32 * TERMS_PER_THREAD))
    tensors = {"x": op.x, "factor": op.factor, "y": op.y}
    pattern, lengths = _shapes(op.x, op.y)
    defines = {**element_types(target, **tensors), **pattern, "WAYS": ways, "THREADS": threads}
    numbers = np.int32(packs), np.int32(terms), np.float32(op.scale)
    arguments = (*tensors.values(), *numbers, *lengths)
    grid = (ceil_div(packs, ways),)
    return [Launch("elementwise/reduction.cu", "reduction", defines, grid, (threads,), arguments)]


def _shapes(large: Tensor, small: Tensor) -> tuple[Defines, list[np.uint64]]:
    """broadcast.cuh's defines, and as divisors the packs of a pixel and the four axes' lengths.

    Neighbouring axes that are both kept or both broadcast are merged, to save divisions.
    """
    axes = [
        (n, m > 1) for n, m in zip(large.shape[3::-1], small.shape[3::-1], strict=True) if n > 1
    ]
    merged = [
        (math.prod(length for length, _ in run), kept)
        for kept, run in itertools.groupby(axes or [(1, False)], key=lambda axis: axis[1])
    ]
    lengths = [length for length, _ in merged] + [1] * (4 - len(merged))
    defines: Defines = {
        "KEPT_AXES": listed(*(int(kept) for _, kept in merged)),
        "ONE_CHANNEL": small.channels < large.channels,
    }
    return defines, [divisor(n) for n in (ceil_div(large.channels, PACK), *lengths)]
