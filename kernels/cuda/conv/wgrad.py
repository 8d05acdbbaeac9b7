"""Launches convolutions' weight and bias gradients."""

from dataclasses import replace

from cudacnn.kernels.cuda.conv.geometry import DIRECT_THREADS, Geometry, group_defines
from cudacnn.kernels.cuda.conv.sm90 import hopper, strip
from cudacnn.kernels.cuda.gemm import tiles
from cudacnn.kernels.cuda.gemm.tiles import GemmShape, SplitK
from cudacnn.kernels.cuda.launch import (
    CHANNEL_MULTIPLE,
    Argument,
    Call,
    Define,
    GpuTarget,
    Launch,
    calls,
    ceil_div,
    stored_shape,
)
from cudacnn.kernels.ops import ConvWeightGradient, multiply_flops
from cudacnn.kernels.tensor import Real, Tensor

LARGE_FLOPS = 2e9  # smaller products are bound by launches, and get no second one
DIRECT_RESIDENT = 8  # blocks a multiprocessor
DIRECT_FEWEST_PIXELS = 32  # that repay a part of their own


@calls.register
def _weight_gradient(op: ConvWeightGradient, target: GpuTarget) -> list[Call]:
    if op.d_weights:
        positions, taps, inputs, _ = stored_shape(op.d_weights)
    elif op.d_bias:
        positions, taps, inputs = op.d_bias.size // op.dy.channels, 0, 0
    else:
        return []
    geometry = Geometry.of(op.x, op.dy, op.window)
    rows = taps * inputs + (op.d_bias is not None)
    defines: dict[str, Define] = {
        "WEIGHT_ROWS": taps * inputs,
        "BIASED": op.d_bias is not None,
        "ACCUMULATE": op.accumulate,
    }
    if op.groups > 1 or positions > 1:
        return [_direct(op, geometry, positions, rows, defines, target)]
    return _dense(op, geometry.flattened(), rows, defines, target)


def _dense(
    op: ConvWeightGradient,
    geometry: Geometry,
    rows: int,
    defines: dict[str, Define],
    target: GpuTarget,
) -> list[Call]:
    product = GemmShape(rows, geometry.out_channels, geometry.pixels)
    options = [(product, tile) for tile in tiles.gemm_tiles(product, target)]
    if op.d_weights and hopper.suits(geometry, target):
        blocked = replace(product, rows=hopper.blocked_depth(geometry) + (op.d_bias is not None))
        options += [(blocked, tile) for tile in hopper.wgrad_tiles(blocked, target)]
        if not op.d_bias:
            options += [(blocked, tile) for tile in strip.wgrad_tiles(geometry, blocked, target)]
    options += [
        (padded, replace(tile, split=SplitK(tile.split.parts, deferred=True)))
        for padded, tile in options
        if tile.split.parts > 1 and 2 * rows * product.columns * product.depth >= LARGE_FLOPS
    ]
    product, tile = tiles.choose(options, target)

    folder, kernel = "conv", "wgrad"
    defines |= geometry.defines() | tile.defines(target)
    operands: tuple[Argument, Argument] = op.x, op.dy
    if isinstance(tile, hopper.HopperTile):
        folder, kernel = "conv/sm90", f"wgrad_{tile.family}"
        defines |= hopper.corner_defines(geometry)
        operands = tile.source_map(geometry, op.x, hopper.BLOCK), tile.gradient_map(geometry, op.dy)
    parts = Tensor("partial sums", (tile.split.parts, rows, geometry.out_channels), Real.FULL)
    results = (parts, None) if tile.split.deferred else (op.d_weights, op.d_bias)
    launch = Launch(
        f"{folder}/{kernel}.cu",
        kernel,
        defines,
        (tile.count(product), tile.split.parts),
        (tile.threads,),
        (*operands, *results, *tile.split_arguments(product)),
        tile.shared_bytes(product, target),
        multiply_flops(op),
    )
    return [launch, _sum(op, parts, defines)] if tile.split.deferred else [launch]


def _sum(op: ConvWeightGradient, parts: Tensor, defines: dict[str, Define]) -> Launch:
    count = parts.shape[0]
    vectors = 32 if count <= 8 else 16 if count <= 32 else 4  # a lane has a few parts at least
    warps = ceil_div(parts.size // count, 4 * vectors)
    return Launch(
        "conv/wgrad_reduce.cu",
        "wgrad_sum",
        defines | {"VECTORS": vectors, "THREADS": DIRECT_THREADS},
        (ceil_div(32 * warps, DIRECT_THREADS),),
        (DIRECT_THREADS,),
        (parts, op.d_weights, op.d_bias),
    )


def _direct(
    op: ConvWeightGradient,
    geometry: Geometry,
    positions: int,
    rows: int,
    defines: dict[str, Define],
    target: GpuTarget,
) -> Launch:
    packs = positions * rows * geometry.out_channels // CHANNEL_MULTIPLE
    blocks = ceil_div(packs, DIRECT_THREADS)
    wanted = DIRECT_RESIDENT * target.multiprocessors // blocks
    split = SplitK(max(min(wanted, geometry.pixels // positions // DIRECT_FEWEST_PIXELS), 1))
    threads = blocks * DIRECT_THREADS
    groups = group_defines(op.x, op.dy, op.groups, positions, target)
    return Launch(
        "conv/grouped/wgrad.cu",
        "wgrad_direct",
        defines | geometry.defines() | groups | split.defines(),
        (blocks, split.parts),
        (DIRECT_THREADS,),
        (op.x, op.dy, op.d_weights, op.d_bias,
         *split.arguments(threads // 32, threads * CHANNEL_MULTIPLE)),
        flops=multiply_flops(op),
    )  # fmt: skip
