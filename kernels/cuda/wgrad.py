"""Launches convolutions' weight and bias gradients."""

from dataclasses import replace

from cudacnn.kernels.cuda import hopper, tiles
from cudacnn.kernels.cuda.conv_geometry import DIRECT_THREADS, Defines, Geometry, group_defines
from cudacnn.kernels.cuda.launch import (
    CHANNEL_MULTIPLE,
    Argument,
    Call,
    Launch,
    Target,
    calls,
    ceil_div,
    stored_shape,
)
from cudacnn.kernels.cuda.tiles import Product, Split
from cudacnn.kernels.ops import ConvWeightGradient, multiply_flops

DIRECT_RESIDENT = 8  # blocks a multiprocessor
DIRECT_FEWEST_PIXELS = 32  # that repay a part of their own


@calls.register
def _weight_gradient(op: ConvWeightGradient, target: Target) -> list[Call]:
    if op.d_weights:
        positions, taps, inputs, _ = stored_shape(op.d_weights)
    elif op.d_bias:
        positions, taps, inputs = op.d_bias.size // op.dy.channels, 0, 0
    else:
        return []
    geometry = Geometry.of(op.x, op.dy, op.window)
    rows = taps * inputs + (op.d_bias is not None)
    defines: Defines = {
        "WEIGHT_ROWS": taps * inputs,
        "BIASED": op.d_bias is not None,
        "ACCUMULATE": op.accumulate,
    }
    if op.groups > 1 or positions > 1:
        return [_direct(op, geometry, positions, rows, defines, target)]
    return [_dense(op, geometry.flattened(), rows, defines, target)]


def _dense(
    op: ConvWeightGradient, geometry: Geometry, rows: int, defines: Defines, target: Target
) -> Launch:
    product = Product(rows, geometry.out_channels, geometry.pixels)
    tile = tiles.choose_tile(product, target)
    kernel = "wgrad"
    operands: tuple[Argument, Argument] = op.x, op.dy
    if op.d_weights and hopper.suits(geometry, target):
        blocked = replace(product, rows=hopper.blocked_depth(geometry) + (op.d_bias is not None))
        rival = hopper.wgrad_tile(blocked, target)
        if rival.cycles(blocked, target) < tile.cycles(product, target):
            windows, corner = hopper.windows(geometry, op.x, hopper.BLOCK)
            operands = windows, hopper.blocks(op.dy, 1, geometry.pixels, geometry.out_channels)
            kernel, product, tile, defines = "wgrad_hopper", blocked, rival, defines | corner
    return Launch(
        f"{kernel}.cu",
        kernel,
        defines | geometry.defines() | tile.defines(target),
        (tile.count(product), tile.split.parts),
        (tile.threads,),
        (*operands, op.d_weights, op.d_bias, *tile.split_arguments(product)),
        tile.shared_bytes(product, target),
        multiply_flops(op),
    )


def _direct(
    op: ConvWeightGradient,
    geometry: Geometry,
    positions: int,
    rows: int,
    defines: Defines,
    target: Target,
) -> Launch:
    packs = positions * rows * geometry.out_channels // CHANNEL_MULTIPLE
    blocks = ceil_div(packs, DIRECT_THREADS)
    wanted = DIRECT_RESIDENT * target.multiprocessors // blocks
    split = Split(max(min(wanted, geometry.pixels // positions // DIRECT_FEWEST_PIXELS), 1))
    threads = blocks * DIRECT_THREADS
    groups = group_defines(op.x, op.dy, op.groups, positions, target)
    return Launch(
        "wgrad_direct.cu",
        "wgrad_direct",
        defines | geometry.defines() | groups | split.defines(),
        (blocks, split.parts),
        (DIRECT_THREADS,),
        (op.x, op.dy, op.d_weights, op.d_bias,
         *split.arguments(threads // 32, threads * CHANNEL_MULTIPLE)),
        flops=multiply_flops(op),
    )  # fmt: skip
