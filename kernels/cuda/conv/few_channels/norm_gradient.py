"""Describes to norm_gradient.cuh the batch norm's gradient that gives a first layer its dy."""

import numpy as np

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.common.functions import function_defines
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.launch import Argument, Define
from cudacnn.kernels.ops import IDENTITY, PointwiseGradient, Pooling, Window
from cudacnn.kernels.tensor import Real, ceil_div

POOLINGS_AFTER = [
    Pooling("max", Window((1, size, size), (1, 2, 2), (0, padding, padding)))
    for size, padding in ((2, 0), (3, 0), (3, 1))
]


def supports(norm: PointwiseGradient) -> bool:
    """Whether wgrad can compute its dx. Any activation's derivative must follow from x alone."""
    activation = norm.activation
    if norm.has_addend or activation.dropout or norm.like_x.dtype is not Real.WORKING:
        return False
    if activation.function != IDENTITY and not (norm.preactivation and norm.preactivation.shift):
        return False
    return not norm.unpooling or (
        norm.unpooling.pooling in POOLINGS_AFTER and not norm.unpooling_after
    )


def cell_side(norm: PointwiseGradient) -> int:
    """The side of the square of dy's pixels that one thread computes."""
    return 2 if norm.unpooling or norm.unpooling_after else 1


def defines(norm: PointwiseGradient | None) -> dict[str, Define]:
    after = norm.unpooling.pooling.window if norm and norm.unpooling else None
    return function_defines(norm.activation.function if norm else IDENTITY, None) | {
        "THROUGH_NORM": bool(norm),
        "POOLS_BEFORE": bool(norm and norm.unpooling_after),
        "POOL_SIZE": after.size[2] if after else 0,
        "POOL_PADDING": after.padding[2] if after else 0,
    }


def arguments(norm: PointwiseGradient | None, geometry: Geometry) -> tuple[Argument, ...]:
    """The arguments of wgrad.cu, from `norm_input` on."""
    if not norm:
        return *[None] * 9, np.int32(0), np.int32(0), divisor(1)
    saved, unpooling = norm.batch_norm, norm.unpooling or norm.unpooling_after
    assert saved
    shift = norm.preactivation.shift if norm.preactivation else None
    vectors = saved.scale, shift, saved.mean, saved.inverse_std, norm.d_shift, norm.d_scale
    cells_across = divisor(ceil_div(geometry.counts[2], cell_side(norm)))
    sizes: list[Argument] = [np.int32(length) for length in norm.dy.shape[2:4]]
    argmax = unpooling.argmax if unpooling else None
    return saved.x, argmax, *vectors, saved.step, *sizes, cells_across
