"""Launches the pass that normalises, adds, pools, activates and drops out, and its gradient."""

import math

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.common.functions import function_defines
from cudacnn.kernels.cuda.common.packs import PACK, THREADS, axis_defines, element_types
from cudacnn.kernels.cuda.common.partials import finish_sums
from cudacnn.kernels.cuda.common.per_channel import MAX_BLOCKS_PER_SM, per_channel_grid
from cudacnn.kernels.cuda.launch import (
    Argument,
    Call,
    Define,
    GpuTarget,
    Launch,
    calls,
    stored_size,
)
from cudacnn.kernels.cuda.norm.statistics import with_statistics
from cudacnn.kernels.ops import (
    IDENTITY,
    MAX_GATED_IMAGES,
    NO_ACTIVATION,
    Activated,
    BatchNormBackward,
    Broadcast,
    Dropout,
    Function,
    Pointwise,
    PointwiseGradient,
    Pooling,
    Squeeze,
    Window,
)
from cudacnn.kernels.tensor import Real, Tensor, ceil_div

NO_POOLING = Pooling("sum", Window())
MAX_THREADS_PER_PACK = 16  # so that a warp still reads whole 32-byte sectors
MIN_TAPS_PER_THREAD = 6  # with fewer, dividing a window does not pay for the shuffles
# An H100's SM reads this much of partial sums from L2 in about 1 µs, and a launch takes 2 to 3.
MAX_FINISHED_BYTES = 64 << 10


@calls.register
def _pointwise(op: Pointwise, target: GpuTarget) -> list[Call]:
    if op.global_pooling and op.x.shape[0] <= MAX_GATED_IMAGES:  # one kernel for every size
        return calls(Squeeze(Activated(op.x), op.y, op.global_pooling.tap_weight), target)
    addend_affine = (op.scale, op.shift) if op.consumer else (None, None)
    if op.consumer:
        op = replace(op.consumer, addend=op.x)
    pooling, statistics = op.pooling or NO_POOLING, op.statistics
    taps = pooling.window.taps
    threads = _threads_per_window(op.y, taps, target)
    held = sum(map(bool, (op.scale, op.shift, addend_affine[0]))) + 2 * bool(statistics)
    grid = per_channel_grid(
        op.y,
        target,
        reduces=bool(statistics),
        loads=taps * (1 + bool(op.addend)),
        threads_per_pack=threads,
        blocks_per_sm=_blocks_per_sm(held, op.pooling, op.function, op.dropout),
    )
    step, partials = (statistics.step, grid.partials()) if statistics else (None, None)
    inputs = {"x": op.x, "scale": op.scale, "shift": op.shift, "addend": op.addend}
    defines = {
        **element_types(target, **inputs, y=op.y, pooled_x=op.pooled_x),
        **function_defines(op.function, op.dropout),
        **pooling_defines(op.pooling, op.dropout, op.x, op.y),
        "NORMALIZES_ADDEND": any(addend_affine),
        "STORES_MASK": bool(op.mask),
        "MOMENTS": int(bool(statistics)),
    }
    targets = op.dropout.targets if op.dropout else None
    outputs = (op.y, op.argmax, op.mask, op.pooled_x, partials)
    arguments = (*inputs.values(), *addend_affine, targets, step, *outputs)
    launch = grid.launch("elementwise/pointwise.cu", "pointwise", defines, *arguments)
    return with_statistics(launch, partials, statistics, target)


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
    if op.global_pooling and op.dx:
        return calls(Broadcast(op.dy, op.dx, scale=op.global_pooling.tap_weight), target)
    if not (op.batch_norm and op.dx):
        launch, partials = _gradient_pass(_with_frozen_statistics(op), target)
        return [launch, *(finish_sums(partials, op.d_shift, op.d_scale) if partials else [])]
    return take_norm_sums(op, target).then_dx(target)


class SummedNorm(Struct, frozen=True):
    """A launch that leaves a batch norm's partial sums, and the `rest` of that norm's gradient."""

    launch: Launch
    partials: Tensor
    rest: PointwiseGradient

    @classmethod
    def of(cls, launch: Launch, partials: Tensor | None, rest: PointwiseGradient) -> "SummedNorm":
        assert partials
        return cls(launch, partials, _with_sums(rest))

    def then_dx(self, target: GpuTarget) -> list[Call]:
        """All the calls, up to the pass that writes dx. That adds up the sums if they are few."""
        op, partials = self.rest, self.partials
        last, _ = _gradient_pass(op, target, partials)
        blocks_per_sm = ceil_div(math.prod(last.grid), target.multiprocessors)
        read = blocks_per_sm * target.bytes(partials) / last.grid[0]
        # In a larger pass, the microsecond that this saves is not worth compiling another kernel.
        if blocks_per_sm <= 2 and read <= MAX_FINISHED_BYTES:
            return [self.launch, last]
        finish = finish_sums(partials, op.d_shift, op.d_scale)
        return [self.launch, *finish, _gradient_pass(op, target)[0]]


def take_norm_sums(op: PointwiseGradient, target: GpuTarget) -> SummedNorm:
    """Batch normalisation's dx depends on d_shift and d_scale, so they take a pass of their own."""
    only_sums = replace(_with_frozen_statistics(_with_sums(op)), dx=None, consumer=None)
    if op.d_addend:  # the first pass stores the unpooled gradient there, so start from it
        op = replace(op, dy=op.d_addend, activation=NO_ACTIVATION, unpooling=None, d_addend=None)
    return SummedNorm.of(*_gradient_pass(only_sums, target), op)


