"""The im2col matrix, with a row for each result and a column for each tap and channel.

It never exists whole: a task copies the block that it is about to multiply.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cudacnn.kernels.cpu.conv.gemm import Matrix
from cudacnn.kernels.cpu.conv.problem import Correlation
from cudacnn.kernels.cpu.grid import Grid, Line
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.values import Int, Value, clamp, lanes, maximum, minimum, where
from cudacnn.kernels.tensor import Tensor


class Patches(NamedTuple):
    x: Pointer
    grid: Grid
    pixel_stride: Int
    channels: Int  # of a group
    results: Grid
    strides: tuple[Int, ...]
    offsets: Pointer | None  # of each tap; None where x itself is the matrix

    @classmethod
    def of(cls, problem: Correlation) -> "Patches":
        x, channels = problem.x, problem.filters.shape[0]
        offsets = None if problem.is_pointwise else pointer(problem.offsets)
        geometry = problem.results, problem.strides, offsets
        return cls(pointer(x), Grid.of(x), x.channels, channels, *geometry)

    @classmethod
    def of_pixels(cls, x: Tensor) -> "Patches":
        """x itself, with a row for each pixel."""
        return cls(pointer(x), Grid.of(x), x.channels, x.channels, Grid.of(x), (1, 1, 1), None)

    def origin(self, group: Value, row: Value) -> Pointer:
        """The pixel of x at which a row's window would start if there were no padding."""
        pixel = row
        if self.offsets:
            image, z, y = self.results.locate(row // self.results.width)
            at = zip((z, y, row % self.results.width), self.strides, strict=True)
            pixel = self.grid.pixel(image, *(i * stride for i, stride in at))
        return self.x + (pixel * self.pixel_stride + group * self.channels)

    def copy(
        self, group: Int, rows: tuple[Value, Value], columns: tuple[Int, Int], to: Matrix
    ) -> None:
        """Each row of `to` needs a spare vector at its end."""
        (first, last), (left, right) = rows, columns
        x = self.x + group * self.channels
        if not self.offsets:
            for row, j in _each_vector(first, last, right - left):
                vector = x.load(row * self.pixel_stride + left + j)
                to.start.store((row - first) * to.row_stride + j, vector)
            return
        for line in self.results.lines(first, last):
            # A tap's last vector may run over, into columns that the next tap then writes.
            for tap in loop(left // self.channels, (right + self.channels - 1) // self.channels):
                start = maximum(left - tap * self.channels, 0)
                count = minimum(right - tap * self.channels, self.channels) - start
                corner = (line.origin - first) * to.row_stride + tap * self.channels + start - left
                target = to._replace(start=to.start + corner)
                self._copy_tap(x + start, line, self.offsets + 3 * tap, count, target)

    def _copy_tap(self, x: Pointer, line: Line, offset: Pointer, count: Value, to: Matrix) -> None:
        z, y = line.z * self.strides[0] + offset[0], line.y * self.strides[1] + offset[1]
        stride, dx = self.strides[2], offset[2]
        # The results whose tap falls inside the image.
        begin, end = (
            clamp((maximum(edge - dx, 0) + stride - 1) // stride, line.start, line.stop)
            for edge in (0, where(self.grid.has_line(z, y), self.grid.width, 0))
        )
        source = x + self.grid.pixel(line.image, z, y, dx) * self.pixel_stride
        for column, j in _each_vector(begin, end, count):
            vector = source.load(column * stride * self.pixel_stride + j)
            to.start.store(column * to.row_stride + j, vector)
        for outside in (line.start, begin), (end, line.stop):
            for column in loop(*outside):
                for j in vectors(count):
                    to.start.store(column * to.row_stride + j, 0)


def _each_vector(first: Value, last: Value, count: Int) -> Iterator[tuple[Value, Value]]:
    """Loops over rows of `count` elements, with the longer loop inside."""
    with when(count <= 2 * lanes()):
        for j in vectors(count):
            for row in loop(first, last):
                yield row, j
    with when(count > 2 * lanes()):
        for row in loop(first, last):
            for j in vectors(count):
                yield row, j
