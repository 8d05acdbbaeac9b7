"""Convolution with filters of its own at each pixel, either across all channels or within each.

Lanes are output channels. Only images share weights, so a few are taken at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cudacnn.kernels.cpu.conv.problem import Correlation, OutputView
from cudacnn.kernels.cpu.epilogue import Epilogue
from cudacnn.kernels.cpu.grid import Grid
from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.kernel import Launch, Reshaped, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import splat
from cudacnn.kernels.cpu.jit.values import Int, Value, Variable, inside, minimum, where
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower
from cudacnn.kernels.ops import Gather
from cudacnn.kernels.tensor import Tensor

AT_ONCE = 8  # images, or in wgrad rows of the filters


class Input(NamedTuple):
    x: Pointer
    grid: Grid
    channels: Int
    images: Int
    results: Grid
    strides: tuple[Int, ...]
    offsets: Pointer
    numbers: Pointer  # of the taps, in the window
    taps: Int
    is_depthwise: bool

    @classmethod
    def of(cls, problem: Correlation) -> "Input":
        x, is_depthwise = problem.x, problem.groups > 1
        if is_depthwise and not problem.groups == x.channels == problem.y.channels:
            raise NotImplementedError("unshared weights have one group, or one for each channel")
        taps = pointer(problem.offsets), pointer(problem.taps.ravel()), problem.taps.size
        geometry = problem.results, problem.strides, *taps
        return cls(pointer(x), Grid.of(x), x.channels, x.shape[0], *geometry, is_depthwise)

    @property
    def inputs(self) -> Int:
        """That each output reads at a tap."""
        return 1 if self.is_depthwise else self.channels

    def sources(self, position: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over a result's taps: each one's number, its pixel, and whether that exists."""
        image, *line = self.results.locate(position // self.results.width)
        for tap in loop(self.taps):
            axes = enumerate((*line, position % self.results.width))
            z, y, x = (at * self.strides[axis] + self.offsets[3 * tap + axis] for axis, at in axes)
            present = self.grid.has_line(z, y) & inside(x, self.grid.width)
            yield self.numbers[tap], self.grid.pixel(image, z, y, x), present

    def read(self, image: Value, pixel: Value, row: Value, channel: Value) -> Value:
        """What a row of the filters multiplies, for the outputs from `channel` on."""
        start = self.x + (self.grid.pixel(image, 0, 0, 0) + pixel) * self.channels
        return start.load(channel) if self.is_depthwise else start[row].broadcast()


def _positions(problem: Correlation) -> Chunks:
    images = problem.x.shape[0]
    return Chunks.of_rows(problem.rows // images, images * problem.y.channels)


def _transposed(weights: Tensor, context: Context) -> tuple[Tensor, list[Step]]:
    """With inputs and outputs exchanged, for dgrad."""
    positions, taps, inputs, outputs = weights.shape
    result = Tensor(weights.name, (positions, taps, outputs, inputs))
    source, target = (
        Reshaped(each, (positions * taps, inputs * outputs)) for each in (weights, result)
    )
    table = np.arange(inputs * outputs).reshape(inputs, outputs).T
    return result, lower(Gather((source,), target, table), context)


def correlate(problem: Correlation, epilogue: Epilogue, context: Context) -> list[Step]:
    transposes = problem.transposed and problem.groups == 1
    weights, steps = _transposed(problem.weights, context) if transposes else (problem.weights, [])
    positions, sizes = _positions(problem), (problem.window.taps, problem.y.channels)
    arguments = Input.of(problem), weights, *sizes, problem.output_view, epilogue, positions
    return [*steps, _correlate(positions.tasks, *arguments, is_dgrad=problem.transposed)]


@kernel
def _correlate(
    task: Value,
    x: Input,
    weights: Pointer,
    taps: Value,
    outputs: Value,
    view: OutputView,
    epilogue: Epilogue,
    positions: Chunks,
    *,
    is_dgrad: bool,
) -> None:
    """The filters belong to the pixels of the forward pass's output, which dgrad reads."""
    for position in positions.items(task):
        _, z, y = x.results.locate(position // x.results.width)
        bias = epilogue.affine.shift + position * outputs if epilogue.affine.shift else None
        own = epilogue._replace(affine=epilogue.affine._replace(shift=bias))
        for first in loop(0, x.images, AT_ONCE):
            images = [minimum(first + i, x.images - 1) for i in range(AT_ONCE)]
            for channel in vectors(outputs):
                sums = [Variable(splat(0)) for _ in images]
                for tap, pixel, present in x.sources(position):
                    start = ((pixel if is_dgrad else position) * taps + tap) * x.inputs
                    for row in loop(where(present, x.inputs, 0)):
                        vector = weights.load((start + row) * outputs + channel)
                        for image, total in zip(images, sums, strict=True):
                            total += x.read(image, pixel, row, channel) * vector
                for image, total in zip(images, sums, strict=True):
                    pixel = view.pixel((image, z, y), position % x.results.width)
                    own.store(total.value, pixel * outputs + channel, channel, outputs - channel)


def weight_gradient(problem: Correlation, accumulate: bool, context: Context) -> list[Launch]:
    positions, tensors = _positions(problem), (Input.of(problem), problem.y, problem.weights)
    return [_weight_gradient(positions.tasks, *tensors, problem.y.channels, accumulate, positions)]


@kernel
def _weight_gradient(
    task: Value,
    x: Input,
    dy: Pointer,
    gradient: Pointer,
    outputs: Value,
    accumulate: bool,
    positions: Chunks,
) -> None:
    for position in positions.items(task):
        for tap, pixel, present in x.sources(position):
            start = (position * x.taps + tap) * x.inputs
            for channel in vectors(outputs):
                for first in loop(0, x.inputs, rows_at_once := 1 if x.is_depthwise else AT_ONCE):
                    rows = [minimum(first + i, x.inputs - 1) for i in range(rows_at_once)]
                    places = [(start + row) * outputs + channel for row in rows]
                    sums = [
                        Variable(gradient.load(at) if accumulate else splat(0)) for at in places
                    ]
                    for image in loop(where(present, x.images, 0)):
                        vector = dy.load((image * positions.total + position) * outputs + channel)
                        for row, total in zip(rows, sums, strict=True):
                            total += x.read(image, pixel, row, channel) * vector
                    for at, total in zip(places, sums, strict=True):
                        gradient.store(at, total.value, outputs - channel)
