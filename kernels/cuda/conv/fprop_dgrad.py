"""Launches convolutions and their input gradients."""

import math
from dataclasses import replace

from cudacnn.kernels.cuda.conv.geometry import DIRECT_THREADS, group_defines
from cudacnn.kernels.cuda.conv.problem import Pass
from cudacnn.kernels.cuda.conv.sm90 import hopper, strip
from cudacnn.kernels.cuda.conv.sm90.hopper import HopperTile
from cudacnn.kernels.cuda.gemm import tiles
from cudacnn.kernels.cuda.gemm.tiles import GemmShape, Tile
from cudacnn.kernels.cuda.launch import (
    CHANNEL_MULTIPLE,
    Call,
    GpuTarget,
    Launch,
    TiledMap,
    calls,
    ceil_div,
)
from cudacnn.kernels.cuda.norm.statistics import finish_statistics, statistics_calls
from cudacnn.kernels.ops import Conv, ConvInputGradient
from cudacnn.kernels.tensor import Tensor


@calls.register
def _forward(op: Conv, target: GpuTarget) -> list[Call]:
    if _is_sparse(op):
        launch = _direct(replace(Pass.forward(op), step=None), op.x, op.y, op.groups, target)
        return [launch, *(statistics_calls(op.statistics, target) if op.statistics else [])]
    launch, moments = _dense(Pass.forward(op), target)
    if op.statistics and moments:
        return [launch, *finish_statistics(op.statistics, moments, target)]
    return [launch]


@calls.register
def _input_gradient(op: ConvInputGradient, target: GpuTarget) -> list[Call]:
    if _is_sparse(op):
        return [_direct(Pass.backward(op), op.dx, op.dy, op.groups, target)]
    return [_dense(Pass.backward(op), target)[0]]


def _is_sparse(op: Conv | ConvInputGradient) -> bool:
    return op.groups > 1 or op.weights.shape[0] > 1


def _dense(work: Pass, target: GpuTarget) -> tuple[Launch, Tensor | None]:
    """The launch, and the partial moments that it leaves."""
    geometry = work.geometry.flattened()
    work = replace(work, geometry=geometry)
    depth = ceil_div(geometry.taps * geometry.source_channels, geometry.classes)
    product = GemmShape(
        geometry.pixels, geometry.columns, depth, geometry.classes, work.slab_width(target)
    )
    options = [(product, tile) for tile in tiles.gemm_tiles(product, target)]
    if hopper.suits(geometry, target):
        blocked = replace(product, depth=ceil_div(hopper.blocked_depth(geometry), geometry.classes))
        options += [(blocked, tile) for tile in hopper.conv_tiles(blocked, target)]
        options += [(blocked, tile) for tile in strip.conv_tiles(geometry, blocked, target)]
    product, tile = tiles.choose(options, target)
    if isinstance(tile, HopperTile):
        return _by_tma(work, product, tile, target)
    return _by_threads(work, product, tile, target)


def _by_threads(
    work: Pass, product: GemmShape, tile: Tile, target: GpuTarget
) -> tuple[Launch, Tensor | None]:
    walkers = ceil_div(product.rows, tile.m)
    teams = tile.count(product) // walkers
    if work.step and tile.split.parts == 1:  # one wave of blocks leaves few moments to add up
        walkers = min(walkers, max(tile.resident * target.multiprocessors // teams, 1))
    moments = work.moments(walkers * tile.warps_m)
    partials, counters = tile.split_arguments(product)
    return Launch(
        "conv/fprop_dgrad.cu",
        "conv",
        work.defines(target) | tile.defines(target) | {"WALKERS": walkers},
        (walkers * teams, tile.split.parts),
        (tile.threads,),
        (work.source, work.weights, *work.epilogue, work.step, moments, partials, counters),
        tile.shared_bytes(product, target),
        work.flops,
    ), moments


def _by_tma(
    work: Pass, product: GemmShape, tile: HopperTile, target: GpuTarget
) -> tuple[Launch, Tensor | None]:
    geometry = work.geometry
    column_tiles = ceil_div(geometry.columns, tile.n)
    walkers = tile.count(product) // column_tiles
    places = max(tile.resident * target.multiprocessors // column_tiles, 1)
    if walkers > places:  # classes differ in their taps, so each walker must meet them all
        walkers = next(n for n in range(places, 0, -1) if math.gcd(n, geometry.classes) == 1)
    moments = work.moments(walkers * tile.warps)
    source = tile.source_map(geometry, work.source, tile.m)
    filters = geometry.taps, geometry.in_channels, geometry.out_channels
    weights = TiledMap(work.weights, filters, (1, hopper.BLOCK, hopper.BLOCK))
    defines = work.defines(target) | tile.defines(target) | hopper.corner_defines(geometry)
    return Launch(
        f"conv/sm90/conv_{tile.family}.cu",
        f"conv_{tile.family}",
        defines | {"WALKERS": walkers},
        (walkers * column_tiles,),
        (tile.threads,),
        (source, weights, *work.epilogue, work.step, moments),
        tile.shared_bytes(product, target),
        work.flops,
    ), moments


def _direct(work: Pass, x: Tensor, y: Tensor, groups: int, target: GpuTarget) -> Launch:
    geometry = work.geometry
    packs = geometry.classes * geometry.pixels * geometry.columns // CHANNEL_MULTIPLE
    return Launch(
        "conv/grouped/fprop_dgrad.cu",
        "conv_direct",
        work.defines(target) | group_defines(x, y, groups, work.weights.shape[0], target),
        (ceil_div(packs, DIRECT_THREADS),),
        (DIRECT_THREADS,),
        (work.source, work.weights, *work.epilogue),
        flops=work.flops,
    )
