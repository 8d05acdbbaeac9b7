"""Launches convolutions (fprop) and their input gradients (dgrad)."""

import math

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.conv.algorithms import Algorithm, Groups, choose_algorithm
from cudacnn.kernels.cuda.conv.epilogue import Moments
from cudacnn.kernels.cuda.conv.few_channels import tiles as few_channels
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.grouped import block_diagonal, depthwise, direct
from cudacnn.kernels.cuda.conv.options import fprop_dgrad_options
from cudacnn.kernels.cuda.conv.problem import ConvProblem
from cudacnn.kernels.cuda.conv.sm90.im2col import WgmmaTile
from cudacnn.kernels.cuda.elementwise.pointwise import SummedNorm
from cudacnn.kernels.cuda.gemm import tiles
from cudacnn.kernels.cuda.gemm.tiles import GemmShape, Tile
from cudacnn.kernels.cuda.launch import Argument, Call, Define, GpuTarget, Launch, calls
from cudacnn.kernels.cuda.norm.statistics import with_statistics
from cudacnn.kernels.ops import NO_ACTIVATION, Conv, ConvInputGradient, is_dense
from cudacnn.kernels.tensor import Tensor, ceil_div


@calls.register
def _fprop(op: Conv, target: GpuTarget) -> list[Call]:
    assert not op.preactivation or is_dense(op)
    launch, moments = _launch(ConvProblem.fprop(op), Groups.of(op), target)
    return with_statistics(launch, moments, (op.consumer or op).statistics, target)


@calls.register
def _dgrad(op: ConvInputGradient, target: GpuTarget) -> list[Call]:
    if op.consumer and op.consumer.batch_norm:
        return dgrad_with_sums(op, target).then_dx(target)
    return [_launch(ConvProblem.dgrad(op), Groups.of(op), target)[0]]


def dgrad_with_sums(op: ConvInputGradient, target: GpuTarget) -> SummedNorm:
    """Launches a dgrad whose epilogue takes the sums of its consumer, a batch norm's gradient."""
    assert op.consumer
    problem = ConvProblem.dgrad(op)
    rest = replace(op.consumer, dy=problem.epilogue.output, activation=NO_ACTIVATION, d_addend=None)
    return SummedNorm.of(*_launch(problem, Groups.of(op), target), rest)


def _launch(
    problem: ConvProblem, groups: Groups, target: GpuTarget
) -> tuple[Launch, Tensor | None]:
    """The launch, and the partial sums that it writes, if any."""
    match choose_algorithm(groups, problem.geometry, target):
        case Algorithm.IMPLICIT_GEMM:
            geometry = replace(problem.geometry, gemm_groups=groups.count).flattened()
            return _implicit_gemm(replace(problem, geometry=geometry), target)
        case Algorithm.DEPTHWISE:
            return depthwise.fprop_dgrad(problem, target)
        case Algorithm.BLOCK_DIAGONAL:
            return block_diagonal.fprop_dgrad(problem, groups, target)
        case Algorithm.DIRECT:
            return direct.fprop_dgrad(_without_moments(problem), groups, target), None


def _without_moments(problem: ConvProblem) -> ConvProblem:
    stages = tuple(stage for stage in problem.epilogue.stages if not isinstance(stage, Moments))
    return replace(problem, epilogue=replace(problem.epilogue, stages=stages))


def _implicit_gemm(problem: ConvProblem, target: GpuTarget) -> tuple[Launch, Tensor | None]:
    options = fprop_dgrad_options(problem.geometry, problem.epilogue.cost(target), target)
    gemm, tile = tiles.choose(options, target)
    if isinstance(tile, few_channels.FewChannelsTile):
        return few_channels.fprop(problem, gemm, tile, target)
    if isinstance(tile, WgmmaTile):
        return _wgmma_launch(problem, gemm, tile, target)
    return _cp_async_launch(problem, gemm, tile, target)


