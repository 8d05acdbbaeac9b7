"""Launches convolutions' weight and bias gradients (wgrad)."""

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.conv.algorithms import Algorithm, Groups, choose_algorithm
from cudacnn.kernels.cuda.conv.few_channels import norm_gradient
from cudacnn.kernels.cuda.conv.few_channels import tiles as few_channels
from cudacnn.kernels.cuda.conv.grouped import block_diagonal, depthwise, direct
from cudacnn.kernels.cuda.conv.options import wgrad_options, wgrad_shape
from cudacnn.kernels.cuda.conv.problem import WgradProblem
from cudacnn.kernels.cuda.conv.sm90.wgrad_tiles import WgradTile
from cudacnn.kernels.cuda.gemm import tiles
from cudacnn.kernels.cuda.gemm.tiles import GemmShape, SplitK, Tile
from cudacnn.kernels.cuda.launch import Call, GpuTarget, Launch, calls
from cudacnn.kernels.ops import ConvWeightGradient, PointwiseGradient, multiply_flops
from cudacnn.kernels.tensor import ceil_div


@calls.register
def _wgrad(op: ConvWeightGradient, target: GpuTarget) -> list[Call]:
    if not (op.d_weights or op.d_bias):
        return []
    problem = WgradProblem.of(op)
    if not (op.d_weights or op.accumulate) and problem.positions == 1:
        return calls(PointwiseGradient(op.dy, d_shift=op.d_bias), target)  # only a sum by channel
    groups = Groups(op.groups, op.x.channels, op.dy.channels, problem.positions)
    match choose_algorithm(groups, problem.geometry, target):
        case Algorithm.IMPLICIT_GEMM:
            return _implicit_gemm(problem, target)
        case Algorithm.DEPTHWISE if op.d_weights:
            return depthwise.wgrad(problem, target)
        case Algorithm.BLOCK_DIAGONAL if op.d_weights:
            return block_diagonal.wgrad(problem, groups, target)
        case _:  # also for a bias gradient alone
            return [direct.wgrad(problem, groups, target)]


def wgrad_through_norm(
    op: ConvWeightGradient, norm: PointwiseGradient, target: GpuTarget
) -> list[Call]:
    """The calls of a wgrad that computes dy as it loads; empty unless x has few channels."""
    problem = WgradProblem.of(op)
    geometry = problem.geometry.then_pooled() if norm.unpooling_after else problem.geometry
    if few_channels.supports(geometry, target) and norm_gradient.supports(norm):
        gemm = wgrad_shape(geometry, problem.rows, target)
        for _, tile in few_channels.wgrad_options(geometry, gemm, target, norm):
            if isinstance(tile, few_channels.FewChannelsTile) and tile.is_worth_compiling:
                return few_channels.wgrad(problem, gemm, tile, target, norm)
    return []


def _implicit_gemm(problem: WgradProblem, target: GpuTarget) -> list[Call]:
    op, geometry = problem.op, replace(problem.geometry, gemm_groups=problem.op.groups).flattened()
    problem = replace(problem, geometry=geometry)
    options = wgrad_options(geometry, problem.weight_rows, op.d_bias is not None, target)
    gemm, tile = tiles.choose(options, target)
    if isinstance(tile, few_channels.FewChannelsTile):
        return few_channels.wgrad(problem, gemm, tile, target)
    if isinstance(tile, WgradTile):
        return _wgmma_calls(problem, gemm, tile, target)
    return _cp_async_calls(problem, gemm, tile, target)


def _cp_async_calls(
    problem: WgradProblem, gemm: GemmShape, tile: Tile, target: GpuTarget
) -> list[Call]:
    op, geometry, split_k = problem.op, problem.geometry, tile.split_k
    splitting, results, reduction = problem.split(split_k, in_launch=tile.is_general)
    even_n = gemm.n % tile.n == 0 and not tile.is_general
    defines = geometry.defines() | tile.defines(target) | splitting | {"EVEN_N": even_n}
    if geometry.taps == 1:  # a network has these both with a folded batch norm's bias and without
        defines["HAS_BIAS"] = True
    counts = np.int32(problem.weight_rows), divisor(ceil_div(gemm.n, tile.n))
    launch = Launch(
        "conv/wgrad.cu",
        "wgrad",
        defines,
        (tile.count(gemm), split_k.splits),
        (tile.threads,),
        (op.x, op.dy, geometry.shape(), *results, *counts, *tile.split_k_arguments(gemm)),
        tile.shared_bytes(gemm, target),
        multiply_flops(op),
    )
    return [launch, *reduction]


def _wgmma_calls(
    problem: WgradProblem, gemm: GemmShape, tile: WgradTile, target: GpuTarget
) -> list[Call]:
    """One kernel serves with and without a bias; see sm90/wgrad.cuh."""
    op, geometry, splits = problem.op, problem.geometry, tile.split_k.splits
    splitting, results, reduction = problem.split(SplitK(splits, separate_reduce=True))
    defines = geometry.defines() | tile.defines(target) | tile.own_defines(geometry) | splitting
    counts = np.int32(problem.weight_rows), divisor(ceil_div(gemm.n, tile.n))
    launch = Launch(
        f"conv/sm90/wgrad_{tile.method}.cu",
        f"wgrad_{tile.method}",
        defines | {"HAS_BIAS": False, "EVEN_N": False, "KEEPS_SIZE": False},
        (tile.count(gemm), splits),
        (tile.threads,),
        (*tile.operands(geometry, op.x, op.dy), geometry.shape(), *results, *counts),
        tile.shared_bytes(gemm, target),
        multiply_flops(op),
        geometry.defines() | tile.choices(gemm),
    )
    return [launch, *reduction]
