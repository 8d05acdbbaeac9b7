"""Launches convolutions in narrow groups on the tensor cores; see block_diagonal.cuh."""

import numpy as np

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.conv.algorithms import DIAGONAL_BLOCK, Groups
from cudacnn.kernels.cuda.conv.problem import ConvProblem, WgradProblem, blocks_along_rows
from cudacnn.kernels.cuda.launch import Call, Define, GpuTarget, Launch
from cudacnn.kernels.ops import multiply_flops
from cudacnn.kernels.tensor import Tensor, ceil_div

WARPS, THREADS = 4, 128
FPROP_BLOCKS_PER_SM, WGRAD_BLOCKS_PER_SM = 3, 2  # the most at which no register spills
TILE_M = 64
K_TILE, MIN_K_TILES_PER_SPLIT = 32, 4


def fprop_dgrad(
    problem: ConvProblem, groups: Groups, target: GpuTarget
) -> tuple[Launch, Tensor | None]:
    geometry = problem.geometry
    channel_blocks = ceil_div(geometry.out_channels, DIAGONAL_BLOCK)
    tiles = ceil_div(ceil_div(geometry.pixels, TILE_M) * geometry.phases, WARPS)
    blocks = blocks_along_rows(tiles, channel_blocks, FPROP_BLOCKS_PER_SM, target)
    moments = problem.partial_sums(blocks)
    own = _defines(groups, FPROP_BLOCKS_PER_SM, target) | {"TILE_M": TILE_M}
    launch = Launch(
        "conv/grouped/fprop_dgrad_block_diagonal.cu",
        "fprop_dgrad_block_diagonal",
        problem.defines(target) | own,
        (channel_blocks, blocks),
        (THREADS,),
        (problem.source, problem.weights, *problem.arguments(moments)),
        shared_bytes=geometry.taps * DIAGONAL_BLOCK**2 * 2,
        flops=problem.flops,
    )
    return launch, moments


def wgrad(problem: WgradProblem, groups: Groups, target: GpuTarget) -> list[Call]:
    op, geometry = problem.op, problem.geometry
    tile_taps = next(n for n in (3, 2, 1) if geometry.taps % n == 0)  # 32 accumulators each
    channel_blocks = ceil_div(geometry.out_channels, DIAGONAL_BLOCK)
    split_warps = channel_blocks * geometry.taps // tile_taps
    wave = WGRAD_BLOCKS_PER_SM * target.multiprocessors * WARPS
    splits = max(min(wave // split_warps, geometry.pixels // (K_TILE * MIN_K_TILES_PER_SPLIT)), 1)
    workspace = problem.workspace(splits)
    own = {"TILE_TAPS": tile_taps, "HAS_BIAS": op.d_bias is not None}
    launch = Launch(
        "conv/grouped/wgrad_block_diagonal.cu",
        "wgrad_block_diagonal",
        geometry.defines() | _defines(groups, WGRAD_BLOCKS_PER_SM, target) | own,
        (ceil_div(splits * split_warps, WARPS),),
        (THREADS,),
        (op.x, op.dy, geometry.shape(), workspace, np.int32(splits), divisor(channel_blocks)),
        flops=multiply_flops(op),
    )
    return [launch, problem.reduce(workspace)]


def _defines(groups: Groups, blocks_per_sm: int, target: GpuTarget) -> dict[str, Define]:
    """The defines of block_diagonal.cuh."""
    return {
        "WORKING_TYPE": target.type_name(None),
        "GROUP_SIZE": groups.inputs,
        "EVEN_N": groups.out_channels % DIAGONAL_BLOCK == 0,
        "TURING": target.is_turing,
        "THREADS": THREADS,
        "BLOCKS_PER_SM": blocks_per_sm,
    }
