"""Launches convolutions (fprop) and their input gradients (dgrad)."""

import math
from dataclasses import replace

from cudacnn.kernels.cuda.conv.algorithms import Algorithm, Groups, choose_algorithm
from cudacnn.kernels.cuda.conv.grouped import block_diagonal, depthwise, direct
from cudacnn.kernels.cuda.conv.problem import ConvProblem
from cudacnn.kernels.cuda.conv.sm90 import halo, im2col
from cudacnn.kernels.cuda.conv.sm90.im2col import WgmmaTile
from cudacnn.kernels.cuda.gemm import tiles
from cudacnn.kernels.cuda.gemm.tiles import GemmShape, Tile
from cudacnn.kernels.cuda.launch import Call, GpuTarget, Launch, TiledMap, calls, ceil_div
from cudacnn.kernels.cuda.norm.statistics import finish_statistics, statistics_calls
from cudacnn.kernels.ops import Conv, ConvInputGradient
from cudacnn.kernels.tensor import Tensor


@calls.register
def _fprop(op: Conv, target: GpuTarget) -> list[Call]:
    launch, moments = _launch(ConvProblem.fprop(op), Groups.of(op), target)
    if not op.statistics:
        return [launch]
    if moments:
        return [launch, *finish_statistics(op.statistics, moments, target)]
    return [launch, *statistics_calls(op.statistics, target)]


@calls.register
def _dgrad(op: ConvInputGradient, target: GpuTarget) -> list[Call]:
    return [_launch(ConvProblem.dgrad(op), Groups.of(op), target)[0]]


def _launch(
    problem: ConvProblem, groups: Groups, target: GpuTarget
) -> tuple[Launch, Tensor | None]:
    """The launch, and the partial moments that it writes, if any."""
    match choose_algorithm(groups, problem.geometry, target):
        case Algorithm.IMPLICIT_GEMM:
            geometry = replace(problem.geometry, gemm_groups=groups.count).flattened()
            return _implicit_gemm(replace(problem, geometry=geometry), target)
        case Algorithm.DEPTHWISE:
            return depthwise.fprop_dgrad(problem, target)
        case Algorithm.BLOCK_DIAGONAL:
            return block_diagonal.fprop_dgrad(problem, groups, target)
        case Algorithm.DIRECT:
            return direct.fprop_dgrad(replace(problem, step=None), groups, target), None


def _implicit_gemm(problem: ConvProblem, target: GpuTarget) -> tuple[Launch, Tensor | None]:
    geometry = problem.geometry
    window_size = geometry.taps * geometry.source_channels // geometry.gemm_groups
    k = ceil_div(window_size, geometry.phases)  # on average
    gemm = GemmShape(
        geometry.pixels,
        geometry.destination_channels,
        k,
        geometry.phases,
        problem.staged_bytes(target),
    )
    options = [(gemm, t) for t in tiles.gemm_tiles(gemm, target) if geometry.tile_fits_group(t.n)]
    if im2col.supports(geometry, target):
        padded = replace(gemm, k=ceil_div(im2col.padded_window_size(geometry), geometry.phases))
        options += [(padded, tile) for tile in im2col.fprop_dgrad_tiles(padded, target)]
        options += [(padded, tile) for tile in halo.fprop_dgrad_tiles(geometry, padded, target)]
    gemm, tile = tiles.choose(options, target)
    if isinstance(tile, WgmmaTile):
        return _wgmma_launch(problem, gemm, tile, target)
    return _cp_async_launch(problem, gemm, tile, target)


def _cp_async_launch(
    problem: ConvProblem, gemm: GemmShape, tile: Tile, target: GpuTarget
) -> tuple[Launch, Tensor | None]:
    blocks_m = ceil_div(gemm.m, tile.m)
    blocks_per_m = tile.count(gemm) // blocks_m
    # A single wave of persistent blocks leaves few partial moments to reduce. On Blackwell, though,
    # ptxas spills if the largest tiles carry their moments around a loop.
    would_spill = target.capability >= 100 and tile.accumulators > tiles.MANY_ACCUMULATORS
    if problem.step and tile.split_k.splits == 1 and not would_spill:
        wave = tile.blocks_per_sm * target.multiprocessors
        blocks_m = min(blocks_m, max(wave // blocks_per_m, 1))
    moments = problem.partial_moments(blocks_m * tile.warps_m)
    operands = problem.source, problem.weights
    defines = problem.defines(target) | tile.defines(target) | tile.split_k.defines()
    launch = Launch(
        "conv/fprop_dgrad.cu",
        "fprop_dgrad",
        defines | {"BLOCKS_M": blocks_m},
        (blocks_m * blocks_per_m, tile.split_k.splits),
        (tile.threads,),
        (*operands, *problem.epilogue, problem.step, moments, *tile.split_k_arguments(gemm)),
        tile.shared_bytes(gemm, target),
        problem.flops,
    )
    return launch, moments


def _wgmma_launch(
    problem: ConvProblem, gemm: GemmShape, tile: WgmmaTile, target: GpuTarget
) -> tuple[Launch, Tensor | None]:
    geometry = problem.geometry
    tiles_n = ceil_div(gemm.n, tile.n)
    blocks_m = tile.count(gemm) // tiles_n
    wave_m = max(tile.blocks_per_sm * target.multiprocessors // tiles_n, 1)
    if blocks_m > wave_m:
        # Phases differ in their number of taps. With a stride that is coprime to their count, each
        # persistent block cycles through all of them, which balances the load.
        blocks_m = next(n for n in range(wave_m, 0, -1) if math.gcd(n, geometry.phases) == 1)
    moments = problem.partial_moments(blocks_m * tile.warps)
    source = tile.source_map(geometry, problem.source, tile.m)
    weight_shape = geometry.taps, geometry.in_channels, geometry.out_channels
    weights = TiledMap(problem.weights, weight_shape, (1, im2col.BLOCK, im2col.BLOCK))
    defines = problem.defines(target) | tile.defines(target) | im2col.corner_defines(geometry)
    launch = Launch(
        f"conv/sm90/fprop_dgrad_{tile.method}.cu",
        f"fprop_dgrad_{tile.method}",
        defines | {"BLOCKS_M": blocks_m},
        (blocks_m * tiles_n,),
        (tile.threads,),
        (source, weights, *problem.epilogue, problem.step, moments),
        tile.shared_bytes(gemm, target),
        problem.flops,
    )
    return launch, moments
