"""Launches convolutions' weight and bias gradients (wgrad)."""

from dataclasses import replace

import numpy as np

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.conv.algorithms import Algorithm, Groups, choose_algorithm
from cudacnn.kernels.cuda.conv.few_channels import tiles as few_channels
from cudacnn.kernels.cuda.conv.grouped import block_diagonal, depthwise, direct
from cudacnn.kernels.cuda.conv.options import wgrad_options
from cudacnn.kernels.cuda.conv.problem import WgradProblem
from cudacnn.kernels.cuda.conv.sm90.im2col import WgmmaTile
from cudacnn.kernels.cuda.gemm import tiles
from cudacnn.kernels.cuda.launch import Argument, Call, Defines, GpuTarget, Launch, calls, ceil_div
from cudacnn.kernels.ops import ConvWeightGradient, PointwiseGradient, multiply_flops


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
    options = wgrad_options(geometry, problem.weight_rows, op.d_bias is not None, target)
    gemm, tile = tiles.choose(options, target)
    if isinstance(tile, few_channels.FewChannelsTile):
        return few_channels.wgrad(problem, gemm, tile, target)

    folder, kernel, split_k = "conv", "wgrad", tile.split_k
    defines = problem.defines() | geometry.defines() | tile.defines(target) | split_k.defines()
    defines["EVEN_N"] = gemm.n % tile.n == 0
    if tile.is_general:
        defines |= {"EVEN_N": False, "SPLIT_K": True}
    operands: tuple[Argument, ...] = op.x, op.dy
    choices: Defines = {}
    if isinstance(tile, WgmmaTile):
        folder, kernel = "conv/sm90", f"wgrad_{tile.method}"
        defines |= tile.wgrad_defines(geometry) | {"EVEN_N": False}
        operands, choices = tile.wgrad_operands(geometry, op.x, op.dy), tile.choices(gemm)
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
        choices,
    )
    return [launch, problem.reduce(workspace)] if split_k.separate_reduce else [launch]
