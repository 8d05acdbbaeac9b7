"""Launches the direct kernels, for the grouped and unshared convolutions that no others take."""

import numpy as np

from cudacnn.kernels.cuda.common.packs import PACK
from cudacnn.kernels.cuda.conv.algorithms import Groups
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.problem import ConvProblem, WgradProblem
from cudacnn.kernels.cuda.gemm.tiles import SplitK
from cudacnn.kernels.cuda.launch import Define, GpuTarget, Launch
from cudacnn.kernels.ops import multiply_flops
from cudacnn.kernels.tensor import ceil_div

THREADS = 128
BLOCKS_PER_SM = 8
MIN_PIXELS_PER_SPLIT = 32  # with fewer, reducing the splits costs more than they save


def fprop_dgrad(problem: ConvProblem, groups: Groups, target: GpuTarget) -> Launch:
    geometry = problem.geometry
    packs = geometry.phases * geometry.pixels * geometry.destination_channels // PACK
    return Launch(
        "conv/grouped/fprop_dgrad_direct.cu",
        "fprop_dgrad_direct",
        problem.defines(target) | _defines(groups, geometry, target),
        (ceil_div(packs, THREADS),),
        (THREADS,),
        (problem.source, problem.weights, geometry.shape(), *problem.epilogue.arguments),
        flops=problem.flops,
    )


def wgrad(problem: WgradProblem, groups: Groups, target: GpuTarget) -> Launch:
    op, geometry, positions = problem.op, problem.geometry, problem.positions
    blocks = ceil_div(positions * problem.rows * geometry.out_channels // PACK, THREADS)
    splits_to_fill_gpu = BLOCKS_PER_SM * target.multiprocessors // blocks
    max_splits = geometry.pixels // positions // MIN_PIXELS_PER_SPLIT
    split_k = SplitK(max(min(splits_to_fill_gpu, max_splits), 1))
    workspace, counters = split_k.arguments(blocks * THREADS // 32, blocks * THREADS * PACK)
    gradients = op.d_weights, op.d_bias, np.int32(problem.weight_rows)
    defines = problem.defines() | geometry.defines() | _defines(groups, geometry, target)
    return Launch(
        "conv/grouped/wgrad_direct.cu",
        "wgrad_direct",
        defines | split_k.defines(),
        (blocks, split_k.splits),
        (THREADS,),
        (op.x, op.dy, geometry.shape(), *gradients, workspace, counters),
        flops=multiply_flops(op),
    )


def _defines(groups: Groups, geometry: Geometry, target: GpuTarget) -> dict[str, Define]:
    """The defines of direct.cuh."""
    return {
        "WORKING_TYPE": target.type_name(None),
        "THREADS": THREADS,
        "POSITIONS": groups.positions,
        "GROUPS": groups.count,
        "GROUP_IN": groups.inputs,
        "GROUP_OUT": groups.outputs,
        "WEIGHT_INPUTS": geometry.in_channels if groups.count == 1 else groups.inputs,
    }
