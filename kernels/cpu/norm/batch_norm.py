"""Batch normalisation's statistics."""

import math
from typing import NamedTuple

from cudacnn.kernels.cpu import sums
from cudacnn.kernels.cpu.grid import pixels
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import splat
from cudacnn.kernels.cpu.jit.values import (
    Operand,
    Value,
    Variable,
    clamp,
    maximum,
    minimum,
    real,
    where,
)
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower, workspace
from cudacnn.kernels.ops import FrozenStatistics, Statistics

PIVOT_ROWS = 16


class ChannelMap(NamedTuple):
    gamma: Pointer | None
    beta: Pointer | None
    inverse_std: Pointer
    scale: Pointer
    shift: Pointer
    epsilon: Operand

    @classmethod
    def of(cls, op: Statistics | FrozenStatistics) -> "ChannelMap":
        outputs = pointer(op.inverse_std), pointer(op.scale), pointer(op.shift)
        return cls(pointer(op.gamma), pointer(op.beta), *outputs, float(op.epsilon))

    def store(self, channel: Value, mean: Value, variance: Value, count: Value) -> None:
        inverse_std = 1 / maths.sqrt(variance + self.epsilon)
        scale = inverse_std * (self.gamma.load(channel) if self.gamma else 1)
        shift = (self.beta.load(channel) if self.beta else 0) - mean * scale
        self.inverse_std.store(channel, inverse_std, count)
        self.scale.store(channel, scale, count)
        self.shift.store(channel, shift, count)


@lower.register
def _lower_frozen(op: FrozenStatistics, context: Context) -> list[Step]:
    return [_frozen(1, op.mean, op.variance, ChannelMap.of(op), op.mean.size)]


@kernel
def _frozen(task: Value, mean: Pointer, variance: Pointer, to: ChannelMap, channels: Value) -> None:
    for channel in vectors(channels):
        to.store(channel, mean.load(channel), variance.load(channel), channels - channel)


@lower.register
def _lower_statistics(op: Statistics, context: Context) -> list[Step]:
    channels, image_pixels = op.x.channels, pixels(op.x) // op.x.shape[0]
    rows, stride = (
        Chunks.for_column_sums(pixels(op.x), channels),
        context.target.whole_vectors(channels),
    )
    partials, columns = (
        workspace(rows.tasks * 3 * stride),
        Chunks(channels, 4 * context.target.lanes),
    )
    common = op.step, image_pixels, rows, partials, stride
    running = op.running_mean, op.running_variance
    return [
        _moments(rows.tasks, *common, op.x, channels, Scratch(3 * stride)),
        _combine(
            columns.tasks, *common, columns, op.mean, running, float(op.momentum), ChannelMap.of(op)
        ),
    ]


@kernel
def _moments(
    task: Value,
    step: Pointer,
    image_pixels: Value,
    rows: Chunks,
    partials: Pointer,
    stride: Value,
    x: Pointer,
    channels: Value,
    totals: Pointer,
) -> None:
    """Sums x - pivot and its square. A pivot near the mean keeps the variance from cancelling."""
    first, last = rows.bounds(task)
    last = clamp(step.field("live")[0] * image_pixels, first, last)
    pivots, firsts, seconds = (totals + kind * stride for kind in range(3))
    sums.clear(totals, 3 * stride)
    sampled = minimum(last - first, PIVOT_ROWS)
    for row in loop(first, first + sampled):
        for channel in vectors(channels):
            pivots.add_to(channel, x.load(row * channels + channel) * (1 / sampled.to(real())))
    for row in loop(first, last):
        for channel in vectors(channels):
            deviation = x.load(row * channels + channel) - pivots.load(channel)
            firsts.add_to(channel, deviation)
            seconds.add_to(channel, deviation * deviation)
    sums.copy(totals, partials + task * 3 * stride, 3 * stride)


@kernel
def _combine(
    task: Value,
    step: Pointer,
    image_pixels: Value,
    rows: Chunks,
    partials: Pointer,
    stride: Value,
    columns: Chunks,
    means: Pointer,
    running: tuple[Pointer, Pointer],
    momentum: Value,
    to: ChannelMap,
) -> None:
    """Moves every task's sums to the first one's pivot, in float64."""
    live = step.field("live")[0] * image_pixels
    count = maximum(live, 1).to("double")
    for channel in columns.vectors(task):
        origin = partials.load(channel).to("double")
        first, second = (Variable(splat(0).to("double")) for _ in range(2))
        for row in loop(0, live, rows.size):
            own = partials + (row // rows.size * 3 * stride + channel)
            pivot, total, squares = (own.load(kind * stride).to("double") for kind in range(3))
            shift, size = pivot - origin, minimum(live - row, rows.size).to("double")
            first += total + size * shift
            second += squares + shift * (2 * total + size * shift)
        offset, remaining = first.value / count, columns.total - channel
        mean = (origin + offset).to(real())
        variance = maximum(second.value / count - offset * offset, 0)
        with when(live > 1):
            unbiased = (variance * count / (count - 1)).to(real())
            for average, value in zip(running, (mean, unbiased), strict=True):
                old = average.load(channel)
                new = where(unbiased < math.inf, old + momentum * (value - old), old)
                average.store(channel, new, remaining)
        means.store(channel, mean, remaining)
        to.store(channel, mean, variance.to(real()), remaining)