def _with_sums(op: PointwiseGradient) -> PointwiseGradient:
    """Batch norm's dx needs d_shift and d_scale even if no parameter does."""
    assert op.dx and op.batch_norm
    d_shift = op.d_shift or Tensor(f"{op.dx.name}.d_shift", (op.dx.channels,), Real.FULL)
    d_scale = op.d_scale or d_shift.like(f"{op.dx.name}.d_scale")
    return replace(op, d_shift=d_shift, scaling=replace(op.batch_norm, d_scale=d_scale))


def _with_frozen_statistics(op: PointwiseGradient) -> PointwiseGradient:
    return replace(op, scaling=replace(op.batch_norm, step=None)) if op.batch_norm else op


def _gradient_pass(
    op: PointwiseGradient, target: GpuTarget, unfinished: Tensor | None = None
) -> tuple[Launch, Tensor | None]:
    """The launch, and its partial sums for d_shift and d_scale.

    Without a `batch_norm` it writes those. With one it reads the totals, or adds up `unfinished`.
    """
    pooling, argmax = (op.unpooling.pooling, op.unpooling.argmax) if op.unpooling else (None, None)
    window, activation, like_x = (pooling or NO_POOLING).window, op.activation, op.like_x
    norm = op.scaling if isinstance(op.scaling, BatchNormBackward) else None
    mean, inverse_std, step = (norm.mean, norm.inverse_std, norm.step) if norm else (None,) * 3
    reduces = not step and bool(op.d_shift or op.d_scale)
    y = None if _derivative_is_cheaper_from_x(op) else activation.y
    before = op.preactivation if not y and activation.function != IDENTITY else None
    x = op.x if before or op.d_scale else None
    scale = op.scaling.scale if op.scaling else before.scale if before else None
    shift, addend = (before.shift, before.addend) if before else (None, None)
    dx = (op.consumer or op).dx
    x_argmax = op.unpooling_after.argmax if op.unpooling_after else None

    windows = math.prod(map(ceil_div, window.span, window.stride))
    cell = 1 if addend or op.consumer else _cell_side(window)
    loads = cell**2 * (windows * (1 + bool(y)) + bool(x) + bool(addend))
    planes = (ceil_div(length, cell) for length in like_x.shape[2:4])
    cells = like_x.with_shape((*like_x.shape[:2], *planes, like_x.channels))
    # Unpooling and adding up partial sums hold further packs for a while.
    held = sum(map(bool, (scale, shift, op.consumer))) + 2 * bool(unfinished)
    held += 3 if reduces else 2 * bool(step)
    blocks = _blocks_per_sm(held, pooling, activation.function, activation.dropout)
    grid = per_channel_grid(
        cells, target, reduces=reduces, loads=loads, blocks_per_sm=blocks, narrow=bool(unfinished)
    )
    partials = grid.partials() if reduces else unfinished
    inputs = {"x": x, "addend": addend, "scale": scale, "shift": shift, "mean": mean}
    defines = {
        **element_types(target, dy=op.dy, y=y, **inputs, dx=dx, d_addend=op.d_addend),
        **function_defines(activation.function, activation.dropout),
        **pooling_defines(pooling, activation.dropout, like_x, op.dy),
        "UNPOOLS": bool(op.consumer),
        "CELL": cell,
        "REDUCES": int(reduces),
        "BATCH_STATISTICS": int(bool(step)),
        "FINISHES_SUMS": bool(unfinished),
    }
    upstream = (op.dy, y, argmax, activation.dropout.targets if activation.dropout else None)
    totals = (step, op.d_shift, op.d_scale) if step else (None, None, None)
    outputs = (dx, op.d_addend, partials, np.int32(partials.shape[0] if partials else 0))
    sizes: list[Argument] = [np.uint32(length) for length in (dx or like_x).shape[2:4]]
    sizes += map(divisor, like_x.shape[2:4])
    arguments = (*upstream, *inputs.values(), inverse_std, *totals, x_argmax, *outputs, *sizes)
    file = "elementwise/pointwise_gradient.cu"
    return grid.launch(file, "pointwise_gradient", defines, *arguments), partials


def _cell_side(window: Window) -> int:
    """unpooling.cuh's CELL. Larger windows have too many candidates to unroll."""
    halves = window.stride[1:] == (2, 2) and window.dilation[1:] == (1, 1)
    return 2 if halves and window.size[0] == 1 and max(window.size) <= 3 else 1


def _derivative_is_cheaper_from_x(op: PointwiseGradient) -> bool:
    """If x is read anyway, and the function's input is x * scale + shift, y need not be read.

    That holds through max and min pooling too, since only the selected input gets a gradient.
    """
    selects = not op.unpooling or op.unpooling.pooling.mode in ("max", "min")
    shifted = op.preactivation and op.preactivation.shift
    return bool(op.d_scale and shifted and selects and not op.has_addend)


def _blocks_per_sm(
    held: int, pooling: Pooling | None, function: Function, dropout: Dropout | None
) -> int:
    """The occupancy at which nothing spills, if a thread holds `held` packs besides its inputs."""
    if pooling or dropout or function.name in ("sin", "cos") or held > 4:
        return 2
    return MAX_BLOCKS_PER_SM if held < 4 and function.name in ("identity", "relu") else 3


def pooling_defines(
    pooling: Pooling | None, dropout: Dropout | None, x: Tensor, y: Tensor
) -> dict[str, Define]:
    """The defines of pooling.cuh. Only pooling and dropout need the image's size."""
    sizes = (x.shape[1:4], y.shape[1:4]) if pooling or dropout else [(1, 1, 1)] * 2
    pooling = pooling or NO_POOLING
    window = pooling.window
    return {
        **axis_defines(*sizes, window.size, window.stride, window.padding, window.dilation),
        "POOLING": pooling.mode,
        "INDEX_TYPE": "int" if window.taps > 256 else "u8",
    }
