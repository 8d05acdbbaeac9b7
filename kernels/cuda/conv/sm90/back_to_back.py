"""Launches the operations of kernels/ops/back_to_back.py. Other tiers run their parts in turn."""

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.common.functions import function_defines
from cudacnn.kernels.cuda.conv.problem import ConvProblem, WgradProblem
from cudacnn.kernels.cuda.conv.sm90.im2col import (
    BARRIER_BYTES,
    BLOCK,
    ROW_BYTES,
    WgmmaTile,
    corner_defines,
)
from cudacnn.kernels.cuda.gemm.tiles import SplitK
from cudacnn.kernels.cuda.launch import (
    Argument,
    Call,
    GpuTarget,
    Launch,
    TiledMap,
    calls,
    in_turn,
    matrix_shape,
)
from cudacnn.kernels.cuda.norm.statistics import with_statistics
from cudacnn.kernels.ops import (
    NO_ACTIVATION,
    BackToBack,
    BackToBackConvs,
    BackToBackGradients,
    PointwiseGradient,
    multiply_flops,
)
from cudacnn.kernels.tensor import Real, Tensor, ceil_div

BLOCK_BYTES = BLOCK * ROW_BYTES
TILE = WgmmaTile.of(2 * BLOCK, 2 * BLOCK, consumers=2)
AFFINE_BYTES = 8 * BackToBack.MAX_WIDE


@calls.register
def _fprops(op: BackToBackConvs, target: GpuTarget) -> list[Call]:
    if target.tier != "wgmma":
        return in_turn(op, target)
    first, problem = op.first, ConvProblem.fprop(op.second)
    geometry, epilogue = problem.geometry, problem.epilogue
    tile = replace(TILE, n=ceil_div(geometry.out_channels, TILE.n) * TILE.n)
    stage_bytes = (tile.m + 2 * BLOCK + tile.n) * ROW_BYTES
    others = tile.m * BLOCK * epilogue.staged_bytes(target) + BARRIER_BYTES + AFFINE_BYTES
    stages = (target.shared_bytes - others) // stage_bytes
    blocks = min(ceil_div(geometry.pixels, tile.m), target.multiprocessors)
    partials = problem.partial_sums(blocks)

    second_block = (0, first.x.channels) if first.second_source else (BLOCK, BLOCK)
    loaded = first.x, first.second_source or first.x, first.weights, first.addend or first.x
    arguments = (
        *map(_matrix_map, (*loaded, problem.weights)),
        *map(np.int32, (*second_block, first.addend is not None)),
        first.scale, first.bias, first.y, first.preactivation, first.mask,
        *problem.arguments(partials),
    )  # fmt: skip
    own = {"STAGES": stages, "FIRST_FUNCTION": first.function.name, "EVEN_N": False}
    own["SAVES_PREACTIVATION"] = first.preactivation is not None
    launch = Launch(
        "conv/sm90/fprop_back_to_back.cu",
        "fprop_back_to_back",
        problem.defines(target) | tile.defines(target) | corner_defines(geometry) | own,
        (blocks,),
        (tile.threads,),
        arguments,
        others + stages * stage_bytes,
        multiply_flops(first) + problem.flops,
    )
    return with_statistics(launch, partials, op.second.statistics, target)


@calls.register
def _gradients(op: BackToBackGradients, target: GpuTarget) -> list[Call]:
    return _fused_gradients(op, None, target) if target.tier == "wgmma" else in_turn(op, target)


def gradients_through_norm(
    op: BackToBackGradients, norm: PointwiseGradient, target: GpuTarget
) -> list[Call]:
    """The calls that apply the norm's gradient as they load dy; empty if the kernel cannot.

    A bias rules it out, since the warps that sum one would read dy before the norm has changed it.
    """
    is_plain = norm.activation == NO_ACTIVATION and not (norm.unpooling or norm.consumer)
    fits = is_plain and norm.dy.dtype is norm.like_x.dtype is Real.WORKING and not op.wgrad.d_bias
    return _fused_gradients(op, norm, target) if fits and target.tier == "wgmma" else []


def _fused_gradients(
    op: BackToBackGradients, norm: PointwiseGradient | None, target: GpuTarget
) -> list[Call]:
    dgrad, geometry = op.dgrad, WgradProblem.of(op.wgrad).geometry
    tiles = ceil_div(geometry.in_channels, TILE.m)
    splits = min(max(target.multiprocessors // tiles, 1), ceil_div(geometry.pixels, BLOCK))
    wgrads = op.wgrad, op.first_wgrad, op.shortcut_wgrad or op.first_wgrad
    problems = {wgrad: WgradProblem.of(wgrad) for wgrad in wgrads}
    split = {w: each.split(SplitK(splits, separate_reduce=True)) for w, each in problems.items()}
    results: list[Argument] = []
    for wgrad in wgrads:
        results += *split[wgrad].results, np.int32(problems[wgrad].weight_rows)

    addend, dy = dgrad.addend or dgrad.preactivation, (norm or dgrad).dy
    loaded = dy, op.wgrad.x, addend or dy, wgrads[1].x, wgrads[2].x, norm.like_x if norm else dy
    shortcut_channel = np.int32(0 if op.shortcut_wgrad else BLOCK)
    sizes = shortcut_channel, np.uint32(dgrad.addend_stride if addend else 0), divisor(1)
    arguments = (
        *map(_matrix_map, (*loaded, dgrad.weights)), geometry.shape(), dgrad.dx, *results, *sizes,
        *_norm_arguments(norm),
    )  # fmt: skip
    stage_bytes = (10 if norm else 8) * BLOCK_BYTES
    others = 4 * BLOCK_BYTES + ROW_BYTES + BARRIER_BYTES
    stages = (target.shared_bytes - others) // stage_bytes
    defines = geometry.defines() | TILE.defines(target) | corner_defines(geometry)
    defines |= split[op.wgrad].defines | function_defines(dgrad.activation.function, None)
    own = {"STAGES": stages, "AT_PREACTIVATION": dgrad.preactivation is not None}
    launch = Launch(
        "conv/sm90/gradients_back_to_back.cu",
        "gradients_back_to_back",
        defines | own | {"THROUGH_NORM": bool(norm), "HAS_BIAS": False, "EVEN_N": False},
        (tiles, splits),
        (TILE.threads,),
        arguments,
        others + stages * stage_bytes,
        sum(map(multiply_flops, op.parts)),
    )
    return [launch, *(reduction for each in split.values() for reduction in each.launches)]


def _norm_arguments(norm: PointwiseGradient | None) -> tuple[Argument, ...]:
    if not (norm and (saved := norm.batch_norm)):
        return (None,) * 6
    return saved.scale, saved.mean, saved.inverse_std, norm.d_shift, norm.d_scale, saved.step


def _matrix_map(tensor: Tensor) -> TiledMap:
    """A TMA map of a tensor as a matrix, with a row for each pixel or each input channel."""
    return TiledMap(tensor, (1, *matrix_shape(tensor)), (1, BLOCK, BLOCK))
