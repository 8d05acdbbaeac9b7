"""Depthwise convolution. Lanes are channels, and a strip of adjacent pixels shares its loads."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cudacnn.kernels.cpu.conv.problem import Correlation, OutputView
from cudacnn.kernels.cpu.epilogue import Epilogue
from cudacnn.kernels.cpu.grid import Grid
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import Launch, Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import splat
from cudacnn.kernels.cpu.jit.values import Int, Value, Variable, inside, lanes, maximum, minimum
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, ceil_div, zeros
from cudacnn.kernels.cpu.sums import PartialSums

WGRAD_TASKS = 32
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


class Input(NamedTuple):
    x: Pointer
    grid: Grid
    channels: Int
    results: Grid
    strides: tuple[Int, ...]
    offsets: Pointer
    filter_rows: Int
    zeros: Pointer

    @classmethod
    def of(cls, problem: Correlation) -> "Input":
        x, (depth, height, width) = problem.x, problem.taps.shape
        offsets = problem.offsets if problem.taps.size else np.zeros(3, np.int64)
        geometry = Grid.of(x), x.channels, problem.results, problem.strides, pointer(offsets)
        return cls(
            pointer(x), *geometry, depth * height if width else 0, pointer(zeros(x.channels))
        )

    def prefetch(
        self, line: tuple[Value, Value, Value], x: Value, channel: Value, strip: Strip
    ) -> None:
        """The rows that this strip's columns will newly need in the next line of results."""
        last = self.offsets + 3 * (maximum(self.filter_rows, 1) - 1) * len(strip.offsets)
        z, y = line[1] * self.strides[0] + last[0], line[2] * self.strides[1] + last[1]
        for row in loop(self.strides[1]):
            start = self.grid.pixel(line[0], z, y + 1 + row, x * strip.stride) * self.channels
            for j in range(strip.length * strip.stride):
                self.x.prefetch(start + channel * strip.length * strip.stride + j * lanes())

    def rows(
        self, line: tuple[Value, Value, Value], x: Value, strip: Strip
    ) -> Iterator[tuple[Value, dict[int, Pointer]]]:
        """Loops over the filter's rows that meet the image, yielding the pixels that each reads."""
        for row in loop(self.filter_rows):
            dz, dy, dx = (self.offsets[3 * row * len(strip.offsets) + axis] for axis in range(3))
            z, y = line[1] * self.strides[0] + dz, line[2] * self.strides[1] + dy
            with when(self.grid.has_line(z, y)):
                left = x * strip.stride + dx
                start = self.x + self.grid.pixel(line[0], z, y, left) * self.channels
                pixels = {}
                for j in strip.uses():
                    present = inside(left + j, self.grid.width)
                    pixels[j] = (start + j * self.channels).or_else(present, self.zeros)
                yield row, pixels


def suits(problem: Correlation) -> bool:
    depthwise = problem.groups == problem.x.channels == problem.y.channels > 1
    return depthwise and problem.window.size[2] <= WIDEST


def correlate(problem: Correlation, epilogue: Epilogue, context: Context) -> list[Step]:
    width = problem.axes[2].length
    lines = Chunks.of_rows(problem.rows // width, width * problem.x.channels)
    launch = _correlate(
        lines.tasks,
        Input.of(problem), problem.weights, problem.taps.ravel(), problem.output_view, epilogue,
        lines, Scratch(8 * context.target.lanes),
        strip=Strip.of(problem),
    )  # fmt: skip
    return [launch]


@kernel
def _correlate(
    task: Value,
    x: Input,
    weights: Pointer,
    taps: Pointer,
    view: OutputView,
    epilogue: Epilogue,
    lines: Chunks,
    results: Pointer,
    *,
    strip: Strip,
) -> None:
    size, channels = len(strip.offsets), x.channels
    for number in lines.items(task):
        line = x.results.locate(number)
        for left in loop(0, x.results.width, strip.length):
            for channel in vectors(channels):
                x.prefetch(line, left, channel, strip)
                for j in range(strip.length):
                    epilogue.prefetch(
                        view.pixel(line, left + strip.length + j) * channels + channel
                    )
                sums = [Variable(splat(0)) for _ in range(strip.length)]
                for row, pixels in x.rows(line, left, strip):
                    filters = [
                        weights.load(taps[row * size + t] * channels + channel) for t in range(size)
                    ]
                    for column, uses in strip.uses().items():
                        vector = pixels[column].load(channel)
                        for result, tap in uses:
                            sums[result] += vector * filters[tap]
                for i, total in enumerate(sums):
                    results.store(i * lanes(), total.value)
                for x_out in loop(left, minimum(left + strip.length, x.results.width)):
                    index = view.pixel(line, x_out) * channels + channel
                    finished = results.load((x_out - left) * lanes())
                    epilogue.store(finished, index, channel, channels - channel)


def weight_gradient(problem: Correlation, accumulate: bool, context: Context) -> list[Launch]:
    """`problem` is the forward pass, with dy as its output and the gradient as its weights."""
    count = problem.rows // problem.axes[2].length
    lines = Chunks.into(count, WGRAD_TASKS, least=8)
    sums = PartialSums(problem.weights, lines.tasks, accumulate)
    totals = Scratch(problem.window.taps * context.target.whole_vectors(problem.x.channels))
    launch = _weight_gradient(
        lines.tasks,
        Input.of(problem),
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
        for left in loop(0, width, strip.length):
            starts = [
                (dy + (number * width + left + j) * channels).or_else(left + j < width, x.zeros)
                for j in range(strip.length)
            ]
            for channel in vectors(channels):
                x.prefetch(line, left, channel, strip)
                for j in range(strip.length):
                    dy.prefetch((number * width + left + strip.length + j) * channels + channel)
                gradients = [start.load(channel) for start in starts]
                for row, pixels in x.rows(line, left, strip):
                    place = totals + (channel * taps + row * size * lanes())
                    sums = [place.load(t * lanes()) for t in range(size)]
                    for column, uses in strip.uses().items():
                        vector = pixels[column].load(channel)
                        for result, t in uses:
                            sums[t] += vector * gradients[result]
                    for t, total in enumerate(sums):
                        place.store(t * lanes(), total)
    for tap in loop(taps):
        for channel in vectors(channels):
            total = totals.load(channel * taps + tap * lanes())
            partials.store((task * taps + tap) * channels + channel, total, channels - channel)
