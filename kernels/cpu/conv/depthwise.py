"""Depthwise convolution. Lanes are channels, and a strip of adjacent pixels shares its loads."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cudacnn.kernels.cpu.conv.gemm import FEW_ROWS
from cudacnn.kernels.cpu.conv.problem import Correlation, OutputView
from cudacnn.kernels.cpu.epilogue import Destination, Epilogue
from cudacnn.kernels.cpu.grid import Grid
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import INDEX, Launch, Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import CACHE_LINE, Pointer, cache_line
from cudacnn.kernels.cpu.jit.simd import lane_numbers, splat
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.values import (
    Int,
    Value,
    Variable,
    inside,
    lanes,
    maximum,
    minimum,
    where,
)
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, unravel, zeros
from cudacnn.kernels.cpu.sums import PartialSums
from cudacnn.kernels.tensor import ceil_div

WGRAD_TASKS = 32
CHANNEL_PARTS = 8  # the tasks for a small map
WIDEST = 32  # a filter's row is unrolled


class Strip(NamedTuple):
    """The compile-time geometry along the width."""

    length: int
    stride: int
    offsets: tuple[int, ...]  # from the first tap's

    @classmethod
    def of(cls, problem: Correlation) -> "Strip":
        axis = problem.axes[2]
        length = (
            7 if ceil_div(axis.length, 7) == ceil_div(axis.length, 8) or axis.length % 7 == 0 else 8
        )
        return cls(length, axis.stride, tuple(each - axis.offsets[0] for each in axis.offsets))

    def uses(self) -> dict[int, list[tuple[int, int]]]:
        """For each input column, the pairs of a result and a tap that read it."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for result in range(self.length):
            for tap, offset in enumerate(self.offsets):
                uses.setdefault(result * self.stride + offset, []).append((result, tap))
        return dict(sorted(uses.items()))

    def add_products(
        self, sums: list[Variable], load: Callable[[int], Value], filters: Sequence[Value]
    ) -> None:
        """For one row of the filter. `load` gives an input column's vector."""
        for column, uses in self.uses().items():
            vector = load(column)
            for result, tap in uses:
                sums[result] += vector * filters[tap]

    def store(
        self, sums: list[Variable], starts: list[Value], channel: Value, channels: Int, to: Epilogue
    ) -> None:
        """Results past a line's end go to its last pixel, so the order is backwards."""
        places = [Destination(at + channel, channel, channels - channel) for at in starts]
        to.store_all([total.value for total in sums[::-1]], places[::-1])


class Input(NamedTuple):
    """Pixels are read through an indirection buffer, so padding costs nothing for each channel."""

    x: Pointer
    grid: Grid
    channels: Int
    results: Grid
    strides: tuple[Int, ...]
    offsets: Pointer
    filter_rows: Int
    zeros: Pointer
    table: Pointer  # for each row of the filter that meets the image: its number, then its pixels
    columns: Int  # of pixels in the table

    @classmethod
    def of(cls, problem: Correlation, target: CpuTarget) -> "Input":
        x, (depth, height, width), strip = problem.x, problem.taps.shape, Strip.of(problem)
        offsets = problem.offsets if problem.taps.size else np.zeros(3, np.int64)
        geometry = Grid.of(x), x.channels, problem.results, problem.strides, pointer(offsets)
        rows = depth * height if width else 0
        reach = (problem.axes[2].length + strip.length) * strip.stride
        columns = target.whole_vectors(reach + max(strip.offsets, default=0))
        table = pointer(Scratch(rows * (1 + columns), INDEX))
        return cls(pointer(x), *geometry, rows, pointer(zeros(x.channels)), table, columns)

    def start_line(self, line: tuple[Value, Value, Value], strip: Strip) -> Value:
        """Fills the table for a line of results, and returns the length of what it filled."""
        end, steps = Variable(0), lane_numbers().to("i64") * (self.channels * self.x.dtype.itemsize)
        for row in loop(self.filter_rows):
            dz, dy, dx = (self.offsets[3 * row * len(strip.offsets) + axis] for axis in range(3))
            z, y = line[1] * self.strides[0] + dz, line[2] * self.strides[1] + dy
            with when(self.grid.has_line(z, y)):
                entries, first = self.table + end.value, self.grid.pixel(line[0], z, y, dx)
                entries[0] = row
                for j in vectors(self.columns):
                    pixels = (self.x + (first + j) * self.channels).as_integer() + steps
                    present = inside(lane_numbers().to("i64") + (dx + j), self.grid.width)
                    entries.store(1 + j, where(present, pixels, self.zeros.as_integer()))
                end += 1 + self.columns
        return end.value

    def rows(
        self, end: Value, x: Value, strip: Strip
    ) -> Iterator[tuple[Value, Callable[[int], Pointer]]]:
        """Loops over the table's rows, yielding each one's number and the strip's pixels in it."""
        for start in loop(0, end, 1 + self.columns):
            pixels = self.table + (start + 1 + x * strip.stride)
            yield self.table[start], functools.partial(pixels.pointer_at, dtype=self.x.dtype)

    def upcoming(self, line: tuple[Value, Value, Value], x: Value, strip: Strip) -> Pointer:
        """The first pixel that the strip below this one will read, and this one does not."""
        last = self.offsets + 3 * (maximum(self.filter_rows, 1) - 1) * len(strip.offsets)
        z, y = line[1] * self.strides[0] + last[0], line[2] * self.strides[1] + last[1]
        return self.x + self.grid.pixel(line[0], z, y + 1, x * strip.stride) * self.channels

    def prefetch(self, upcoming: Pointer, channel: Value, strip: Strip) -> None:
        """One vector of channels' share of the new pixels of the strip below."""
        span = strip.length * strip.stride
        for row in range(strip.stride):  # most strides are square
            for j in range(0, span * lanes(), cache_line()):
                upcoming.prefetch(row * self.grid.width * self.channels + channel * span + j)


