"""Walking over the pixels of N x D x H x W x C tensors, inside a kernel."""

from collections.abc import Iterator
from typing import NamedTuple

from cudacnn.kernels.cpu.jit.control import loop
from cudacnn.kernels.cpu.jit.values import Int, Value, inside, maximum, minimum
from cudacnn.kernels.tensor import Tensor


class Line(NamedTuple):
    """Columns `start` to `stop` of one row of pixels. Its column 0 is pixel number `origin`."""

    image: Value
    z: Value
    y: Value
    start: Value
    stop: Value
    origin: Value


class Grid(NamedTuple):
    depth: Int
    height: Int
    width: Int

    @classmethod
    def of(cls, tensor: Tensor) -> "Grid":
        return cls(*tensor.shape[1:4])

    def pixel(self, image: Value, z: Int, y: Int, x: Int) -> Value:
        """The pixel's number in the whole batch."""
        return ((image * self.depth + z) * self.height + y) * self.width + x

    def has_line(self, z: Int, y: Int) -> Value:
        return inside(z, self.depth) & inside(y, self.height)

    def locate(self, line: Value) -> tuple[Value, Value, Value]:
        """The image, z and y of a row of pixels."""
        plane = line // self.height
        return plane // self.depth, plane % self.depth, line % self.height

    def lines(self, first: Value, last: Value) -> Iterator[Line]:
        """Loops over the pixels from `first` up to `last`, a row at a time."""
        for line in loop(first // self.width, (last + self.width - 1) // self.width):
            origin = line * self.width
            columns = maximum(first - origin, 0), minimum(last - origin, self.width)
            yield Line(*self.locate(line), *columns, origin)


def pixels(tensor: Tensor) -> int:
    return tensor.size // tensor.channels
