"""Launches the operations of kernels/ops/pooled.py. The plain tier runs their parts in turn."""

import numpy as np

from cudacnn.kernels.cuda.conv.problem import WgradProblem, blocks_along_rows
from cudacnn.kernels.cuda.elementwise.pointwise import pooling_defines
from cudacnn.kernels.cuda.launch import (
    Call,
    Define,
    GpuTarget,
    Launch,
    calls,
    in_turn,
    stored_shape,
)
from cudacnn.kernels.ops import (
    IDENTITY,
    Function,
    Pooled,
    PooledConv,
    PooledGradients,
    multiply_flops,
)
from cudacnn.kernels.tensor import Tensor, ceil_div

TILE_OUT = Pooled.MAX_OUTPUTS
TILE = 16  # pooled pixels in fprop, and cells of 2 x 2 pixels in the gradients
MIN_TILES_PER_BLOCK = 2  # in the gradients, whose partial sums are about as large as a tile


@calls.register
def _fprop(op: PooledConv, target: GpuTarget) -> list[Call]:
    if target.tier == "plain":
        return in_turn(op, target)
    conv, pool = op.conv, op.pool
    pixels = pool.y.size // pool.y.channels
    launch = Launch(
        "conv/pooled/fprop.cu",
        "fprop_pooled",
        _defines(conv.weights, pool.function, target)
        | pooling_defines(pool.pooling, None, conv.y, pool.y),
        (ceil_div(pixels, TILE),),
        (TILE_OUT,),
        (conv.x, conv.weights, conv.bias, pool.y, pool.argmax, np.uint32(pixels)),
        2 * _tile_in(conv.weights) * (TILE_OUT + 9 * TILE),
        multiply_flops(conv),
    )
    return [launch]


@calls.register
def _gradients(op: PooledGradients, target: GpuTarget) -> list[Call]:
    if target.tier == "plain":
        return in_turn(op, target)
    unpool, dgrad, x = op.unpool, op.dgrad, op.wgrad.x
    assert unpool.unpooling
    images, _, height, width, _ = x.shape
    cells, tile_in = images * ceil_div(height, 2) * ceil_div(width, 2), _tile_in(dgrad.weights)
    tiles = ceil_div(cells, TILE)
    blocks = min(blocks_along_rows(tiles, 1, 2, target), ceil_div(tiles, MIN_TILES_PER_BLOCK))
    problem = WgradProblem.of(op.wgrad)
    partials = problem.workspace(blocks)
    pooled = unpool.dy, unpool.activation.y, unpool.unpooling.argmax
    flags = np.int32(op.wgrad.d_bias is not None), np.int32(dgrad.activation.y is not None)
    defines = _defines(dgrad.weights, unpool.activation.function, target) | {"CELL": 2}
    launch = Launch(
        "conv/pooled/gradients.cu",
        "gradients_pooled",
        defines | pooling_defines(unpool.unpooling.pooling, None, dgrad.dy, unpool.dy),
        (blocks,),
        (TILE * TILE_OUT // 8,),
        (*pooled, x, dgrad.weights, dgrad.dx, partials, np.uint32(cells), *flags),
        2 * (tile_in * TILE_OUT + 4 * TILE * (tile_in + TILE_OUT)),
        multiply_flops(dgrad) + multiply_flops(op.wgrad),
    )
    return [launch, problem.reduce(partials)]


def _tile_in(weights: Tensor) -> int:
    return 32 if weights.shape[2] <= 32 else Pooled.MAX_INPUTS


def _defines(weights: Tensor, function: Function, target: GpuTarget) -> dict[str, Define]:
    inputs, outputs = stored_shape(weights)[2:]
    return {
        "WORKING_TYPE": target.type_name(weights),
        "IN_C": inputs,
        "OUT_C": outputs,
        "TILE_IN": _tile_in(weights),
        "RECTIFIES": function != IDENTITY,
        "TURING": target.is_turing,
    }
