"""The forward pass and dgrad, both stated as correlations, so that they share their kernels."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from cudacnn.kernels import ops
from cudacnn.kernels.cpu.conv.gemm import Filters
from cudacnn.kernels.cpu.grid import Grid, Line
from cudacnn.kernels.cpu.jit.kernel import Launch, Reshaped, underlying
from cudacnn.kernels.cpu.jit.values import Int, Value
from cudacnn.kernels.cpu.lowering import Context, Prepacking, Step
from cudacnn.kernels.tensor import Tensor


class Axis(NamedTuple):
    """Result i of `length` sums the inputs i * stride + offset, and goes to first + i * step."""

    length: int
    stride: int
    offsets: tuple[int, ...]  # evenly spaced, and rising
    taps: tuple[int, ...]  # which of the window's taps goes with each offset
    first: int = 0
    step: int = 1

    @property
    def is_contiguous(self) -> bool:
        """Whether neighbouring results and neighbouring taps both read neighbouring inputs."""
        adjacent = all(b - a == 1 for a, b in itertools.pairwise(self.offsets))
        return bool(self.offsets) and adjacent and self.stride == self.step == 1


class OutputView(NamedTuple):
    """The output pixels that the results go to: along each axis, every `step`th from `first`."""

    grid: Grid
    first: tuple[Int, ...]
    step: tuple[Int, ...]

    def pixel(self, line: Line | tuple[Value, Value, Value], x: Int) -> Value:
        axes = zip((line[1], line[2], x), self.first, self.step, strict=True)
        return self.grid.pixel(line[0], *(first + i * step for i, first, step in axes))


class Correlation(Struct, frozen=True):
    x: Tensor
    y: Tensor
    weights: Tensor
    window: ops.Window
    groups: int
    axes: tuple[Axis, ...]
    transposed: bool = False

    @property
    def results(self) -> Grid:
        return Grid(*(axis.length for axis in self.axes))

    @property
    def rows(self) -> int:
        return self.x.shape[0] * math.prod(axis.length for axis in self.axes)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(axis.stride for axis in self.axes)

    @property
    def offsets(self) -> np.ndarray:
        """Taps x 3."""
        product = itertools.product(*(axis.offsets for axis in self.axes))
        return np.array(list(product), np.int64).reshape(-1, 3)

    @property
    def taps(self) -> np.ndarray:
        """Their numbers in the window, with an axis each for depth, height and width."""
        numbers = np.arange(self.window.taps, dtype=np.int64).reshape(self.window.size)
        return numbers[np.ix_(*(np.array(axis.taps, int) for axis in self.axes))]

    @property
    def filters(self) -> Filters:
        return Filters(self.weights, self.taps.ravel(), self.groups, self.transposed)

    @property
    def output_view(self) -> OutputView:
        firsts, steps = zip(*((axis.first, axis.step) for axis in self.axes), strict=True)
        return OutputView(Grid.of(self.y), firsts, steps)

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of x makes one result, by itself."""
        return all(
            (axis.length, axis.stride, axis.offsets) == (length, 1, (0,))
            for axis, length in zip(self.axes, self.x.shape[1:4], strict=True)
        )

    def packs_once(self, context: Context) -> bool:
        """Whether the program leaves the weights alone, as in inference."""
        weights = underlying(self.weights)
        return weights.persistent and weights not in context.written and not self.transposed

    def images_to_plan_for(self, context: Context) -> int:
        """In prediction, one: no answer may depend on the batch's size."""
        return 1 if self.packs_once(context) else self.x.shape[0]

    def packing(self, packed: Tensor, launches: list[Launch], context: Context) -> list[Step]:
        if not self.packs_once(context):
            return [*launches]
        packed.persistent = True
        return [Prepacking(underlying(self.weights), launches)]


def forward(x: Tensor, weights: Tensor, y: Tensor, window: ops.Window, groups: int) -> Correlation:
    x, weights, window = _flattened_if_dense(x, weights, y, window, groups)
    axes = (
        Axis(count, stride, tuple(t * dilation - padding for t in range(size)), tuple(range(size)))
        for count, (size, stride, padding, dilation) in zip(
            y.shape[1:4], _axes(window), strict=True
        )
    )
    return Correlation(x, y, weights, window, groups, tuple(axes))


def dgrad(op: ops.ConvInputGradient) -> list[Correlation]:
    """One for each phase of the stride: the pixels of a phase all receive from the same taps."""
    dx, weights, window = _flattened_if_dense(op.dx, op.weights, op.dy, op.window, op.groups)
    pairs = zip(dx.shape[1:4], _axes(window), strict=True)
    return [
        Correlation(op.dy, dx, weights, window, op.groups, axes, transposed=True)
        for axes in itertools.product(*(_phases(length, *axis) for length, axis in pairs))
    ]


def _flattened_if_dense(
    x: Tensor, weights: Tensor, y: Tensor, window: ops.Window, groups: int
) -> tuple[Tensor, Tensor, ops.Window]:
    """A window that is the whole input is one tap with many channels."""
    whole = window.span == window.size == x.shape[1:4] and not any(window.padding)
    if not (whole and groups == 1 and y.shape[1:4] == (1, 1, 1)):
        return x, weights, window
    images, size = x.shape[0], x.size // x.shape[0]
    flat = Reshaped(x, (images, 1, 1, 1, size)), Reshaped(weights, (1, 1, size, y.channels))
    return *flat, ops.Window()


def _axes(window: ops.Window) -> Iterator[tuple[int, int, int, int]]:
    return zip(window.size, window.stride, window.padding, window.dilation, strict=True)


def _phases(length: int, size: int, stride: int, padding: int, dilation: int) -> Iterator[Axis]:
    for first in range(min(stride, length)):
        reach = {tap: first + padding - tap * dilation for tap in reversed(range(size))}
        taps = tuple(tap for tap, distance in reach.items() if distance % stride == 0)
        offsets = tuple(reach[tap] // stride for tap in taps)
        yield Axis(len(range(first, length, stride)), 1, offsets, taps, first, stride)
