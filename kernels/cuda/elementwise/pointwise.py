"""Launches the pass that normalises, adds, pools, activates and drops out, and its gradient."""

import math
from dataclasses import replace

from cudacnn.kernels.cuda.common.columns import columns
from cudacnn.kernels.cuda.common.functions import function_defines
from cudacnn.kernels.cuda.common.packs import PACK, THREADS, axis_defines, element_types
from cudacnn.kernels.cuda.common.partials import finish
from cudacnn.kernels.cuda.launch import Call, Defines, GpuTarget, calls, ceil_div, stored_size
from cudacnn.kernels.cuda.norm.statistics import finish_statistics
from cudacnn.kernels.ops import (
    IDENTITY,
    NO_ACTIVATION,
    Pointwise,
    PointwiseGradient,
    Pooling,
    Window,
)
from cudacnn.kernels.tensor import Real, Tensor

NO_POOLING = Pooling("sum", Window())
MOST_SPLIT = 16  # a warp then still reads whole 32-byte sectors
FEWEST_TAPS = 6  # that make a thread's share of a window worth the shuffles


@calls.register
def _pointwise(op: Pointwise, target: GpuTarget) -> list[Call]:
    pooling, statistics = op.pooling or NO_POOLING, op.statistics
    taps, split = pooling.window.taps, 1
    threads, wanted = stored_size(op.y) // PACK, 2 * THREADS * target.multiprocessors
    while split < MOST_SPLIT and threads * split < wanted and taps >= 2 * split * FEWEST_TAPS:
        split *= 2
    sweep = columns(op.y, target, sums=bool(statistics), loads=taps, split=split)
    step, partials = (statistics.step, sweep.partials()) if statistics else (None, None)
    inputs = {"x": op.x, "scale": op.scale, "shift": op.shift, "addend": op.addend}
    defines = {
        **element_types(target, **inputs, y=op.y),
        **function_defines(op.function, op.dropout),
        **_pooling_defines(pooling, op.x, op.y),
        "STORES_ARGMAX": int(bool(op.argmax)),
        "MOMENTS": int(bool(statistics)),
    }
    targets = op.dropout.targets if op.dropout else None
    arguments = (*inputs.values(), targets, step, op.y, op.argmax, partials)
    launch = sweep.launch("elementwise/pointwise.cu", "pointwise", defines, *arguments)
    if statistics and partials:
        return [launch, *finish_statistics(statistics, partials, target)]
    return [launch]


@calls.register
def _pointwise_gradient(op: PointwiseGradient, target: GpuTarget) -> list[Call]:
    if not (op.step and op.dx):
        return _gradient_pass(replace(op, step=None), target)
    # Batch normalisation's dx needs both sums, wanted or not, and so a second pass.
    d_shift = op.d_shift or Tensor(f"{op.dx.name}.d_shift", (op.dx.channels,), Real.FULL)
    d_scale = op.d_scale or d_shift.like(f"{op.dx.name}.d_scale")
    op = replace(op, d_shift=d_shift, d_scale=d_scale)
    first = _gradient_pass(replace(op, step=None, dx=None), target)
    if op.d_addend:  # which is g
        op = replace(
            op, dy=op.d_addend, activation=NO_ACTIVATION, pooling=None, argmax=None, d_addend=None
        )
    return first + _gradient_pass(op, target)


def _gradient_pass(op: PointwiseGradient, target: GpuTarget) -> list[Call]:
    """Reads d_shift and d_scale if there is a `step`, and otherwise writes them."""
    pooling, activation = op.pooling or NO_POOLING, op.activation
    like_x = op.x or op.dx or op.d_addend or op.dy
    sums = not op.step and bool(op.d_shift or op.d_scale)
    y = None if _slope_is_cheaper_from_x(op) else activation.y
    slope_from_x = not y and activation.function != IDENTITY
    x = op.x if slope_from_x or op.d_scale else None
    shift, addend = (op.shift, op.addend) if slope_from_x else (None, None)
    mean = op.mean if op.d_scale else None

    holders = math.prod(map(ceil_div, pooling.window.span, pooling.window.stride))
    crowded = bool(addend) or (slope_from_x and bool(op.step))  # with many constants or inputs
    sweep = columns(like_x, target, sums=sums, loads=holders * (1 + crowded))
    partials = sweep.partials() if sums else None
    inputs = {"x": x, "addend": addend, "scale": op.scale, "shift": shift, "mean": mean}
    defines = {
        **element_types(target, dy=op.dy, y=y, **inputs, dx=op.dx, d_addend=op.d_addend),
        **function_defines(activation.function, activation.dropout),
        **_pooling_defines(pooling, like_x, op.dy),
        "SUMS": int(sums),
        "CENTRES": int(bool(op.step)),
    }
    upstream = (op.dy, y, op.argmax, activation.dropout.targets if activation.dropout else None)
    totals = (op.step, op.d_shift, op.d_scale) if op.step else (None, None, None)
    outputs = (op.dx, op.d_addend, partials)
    arguments = (*upstream, *inputs.values(), op.inverse_std, *totals, *outputs)
    launch = sweep.launch(
        "elementwise/pointwise_gradient.cu", "pointwise_gradient", defines, *arguments
    )
    if partials:
        return [
            launch,
            *finish("common/partials.cu", "finish_sums", {}, partials, op.d_shift, op.d_scale),
        ]
    return [launch]


def _slope_is_cheaper_from_x(op: PointwiseGradient) -> bool:
    """Where x is read anyway and the function's input is x * scale + shift, y can stay unread.

    That holds through max and min pooling too, since only a winner has a gradient.
    """
    selects = not op.pooling or op.pooling.mode in ("max", "min")
    return bool(op.d_scale and op.shift and selects and not op.addend and not op.d_addend)


def _pooling_defines(pooling: Pooling, x: Tensor, y: Tensor) -> Defines:
    window = pooling.window
    geometry = (window.size, window.stride, window.padding, window.dilation)
    return {
        **axis_defines(x.shape[1:4], y.shape[1:4], *geometry),
        "POOLING": pooling.mode,
        "INDEX_TYPE": "int" if window.taps > 256 else "u8",
    }
