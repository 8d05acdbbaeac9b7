"""Launches convolutions' weight and bias gradients (wgrad)."""

from dataclasses import replace

import numpy as np

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.conv.algorithms import Algorithm, Groups, choose_algorithm
from cudacnn.kernels.cuda.conv.grouped import block_diagonal, depthwise, direct
from cudacnn.kernels.cuda.conv.problem import WgradProblem
from cudacnn.kernels.cuda.conv.sm90 import halo, im2col
from cudacnn.kernels.cuda.gemm import tiles
from cudacnn.kernels.cuda.gemm.tiles import GemmShape, SplitK
from cudacnn.kernels.cuda.launch import Argument, Call, GpuTarget, Launch, calls, ceil_div
from cudacnn.kernels.ops import ConvWeightGradient, PointwiseGradient, multiply_flops

# Below this, the launch of a separate reduction would cost more than it saves.
SEPARATE_REDUCE_FLOPS = 2e9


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


def _implicit_gemm(problem: WgradProblem, target: GpuTarget) -> list[Call]:
    op, geometry = problem.op, replace(problem.geometry, gemm_groups=problem.op.groups).flattened()
    sizes = problem.rows, geometry.out_channels, geometry.pixels
    gemm = GemmShape(*sizes, windows_along_k=geometry.taps > 1)
    options = [(gemm, t) for t in tiles.gemm_tiles(gemm, target) if geometry.tile_fits_group(t.n)]
    if op.d_weights and im2col.supports(geometry, target):
        padded = replace(gemm, m=im2col.padded_window_size(geometry) + (op.d_bias is not None))
        options += [(padded, tile) for tile in im2col.wgrad_tiles(padded, target)]
        if not op.d_bias:
            options += [(padded, tile) for tile in halo.wgrad_tiles(geometry, padded, target)]
    if 2 * gemm.m * gemm.n * gemm.k >= SEPARATE_REDUCE_FLOPS:
        options += [
            (shape, replace(tile, split_k=SplitK(tile.split_k.splits, separate_reduce=True)))
            for shape, tile in options
            if tile.split_k.splits > 1
        ]
    gemm, tile = tiles.choose(
        [option for option in options if not option[1].split_k_spills], target
    )

    folder, kernel, split_k = "conv", "wgrad", tile.split_k
    defines = problem.defines() | geometry.defines() | tile.defines(target) | split_k.defines()
    defines["EVEN_N"] = gemm.n % tile.n == 0
    operands: tuple[Argument, Argument] = op.x, op.dy
    if isinstance(tile, im2col.WgmmaTile):
        folder, kernel = "conv/sm90", f"wgrad_{tile.method}"
        defines |= im2col.window_defines(geometry)
        operands = tile.source_map(geometry, op.x, im2col.BLOCK), tile.dy_map(geometry, op.dy)
    workspace = problem.workspace(split_k.splits)
    results = (workspace, None) if split_k.separate_reduce else (op.d_weights, op.d_bias)
    counts = np.int32(problem.weight_rows), divisor(ceil_div(gemm.n, tile.n))
    launch = Launch(
        f"{folder}/{kernel}.cu",
        kernel,
        defines,
        (tile.count(gemm), split_k.splits),
        (tile.threads,),
        (*operands, geometry.shape(), *results, *counts, *tile.split_k_arguments(gemm)),
        tile.shared_bytes(gemm, target),
        multiply_flops(op),
    )
    return [launch, problem.reduce(workspace)] if split_k.separate_reduce else [launch]
