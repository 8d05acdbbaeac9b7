"""Local response normalisation across each pixel's channels, and its gradient."""

from collections.abc import Callable
from typing import NamedTuple

from cudacnn.kernels.cpu import sums
from cudacnn.kernels.cpu.grid import pixels
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.kernel import Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import lanes_below, splat
from cudacnn.kernels.cpu.jit.values import Int, Operand, Value, Variable, where
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower
from cudacnn.kernels.ops import ResponseNorm, ResponseNormGradient


class Neighbours(NamedTuple):
    """Sums over a window of channels. `padded` holds one pixel's terms between zeros."""

    padded: Pointer
    padded_length: Int
    channels: Int
    size: Int

    def fill(self, before: Int, term: Callable[[Value], Value]) -> None:
        """Each channel's window will start `before` channels earlier."""
        for c in vectors(self.channels):
            self.padded.store(before + c, where(lanes_below(self.channels - c), term(c), 0))

    def sum(self, channel: Value) -> Value:
        total = Variable(splat(0))
        for offset in loop(self.size):
            total += self.padded.load(channel + offset)
        return total.value


class Energy(NamedTuple):
    squares: Neighbours
    k: Operand
    weight: Operand  # alpha / size
    beta: Operand

    def fill(self, x: Pointer) -> None:
        self.squares.fill((self.squares.size - 1) // 2, lambda c: x.load(c) * x.load(c))

    def at(self, channel: Value) -> tuple[Value, Value]:
        """The energy, and the factor that x gets from it."""
        energy = self.k + self.weight * self.squares.sum(channel)
        return energy, maths.exp(-self.beta * maths.log(energy))


@lower.register
def _lower(op: ResponseNorm | ResponseNormGradient, context: Context) -> list[Step]:
    channels, response = op.x.channels, op.response
    length = context.target.whole_vectors(channels) + response.size
    neighbours = Neighbours(pointer(Scratch(length)), length, channels, response.size)
    energy = Energy(
        neighbours, float(response.k), response.alpha / response.size, float(response.beta)
    )
    rows = Chunks.of_rows(pixels(op.x), channels)
    if isinstance(op, ResponseNorm):
        return [_forward(rows.tasks, op.x, op.y, energy, rows)]
    return [_gradient(rows.tasks, op.x, op.dy, op.dx, energy, neighbours, Scratch(channels), rows)]


@kernel
def _forward(task: Value, x: Pointer, y: Pointer, energy: Energy, rows: Chunks) -> None:
    channels = energy.squares.channels
    sums.clear(energy.squares.padded, energy.squares.padded_length)
    for row in rows.items(task):
        energy.fill(x + row * channels)
        for c in vectors(channels):
            index = row * channels + c
            y.store(index, x.load(index) * energy.at(c)[1], channels - c)


@kernel
def _gradient(
    task: Value,
    x: Pointer,
    dy: Pointer,
    dx: Pointer,
    energy: Energy,
    shares: Neighbours,
    direct: Pointer,
    rows: Chunks,
) -> None:
    def one_pixel(x: Pointer, dy: Pointer, dx: Pointer) -> None:
        def share(c: Value) -> Value:
            total, factor = energy.at(c)
            direct.store(c, scaled := dy.load(c) * factor)
            return scaled * x.load(c) / total

        energy.fill(x)
        shares.fill(shares.size // 2, share)  # the window's mirror image
        for c in vectors(channels):
            through_energy = 2 * energy.beta * energy.weight * x.load(c) * shares.sum(c)
            dx.store(c, direct.load(c) - through_energy, channels - c)

    channels = shares.channels
    for neighbours in energy.squares, shares:
        sums.clear(neighbours.padded, neighbours.padded_length)
    for row in rows.items(task):
        one_pixel(x + row * channels, dy + row * channels, dx + row * channels)