def _arguments(
    problem: ConvProblem, tile: Tile, partials: Tensor | None, blocks_m: int
) -> tuple[Argument, ...]:
    """The arguments that follow the operands, in every tier."""
    tiles_n = divisor(ceil_div(problem.geometry.destination_channels, tile.n))
    return *problem.arguments(partials), tiles_n, np.int32(blocks_m)


def _evenness(geometry: Geometry, tile: Tile) -> dict[str, Define]:
    """Whether K and N fill whole tiles, so that the kernel can leave out their bounds checks.

    A 1 x 1 convolution checks both if either needs it, so that more layers share a kernel. That
    adds little to a large tile's main loop, but much to a fully connected layer's short one.
    """
    if tile.is_general:
        return {"EVEN_K": False, "EVEN_N": False}
    even_k = geometry.source_channels // geometry.gemm_groups % tile.k == 0
    even_n = geometry.destination_channels % tile.n == 0
    if geometry.taps == 1 and geometry.pixels > geometry.batch:
        even_k = even_n = even_k and even_n
    return {"EVEN_K": even_k, "EVEN_N": even_n}


def _cp_async_launch(
    problem: ConvProblem, gemm: GemmShape, tile: Tile, target: GpuTarget
) -> tuple[Launch, Tensor | None]:
    blocks_m = ceil_div(gemm.m, tile.m)
    blocks_per_m = tile.count(gemm) // blocks_m
    # A single wave of persistent blocks leaves few partial sums to reduce. But a block keeps its
    # phase, and phases differ in length. And on Blackwell, ptxas spills if the largest tiles carry
    # their sums around a loop.
    would_spill = target.capability >= 100 and tile.accumulators > tiles.MANY_ACCUMULATORS
    sums = problem.epilogue.sums
    persistent = sums and gemm.batch == tile.split_k.splits == 1 and not would_spill
    if persistent:
        wave = tile.blocks_per_sm * target.multiprocessors
        blocks_m = min(blocks_m, max(wave // blocks_per_m, 1))
    splits_k = tile.split_k.splits > 1
    partials = problem.partial_sums(blocks_m * gemm.batch * (tile.warps_m if splits_k else 1))
    own = _evenness(problem.geometry, tile) | {"PERSISTENT": persistent, "SPLIT_K": splits_k}
    own["TWO_SOURCES"] = problem.second_source is not None
    if tile.is_general and problem.epilogue.staged_bytes(target) == 4:
        own["PADDED"] = True
    first_channels = np.int32(problem.source.channels)
    rest = *_arguments(problem, tile, partials, blocks_m), *tile.split_k_arguments(gemm)
    launch = Launch(
        "conv/fprop_dgrad.cu",
        "fprop_dgrad",
        problem.defines(target) | tile.defines(target) | tile.split_k.defines() | own,
        (blocks_m * blocks_per_m, tile.split_k.splits),
        (tile.threads,),
        (problem.source, problem.second_source, problem.weights, first_channels, *rest),
        tile.shared_bytes(gemm, target),
        problem.flops,
    )
    return launch, partials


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
    partials = problem.partial_sums(blocks_m)
    own = tile.fprop_dgrad_defines(geometry) | {"EVEN_N": False, "KEEPS_SIZE": False}
    if problem.epilogue.only_pools:  # a batch norm follows, so evaluation shares training's kernel
        own["SUMS"] = True
    launch = Launch(
        f"conv/sm90/fprop_dgrad_{tile.method}.cu",
        f"fprop_dgrad_{tile.method}",
        problem.defines(target) | tile.defines(target) | own,
        (blocks_m * tiles_n,),
        (tile.threads,),
        (*tile.fprop_dgrad_operands(problem), *_arguments(problem, tile, partials, blocks_m)),
        tile.shared_bytes(gemm, target),
        problem.flops,
        tile.choices(gemm),
    )
    return launch, partials
