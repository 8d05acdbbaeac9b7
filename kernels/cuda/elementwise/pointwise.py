"""Launches the pass that normalises, adds, pools, activates and drops out, and its gradient."""

import math
from dataclasses import replace

from cudacnn.kernels.cuda.common.functions import function_defines
from cudacnn.kernels.cuda.common.packs import PACK, THREADS, axis_defines, element_types
from cudacnn.kernels.cuda.common.partials import finish_reduction
from cudacnn.kernels.cuda.common.per_channel import per_channel_grid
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
MAX_THREADS_PER_PACK = 16  # so that a warp still reads whole 32-byte sectors
MIN_TAPS_PER_THREAD = 6  # with fewer, dividing a window does not pay for the shuffles


@calls.register
def _pointwise(op: Pointwise, target: GpuTarget) -> list[Call]:
    pooling, statistics = op.pooling or NO_POOLING, op.statistics
    taps = pooling.window.taps
    threads = _threads_per_window(op.y, taps, target)
    grid = per_channel_grid(
        op.y, target, reduces=bool(statistics), loads=taps, threads_per_pack=threads
    )
    step, partials = (statistics.step, grid.partials()) if statistics else (None, None)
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
    launch = grid.launch("elementwise/pointwise.cu", "pointwise", defines, *arguments)
    if statistics and partials:
        return [launch, *finish_statistics(statistics, partials, target)]
    return [launch]


def _threads_per_window(y: Tensor, taps: int, target: GpuTarget) -> int:
    """Divides large windows among several threads, until there are two blocks for each SM."""
    packs, wanted = stored_size(y) // PACK, 2 * THREADS * target.multiprocessors
    limit = min(MAX_THREADS_PER_PACK, taps // MIN_TAPS_PER_THREAD)
    threads = 1
    while 2 * threads <= limit and packs * threads < wanted:
        threads *= 2
    return threads


@calls.register
def _pointwise_gradient(op: PointwiseGradient, target: GpuTarget) -> list[Call]:
    if not (op.step and op.dx):
        return _gradient_pass(replace(op, step=None), target)
    # Batch normalisation's dx depends on d_shift and d_scale, even if no parameter needs them.
    # A first pass computes those sums, and a second computes dx.
    d_shift = op.d_shift or Tensor(f"{op.dx.name}.d_shift", (op.dx.channels,), Real.FULL)
    d_scale = op.d_scale or d_shift.like(f"{op.dx.name}.d_scale")
    op = replace(op, d_shift=d_shift, d_scale=d_scale)
    first = _gradient_pass(replace(op, step=None, dx=None), target)
    if op.d_addend:  # the first pass has stored the unpooled gradient there, so start from it
        op = replace(
            op, dy=op.d_addend, activation=NO_ACTIVATION, pooling=None, argmax=None, d_addend=None
        )
    return first + _gradient_pass(op, target)


def _gradient_pass(op: PointwiseGradient, target: GpuTarget) -> list[Call]:
    """Reads d_shift and d_scale if there is a `step`, and otherwise writes them."""
    pooling, activation = op.pooling or NO_POOLING, op.activation
    like_x = op.x or op.dx or op.d_addend or op.dy
    reduces = not op.step and bool(op.d_shift or op.d_scale)
    y = None if _derivative_is_cheaper_from_x(op) else activation.y
    derivative_from_x = not y and activation.function != IDENTITY
    x = op.x if derivative_from_x or op.d_scale else None
    shift, addend = (op.shift, op.addend) if derivative_from_x else (None, None)
    mean = op.mean if op.d_scale else None

    windows = math.prod(map(ceil_div, pooling.window.span, pooling.window.stride))
    # More inputs or per-channel constants leave fewer registers, so unroll half as far.
    register_heavy = bool(addend) or (derivative_from_x and bool(op.step))
    grid = per_channel_grid(like_x, target, reduces=reduces, loads=windows * (1 + register_heavy))
    partials = grid.partials() if reduces else None
    inputs = {"x": x, "addend": addend, "scale": op.scale, "shift": shift, "mean": mean}
    defines = {
        **element_types(target, dy=op.dy, y=y, **inputs, dx=op.dx, d_addend=op.d_addend),
        **function_defines(activation.function, activation.dropout),
        **_pooling_defines(pooling, like_x, op.dy),
        "REDUCES": int(reduces),
        "BATCH_STATISTICS": int(bool(op.step)),
    }
    upstream = (op.dy, y, op.argmax, activation.dropout.targets if activation.dropout else None)
    totals = (op.step, op.d_shift, op.d_scale) if op.step else (None, None, None)
    outputs = (op.dx, op.d_addend, partials)
    arguments = (*upstream, *inputs.values(), op.inverse_std, *totals, *outputs)
    launch = grid.launch(
        "elementwise/pointwise_gradient.cu", "pointwise_gradient", defines, *arguments
    )
    if partials:
        sums = (op.d_shift, op.d_scale)
        return [launch, *finish_reduction("common/partials.cu", "finish_sums", {}, partials, *sums)]
    return [launch]


def _derivative_is_cheaper_from_x(op: PointwiseGradient) -> bool:
    """If x is read anyway, and the function's input is x * scale + shift, y need not be read.

    That holds through max and min pooling too, since only the selected input gets a gradient.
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
