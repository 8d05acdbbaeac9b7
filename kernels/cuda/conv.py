"""Launches convolutions and their input gradients."""

from dataclasses import replace

from cudacnn.kernels.cuda.conv_geometry import DIRECT_THREADS, group_defines
from cudacnn.kernels.cuda.conv_pass import Pass
from cudacnn.kernels.cuda.launch import CHANNEL_MULTIPLE, Call, Launch, Target, calls, ceil_div
from cudacnn.kernels.cuda.statistics import finish_statistics, statistics_calls
from cudacnn.kernels.cuda.tiles import Product, choose_tile
from cudacnn.kernels.ops import Conv, ConvInputGradient
from cudacnn.kernels.tensor import Tensor


@calls.register
def _forward(op: Conv, target: Target) -> list[Call]:
    if _is_sparse(op):
        launch = _direct(replace(Pass.forward(op), step=None), op.x, op.y, op.groups, target)
        return [launch, *(statistics_calls(op.statistics, target) if op.statistics else [])]
    launch, moments = _dense(Pass.forward(op), target)
    if op.statistics and moments:
        return [launch, *finish_statistics(op.statistics, moments, target)]
    return [launch]


@calls.register
def _input_gradient(op: ConvInputGradient, target: Target) -> list[Call]:
    if _is_sparse(op):
        return [_direct(Pass.backward(op), op.dx, op.dy, op.groups, target)]
    return [_dense(Pass.backward(op), target)[0]]


def _is_sparse(op: Conv | ConvInputGradient) -> bool:
    return op.groups > 1 or op.weights.shape[0] > 1


def _dense(work: Pass, target: Target) -> tuple[Launch, Tensor | None]:
    """The launch, and the partial moments that it leaves."""
    geometry = work.geometry.flattened()
    work = replace(work, geometry=geometry)
    depth = ceil_div(geometry.taps * geometry.source_channels, geometry.classes)
    product = Product(geometry.pixels, geometry.columns, depth, geometry.classes)
    tile = choose_tile(product, target)

    walkers = ceil_div(product.rows, tile.m)
    teams = tile.count(product) // walkers
    if work.step and tile.split.parts == 1:  # one wave of blocks leaves few moments to add up
        places = max(tile.resident * target.multiprocessors // teams, 1)
        walkers = min(walkers, places)
    moments = work.moments(walkers * tile.warps_m)
    launch = Launch(
        "conv.cu",
        "conv",
        work.defines(target) | tile.defines(target) | {"WALKERS": walkers},
        (walkers * teams, tile.split.parts),
        (32 * tile.warps,),
        (work.source, work.weights, *work.epilogue, work.step, moments,
         *tile.split_arguments(product)),
        max(tile.ring_bytes(target), tile.slab_bytes(work.slab_width(target))),
        work.flops,
    )  # fmt: skip
    return launch, moments


def _direct(work: Pass, x: Tensor, y: Tensor, groups: int, target: Target) -> Launch:
    geometry = work.geometry
    packs = geometry.classes * geometry.pixels * geometry.columns // CHANNEL_MULTIPLE
    return Launch(
        "conv_direct.cu",
        "conv_direct",
        work.defines(target) | group_defines(x, y, groups, work.weights.shape[0], target),
        (ceil_div(packs, DIRECT_THREADS),),
        (DIRECT_THREADS,),
        (work.source, work.weights, *work.epilogue),
        flops=work.flops,
    )
