"""Reads a stored image at a vector of coordinates, through its tone curve."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cudacnn.kernels import records
from cudacnn.kernels.cpu.grid import Grid
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import loop, when
from cudacnn.kernels.cpu.jit.kernel import kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import any_lane, splat
from cudacnn.kernels.cpu.jit.values import (
    Int,
    Operand,
    Value,
    Variable,
    constant,
    maximum,
    minimum,
    real,
    where,
)

LEVELS = 256


class Images(NamedTuple):
    pixels: Pointer
    grid: Grid
    channels: Int
    full_scale: Operand
    fill: str
    curves: Pointer | None  # views x channels x LEVELS

    def of_view(self, view: Pointer) -> Pointer:
        return self.pixels + self.grid.pixel(view.field("image")[0], 0, 0, 0) * self.channels

    def sample(
        self, views: Pointer, number: Value, at: list[Value], channel: Value, count: int
    ) -> list[Value]:
        """`count` channels for that view: nearest in z, and bilinear in y and x."""
        z, y, x = at
        plane, plane_weight = self._index(maths.floor(z + 0.5), self.grid.depth)
        totals = [Variable(splat(0)) for _ in range(count)]
        for row, row_weight in self._neighbours(y, self.grid.height):
            for column, column_weight in self._neighbours(x, self.grid.width):
                pixel = (plane * _narrow(self.grid.height) + row) * _narrow(
                    self.grid.width
                ) + column
                values = self._read(views + number, pixel, channel, count)
                for offset, (total, value) in enumerate(zip(totals, values, strict=True)):
                    toned = self._toned(views, number, channel + offset, value)
                    total += toned * (plane_weight * row_weight * column_weight)
        return [total.value for total in totals]

    def _neighbours(self, at: Value, size: Int) -> Iterator[tuple[Value, Value]]:
        """Loops over the indices on either side and their weights, or just one if it is exact."""
        below = maths.floor(at)
        fraction = at - below
        for side in loop(1 + any_lane(fraction > 0).to("i64")):
            index, weight = self._index(below + side.to(real()), size)
            yield index, weight * where(side > 0, fraction, 1 - fraction)

    def _index(self, at: Value, size: Int) -> tuple[Value, Operand]:
        """Where a whole coordinate is found, and a weight of 0 if the fill makes it black."""
        last = (constant(size) - 1).to(real())
        if self.fill == "reflect":
            period = maximum(2 * last, 1)
            at = maths.absolute(at - period * maths.rint(at * (1 / period)))
        index = minimum(maximum(0, at), last)  # in this order, even NaN gives a valid index
        return index.to("i32"), where(index == at, 1.0, 0) if self.fill == "black" else 1

    def _read(self, view: Pointer, pixel: Value, channel: Value, count: int) -> list[Value]:
        """Gathers are slow, so each takes a 32-bit word: all three channels of an 8-bit pixel."""
        size, start = self.pixels.dtype.itemsize, self.of_view(view) + channel
        first = pixel * _narrow(self.channels)
        words = [(start + c).gather(first, "i32") for c in range(0, count, 4 // size)]
        if self.pixels.dtype.kind == "f":
            stored = [word.cast("bitcast", "float") for word in words]
        else:
            bits, mask = (8 * size * c for c in range(count)), np.iinfo(self.pixels.dtype).max
            stored = [(words[bit // 32] >> bit % 32) & mask for bit in bits]
        return [value.to(real()) / self.full_scale for value in stored]

    def _toned(self, views: Pointer, number: Value, channel: Value, value: Value) -> Value:
        result = Variable(value)
        if self.curves:
            with when((views + number).field("tone")[0] != records.TONE_NONE):
                curve = self.curves + (number * self.channels + channel) * LEVELS
                result.value = curve.gather(_level(value).to("i32"))
        return result.value


def _narrow(size: Int) -> Value:
    return constant(size).to("i32")


def _level(value: Value) -> Value:
    return minimum(maximum(0, maths.rint(255 * value)), 255)


@kernel
def tone_curves(task: Value, images: Images, views: Pointer, ranks: Pointer) -> None:
    """One task for each view and channel."""
    assert images.curves
    view, curve = views + task // images.channels, images.curves + task * LEVELS
    tone, tone_level = view.field("tone")[0], view.field("tone_level")[0]
    equalizes = tone == records.TONE_EQUALIZE
    lowest, highest = Variable(LEVELS - 1), Variable(0)
    for level in loop(LEVELS):
        ranks[level] = 0
    with when(equalizes | (tone == records.TONE_STRETCH)):
        plane = images.of_view(view) + task % images.channels
        for pixel in loop(images.grid.pixel(constant(1), 0, 0, 0)):
            level = _level(plane[pixel * images.channels].to(real()) / images.full_scale).to("i64")
            ranks[level] += 1
            lowest.value, highest.value = (
                minimum(lowest.value, level),
                maximum(highest.value, level),
            )
    cumulative = Variable(0)
    for level in loop(LEVELS):
        cumulative += ranks[level]
        ranks[level] = where(equalizes, cumulative.value, level)
    spread = ranks[highest.value] - ranks[lowest.value]
    for level in loop(LEVELS):
        stretched = (ranks[level] - ranks[lowest.value]) * 255 // maximum(spread, 1)
        result = where(highest.value > lowest.value, stretched, level)
        posterized = level & -(constant(LEVELS) >> tone_level)
        result = where(tone == records.TONE_POSTERIZE, posterized, result)
        inverts = (tone == records.TONE_SOLARIZE) & (level >= tone_level)
        curve[level] = where(inverts, 255 - level, result).to(real()) / 255
