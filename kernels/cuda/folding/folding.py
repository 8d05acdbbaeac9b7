"""Launches the operations of kernels/ops/folding.py."""

import math

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.packs import PACK, element_types
from cudacnn.kernels.cuda.conv.problem import WgradProblem
from cudacnn.kernels.cuda.gemm.tiles import RESERVED_BYTES, TURING_STAGES, Tile, element_bytes
from cudacnn.kernels.cuda.launch import (
    Argument,
    Call,
    Defines,
    GpuTarget,
    Launch,
    calls,
    matrix_shape,
)
from cudacnn.kernels.ops import (
    ConvStatistics,
    ConvStatisticsGradient,
    ConvWeightGradient,
    FoldedGradient,
    ScaleWeights,
    Window,
)
from cudacnn.kernels.tensor import Real, Tensor, ceil_div

THREADS = 512
SMALL_TILE, LARGE_TILE = 32, 64
GRAM_OPERAND_BYTES = 8192  # of a k-tile, which is four 16-byte loads for each thread
GRAM_BLOCKS_PER_SM = {SMALL_TILE: 6, LARGE_TILE: 4}  # these, not a pipeline, hide the loads


@calls.register
def _conv_statistics(op: ConvStatistics, target: GpuTarget) -> list[Call]:
    inputs, outputs = matrix_shape(op.weights)
    gram = Tensor("Gram matrix", (1, 1, inputs, inputs), Real.FULL)
    sums = Tensor("column sums", (inputs,), Real.FULL)
    pixels = math.prod(op.x.shape[1:-1])
    tensors = (
        gram, sums, op.weights, op.bias, op.step, op.gamma, op.beta, op.running_mean,
        op.running_variance, op.mean, op.inverse_std, op.scale, op.shift, op.input_mean,
        op.covariance,
    )  # fmt: skip
    sizes = map(np.int32, (inputs, op.weights.channels, pixels))
    arguments = *tensors, *sizes, np.float32(op.epsilon), np.float32(op.momentum)
    blocks, flops = outputs // PACK, 2 * op.weights.size * op.x.channels
    finish = _launch("statistics", "conv_statistics", op.weights, target, blocks, arguments)
    finish = replace(finish, shared_bytes=4 * (PACK + 1) * inputs, flops=flops)
    return [*_gram(op, gram, sums, target), finish]


def _gram(op: ConvStatistics, gram: Tensor, sums: Tensor, target: GpuTarget) -> list[Call]:
    x, norm = op.x, op.producer
    tensors = (norm.x, norm.scale, norm.shift, x) if norm else (x, None, None, None)
    side = SMALL_TILE if x.channels <= SMALL_TILE else LARGE_TILE
    k = GRAM_OPERAND_BYTES // (side * element_bytes(target))
    fitting = target.shared_bytes // (2 * GRAM_OPERAND_BYTES + RESERVED_BYTES)
    blocks_per_sm = min(GRAM_BLOCKS_PER_SM[side], fitting)
    tile = Tile(side, side, 2, 2, k, TURING_STAGES, blocks_per_sm)  # it uses only one stage
    tiles = math.comb(ceil_div(x.channels, side) + 1, 2)
    images, pixels = x.shape[0], math.prod(x.shape[1:-1])
    wave = blocks_per_sm * target.multiprocessors
    splits = min(max(wave // tiles, 1), ceil_div(images * pixels, 2 * k))
    as_wgrad = WgradProblem.of(ConvWeightGradient(x, x, gram, sums, Window()))
    partials = as_wgrad.workspace(splits)
    sizes = np.int32(images * pixels), np.int32(gram.channels), np.int32(pixels)
    launch = Launch(
        "folding/gram.cu",
        "gram",
        tile.defines(target) | {"ONE_TILE": side == SMALL_TILE},
        (tiles, splits),
        (tile.threads,),
        (*tensors, op.step, partials, *sizes),
        2 * GRAM_OPERAND_BYTES,
        x.size * (x.channels + 1),
    )
    return [launch, as_wgrad.reduce(partials)]


@calls.register
def _scale_weights(op: ScaleWeights, target: GpuTarget) -> list[Call]:
    launches: list[Call] = []
    first_row = 0
    for weights, scale in zip(op.weights, op.scales, strict=True):
        rows, outputs = matrix_shape(weights)
        sizes = np.int32(first_row), np.int32(rows), np.int32(outputs)
        blocks, arguments = ceil_div(rows * outputs, PACK * THREADS), (weights, scale, op.scaled)
        launches.append(
            _launch("gradient", "scale_weights", weights, target, blocks, arguments + sizes)
        )
        first_row += rows
    return launches


@calls.register
def _folded_gradient(op: FoldedGradient, target: GpuTarget) -> list[Call]:
    return [_gradient_launch(op, target, 0, (None,) * 5)]


@calls.register
def _conv_statistics_gradient(op: ConvStatisticsGradient, target: GpuTarget) -> list[Call]:
    sloped = op.weights.like("sloped weights") if op.dgrad_weights else None
    statistics = op.step, op.input_mean, op.covariance, op.dgrad_weights, sloped
    first = _gradient_launch(op, target, op.pixels, statistics)
    if not op.dgrad_weights:
        return [first]

    inputs, outputs = matrix_shape(op.weights)
    k, stages = 128 // element_bytes(target), TURING_STAGES if target.is_turing else 5
    tile = Tile(SMALL_TILE, SMALL_TILE, 2, 2, k, stages)
    file, defines, block = "folding/dgrad_weights.cu", tile.defines(target), (tile.threads,)
    sizes = np.int32(inputs), np.int32(outputs)
    product = Launch(
        file,
        "input_weights",
        defines,
        (ceil_div(inputs, SMALL_TILE),) * 2,
        block,
        (sloped, op.weights, op.dgrad_weights, *sizes),
        tile.pipeline_bytes(target),
        2 * op.weights.size * op.weights.shape[2],
    )
    tensors = op.dgrad_weights, op.raw_bias, op.input_mean, op.step, op.dgrad_bias
    arguments = *tensors, *sizes, np.int32(op.pixels)
    return [first, product, Launch(file, "dgrad_bias", defines, (inputs,), block, arguments)]


def _gradient_launch(
    op: FoldedGradient, target: GpuTarget, pixels: int, statistics: tuple[Tensor | None, ...]
) -> Launch:
    rows, outputs = matrix_shape(op.weights)
    inputs = op.raw, op.raw_bias, op.weights, op.bias, op.scale, op.mean, op.inverse_std
    gradients = op.d_weights, op.d_bias, op.d_scale, op.d_shift
    arguments = *inputs, *gradients, np.int32(rows), np.int32(pixels), *statistics
    return _launch("gradient", "folded_gradient", op.weights, target, outputs // PACK, arguments)


def _launch(
    file: str,
    kernel: str,
    weights: Tensor,
    target: GpuTarget,
    blocks: int,
    arguments: tuple[Argument, ...],
) -> Launch:
    defines: Defines = {**element_types(target, weights=weights), "THREADS": THREADS}
    return Launch(f"folding/{file}.cu", kernel, defines, (blocks,), (THREADS,), arguments)