def suits(problem: Correlation) -> bool:
    depthwise = problem.groups == problem.x.channels == problem.y.channels > 1
    return depthwise and problem.window.size[2] <= WIDEST


def correlate(problem: Correlation, epilogue: Epilogue, context: Context) -> list[Step]:
    width, channels = problem.axes[2].length, problem.x.channels
    lines = Chunks.of_rows(problem.rows // width, width * channels * (1 + problem.taps.size // 9))
    parts = Chunks(channels, channels)
    if problem.rows < FEW_ROWS:  # the 1x1 layer before also gave each thread its own channels
        lines = Chunks(lines.total, lines.total)
        line = CACHE_LINE // context.target.real.itemsize
        parts = Chunks.evenly(channels, ceil_div(channels, CHANNEL_PARTS), line)
    x, taps = Input.of(problem, context.target), problem.taps.ravel() * channels
    arguments = x, problem.weights, taps, problem.output_view, epilogue, lines, parts
    return [_correlate(lines.tasks * parts.tasks, *arguments, strip=Strip.of(problem))]


@kernel
def _correlate(
    task: Value,
    x: Input,
    weights: Pointer,
    taps: Pointer,
    view: OutputView,
    epilogue: Epilogue,
    lines: Chunks,
    parts: Chunks,
    *,
    strip: Strip,
) -> None:
    size, channels, width = len(strip.offsets), x.channels, x.results.width
    chunk, part = unravel(task, parts)
    for number in lines.items(chunk):
        line = x.results.locate(number)
        end, start, step = (
            x.start_line(line, strip),
            view.pixel(line, 0) * channels,
            view.step[2] * channels,
        )
        for left in loop(0, width, strip.length):
            upcoming, columns = (
                x.upcoming(line, left, strip),
                [left + i for i in range(strip.length)],
            )
            starts = [start + minimum(column, width - 1) * step for column in columns]
            following = start + (left + strip.length) * step
            for channel in parts.vectors(part):
                with when(parts.tasks == 1):  # or it would take other threads' channels
                    x.prefetch(upcoming, channel, strip)
                    for j in range(0, strip.length * lanes(), cache_line()):
                        epilogue.prefetch(following + channel * strip.length + j)
                sums = [Variable(splat(0)) for _ in columns]
                for row, pixel in x.rows(end, left, strip):
                    filters = [(weights + channel).load(taps[row * size + t]) for t in range(size)]
                    strip.add_products(sums, lambda j: pixel(j).load(channel), filters)  # noqa: B023
                strip.store(sums, starts, channel, channels, epilogue)


def weight_gradient(problem: Correlation, accumulate: bool, context: Context) -> list[Launch]:
    """`problem` is the forward pass, with dy as its output and the gradient as its weights."""
    count = problem.rows // problem.axes[2].length
    lines = Chunks.into(count, WGRAD_TASKS, least=8)
    sums = PartialSums(problem.weights, lines.tasks, accumulate)
    totals = Scratch(problem.window.taps * context.target.whole_vectors(problem.x.channels))
    launch = _weight_gradient(
        lines.tasks,
        Input.of(problem, context.target),
        problem.y,
        sums.partials,
        lines,
        totals,
        strip=Strip.of(problem),
    )
    return [launch, *sums.launches()]


@kernel
def _weight_gradient(
    task: Value,
    x: Input,
    dy: Pointer,
    partials: Pointer,
    lines: Chunks,
    totals: Pointer,
    *,
    strip: Strip,
) -> None:
    size, channels, width = len(strip.offsets), x.channels, x.results.width
    taps = x.filter_rows * size
    for channel in vectors(channels):
        for tap in loop(taps):
            totals.store(channel * taps + tap * lanes(), 0)
    for number in lines.items(task):
        line = x.results.locate(number)
        end = x.start_line(line, strip)
        for left in loop(0, width, strip.length):
            upcoming = x.upcoming(line, left, strip)
            starts = [
                (dy + (number * width + left + j) * channels).or_else(left + j < width, x.zeros)
                for j in range(strip.length)
            ]
            for channel in vectors(channels):
                x.prefetch(upcoming, channel, strip)
                following = dy + (number * width + left + strip.length) * channels
                for j in range(0, strip.length * lanes(), cache_line()):
                    following.prefetch(channel * strip.length + j)
                gradients = [start.load(channel) for start in starts]
                for row, pixel in x.rows(end, left, strip):
                    place = totals + (channel * taps + row * size * lanes())
                    sums = [place.load(t * lanes()) for t in range(size)]
                    for column, uses in strip.uses().items():
                        vector = pixel(column).load(channel)
                        for result, t in uses:
                            sums[t] += vector * gradients[result]
                    for t, total in enumerate(sums):
                        place.store(t * lanes(), total)
    for tap in loop(taps):
        for channel in vectors(channels):
            total = totals.load(channel * taps + tap * lanes())
            partials.store((task * taps + tap) * channels + channel, total, channels - channel)
