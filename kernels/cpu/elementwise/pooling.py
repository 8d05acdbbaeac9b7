"""Pooling and its gradient, for one vector of channels at one pixel."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudacnn.kernels.cpu.grid import Grid, Line
from cudacnn.kernels.cpu.jit.control import loop, when
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import splat
from cudacnn.kernels.cpu.jit.values import (
    Int,
    Value,
    Variable,
    clamp,
    constant,
    inside,
    real,
    where,
)
from cudacnn.kernels.ops import Pooling
from cudacnn.kernels.tensor import ceil_div

UNROLLED = 9  # steps; more become loops


class Pool(NamedTuple):
    """The pooling is a compile-time constant, and the rest are a kernel's arguments."""

    pooling: Pooling
    inputs: Grid
    outputs: Grid
    channels: Value
    argmax: Pointer | None

    def forward(
        self, line: Line, x: Value, channel: Value, read: Callable[[Value], Value]
    ) -> Value:
        """For an output pixel. `read` gives the vector at an index of the input."""
        mode, window, at = self.pooling.mode, self.pooling.window, (line.z, line.y, x)
        result = Variable(splat({"max": -float("inf"), "min": float("inf")}.get(mode, 0)))
        argmax = Variable(constant(0, "i32", is_vector=True))
        for tap in _steps(window.size):
            axes = zip(at, tap, window.stride, window.padding, window.dilation, strict=True)
            z, y, column = (o * stride - padding + t * d for o, t, stride, padding, d in axes)
            with when(self.inputs.has_line(z, y) & inside(column, self.inputs.width)):
                value = read(self.inputs.pixel(line.image, z, y, column) * self.channels + channel)
                if mode in ("sum", "average"):
                    result += value
                else:
                    best = result.value
                    wins = (value > best if mode == "max" else value < best) | value.is_nan()
                    result.value = where(wins, value, best)
                    argmax.value = where(wins, self._number(tap), argmax.value)
        if self.argmax:
            index = (line.origin + x) * self.channels + channel
            self.argmax.store(index, argmax.value, self.channels - channel)
        return result.value / self._count(at) if mode == "average" else result.value

    def backward(
        self, line: Line, x: Value, channel: Value, read: Callable[[Value], Value]
    ) -> Value:
        """For an input pixel. `read` gives the gradient at an index of the output."""
        window, total = self.pooling.window, Variable(splat(0))
        overlaps = tuple(map(ceil_div, window.span, window.stride))
        for back in _steps(overlaps):
            at, tap, covers = [], [], constant(True)
            for axis, position in enumerate((line.z, line.y, x)):
                stride, dilation = window.stride[axis], window.dilation[axis]
                padded = position + window.padding[axis]
                distance = padded % stride + back[axis] * stride  # from the window's start
                at.append(padded // stride - back[axis])
                tap.append(distance // dilation)
                covers &= inside(at[-1], self.outputs[axis]) & (distance < window.span[axis])
                covers &= distance % dilation == 0
            with when(covers):
                index = self.outputs.pixel(line.image, *at) * self.channels + channel
                share = read(index)
                if self.argmax:
                    chosen = self.argmax.load(index).to("i32") == self._number(tuple(tap))
                    share = where(chosen, share, 0)
                total += share / self._count(tuple(at)) if self.pooling.mode == "average" else share
        return total.value

    def _number(self, tap: tuple[Int, ...]) -> Value:
        _, height, width = self.pooling.window.size
        return constant((tap[0] * height + tap[1]) * width + tap[2]).to("i32")

    def _count(self, at: tuple[Value, ...]) -> Value:
        """The taps of an output pixel that lie inside the input."""
        window, count = self.pooling.window, constant(1)
        for axis, position in enumerate(at):
            dilation, start = (
                window.dilation[axis],
                position * window.stride[axis] - window.padding[axis],
            )
            before, before_end = (
                (clamp(edge - start, 0, window.span[axis]) + (dilation - 1)) // dilation
                for edge in (0, self.inputs[axis])
            )
            count *= before_end - before
        return count.to(real())


def _steps(counts: tuple[int, ...]) -> Iterator[tuple[Int, ...]]:
    depth, height, width = counts
    if depth * height * width <= UNROLLED:
        yield from itertools.product(*map(range, counts))
    else:
        for z in loop(depth):
            for y in loop(height):
                for x in loop(width):
                    yield z, y, x
