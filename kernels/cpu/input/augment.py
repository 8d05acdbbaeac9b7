"""Makes a batch from stored images, as `ops.Augment` describes. Lanes are pixels of one row."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudacnn.kernels import records
from cudacnn.kernels.cpu import random, sums
from cudacnn.kernels.cpu.grid import Grid
from cudacnn.kernels.cpu.input.sampling import LEVELS, Images, tone_curves
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import INDEX, Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import any_lane, lane, lane_numbers, lanes_below, splat
from cudacnn.kernels.cpu.jit.values import (
    Int,
    Operand,
    Value,
    Variable,
    clamp,
    constant,
    lanes,
    real,
    where,
)
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower, workspace
from cudacnn.kernels.ops import ELASTIC_RADIUS, ELASTIC_SIGMA, NOISE_SALT, Augment, Unfold

_BELL = np.exp(-0.5 * (np.arange(-ELASTIC_RADIUS, ELASTIC_RADIUS + 1) / ELASTIC_SIGMA) ** 2)
BLUR = (_BELL / _BELL.sum()).tolist()


class Renderer(NamedTuple):
    images: Images
    views: Pointer
    grid: Grid  # of the output, before it is unfolded
    fields: Pointer | None  # views x 2 x height x width
    elastic: Operand
    recolour: bool
    mean: Pointer  # both are repeated for each pixel of a line
    scale: Pointer  # 1 / std

    def copy_if_cropped(self, number: Value, z: Value, y: Value, target: Pointer) -> Value | bool:
        """Writes a line that needs no interpolation, as in prediction. Returns whether it did."""
        if self.views.dtype != records.VIEW or self.fields or self.recolour or self.images.curves:
            return False
        images, view, width = self.images, self.views + number, self.grid.width
        warps = [view.field("warp") + 4 * axis for axis in range(3)]
        start = [_affine(warp, (z.to(real()), y.to(real()), 0)) for warp in warps]
        cropped = constant(True)
        for warp, at, size, step in zip(warps, start, images.grid, (0, 0, 1), strict=True):
            room = constant(size - step * (width - 1)).to(real())
            cropped &= (warp[2] == step) & (maths.floor(at) == at) & (at >= 0) & (at < room)
        with when(cropped):
            pixel = images.grid.pixel(view.field("image")[0], *(at.to("i64") for at in start))
            stored = images.pixels + pixel * images.channels
            for i in vectors(count := width * images.channels):
                value = stored.load(i).to(real()) / images.full_scale
                target.store(i, (value - self.mean.load(i)) * self.scale.load(i))
            target.store(count, 0)  # the last vector ran over into the padding
        return cropped

    def render(
        self, number: Value, z: Value, y: Value, x: Value, channel: Value, count: int
    ) -> list[Value]:
        """`count` channels of a view, at the vector of pixels that starts at column x."""
        view = self.views + number
        point = z.to(real()), y.to(real()), (x.to("i32") + lane_numbers()).to(real())
        at = [_affine(view.field("warp") + 4 * axis, point) for axis in range(3)]
        if self.fields:
            for axis in range(2):
                row = (2 * number + axis) * self.grid.height + y
                at[1 + axis] += self.elastic * self.fields.load(row * self.grid.width + x)
        values = self._sharpened(number, at, channel, count)
        if self.recolour:
            colour = view.field("colour")
            if count == 3:
                values = [_affine(colour + 4 * c, values) for c in range(3)]
            else:
                values = [colour[0] * value + colour[3] for value in values]
            if self.images.pixels.dtype.kind != "f":
                values = [clamp(value, 0, 1) for value in values]
        mean, scale = self.mean + channel, self.scale + channel
        return [(value - mean[c]) * scale[c] for c, value in enumerate(values)]

    def _sharpened(self, number: Value, at: list[Value], channel: Value, count: int) -> list[Value]:
        if not self.images.curves:  # the operation does not retouch
            return self.images.sample(self.views, number, at, channel, count)
        amount = (self.views + number).field("sharpen")[0]
        totals = [Variable(splat(0)) for _ in range(count)]
        for i in loop(where(amount == 0, 4, 0), 5):  # the four diagonals, then the centre
            dy, dx = (where(i < 4, side.to(real()) - 0.5, 0) for side in (i // 2, i % 2))
            values = self.images.sample(
                self.views, number, [at[0], at[1] + dy, at[2] + dx], channel, count
            )
            for total, value in zip(totals, values, strict=True):
                total += value * where(i < 4, -0.25 * amount, 1 + amount)
        return [total.value for total in totals]


def _affine(row: Pointer, point: Sequence[Operand]) -> Value:
    return sum((row[axis] * point[axis] for axis in range(3)), row[3])


class Output(NamedTuple):
    """Each row of y is `pieces` copies of `length` elements, `step` apart in the padded row."""

    y: Pointer
    pieces: Int
    length: Int
    step: Int
    padding: Int
    padded_length: Int

    def write(self, line: Value, padded: Pointer) -> None:
        """A masked store is slow, so a piece runs over into the next, which is written later."""
        size = self.pieces * self.length
        row = self.y + line * size
        for piece in loop(self.pieces):
            for i in vectors(self.length):
                at = piece * self.length + i
                row.prefetch(size + at, to_write=True)
                row.store(at, padded.load(piece * self.step + i), size - at)


@lower.register
def _lower(op: Augment, context: Context) -> list[Step]:
    (batch, depth, height, columns, _), channels = op.y.shape, op.images.channels
    unfold, views = op.unfold or Unfold(columns, columns, 1, 0), op.views.size
    width, spare = unfold.width, context.target.lanes
    curves = workspace(views * channels * LEVELS) if op.retouch else None
    fields = workspace(views * 2 * height * width) if op.elastic else None
    images = Images(
        pointer(op.images),
        Grid.of(op.images),
        channels,
        float(op.full_scale),
        op.fill,
        pointer(curves),
    )
    steps: list[Step] = []
    if curves:
        steps.append(tone_curves(views * channels, images, op.views, Scratch(LEVELS, INDEX)))
    if fields:
        reach = 2 * ELASTIC_RADIUS
        scratches = Scratch(width + reach + spare), Scratch((height + reach) * (width + spare))
        steps.append(_elastic_field(2 * views, op.views, height, width, fields, *scratches))

    mean, scale = (
        pointer(np.tile(np.resize(each, channels), width + spare).astype(context.target.real))
        for each in (op.mean, np.reciprocal(op.std, dtype=float))
    )
    renderer = Renderer(
        images, pointer(op.views), Grid(depth, height, width), pointer(fields), float(op.elastic),
        op.recolour, mean, scale,
    )  # fmt: skip
    pieces = columns if op.unfold else 1
    padded = max(unfold.padding + width + spare, (pieces - 1) * unfold.stride + unfold.taps)
    lengths = (channels * n for n in (unfold.taps, unfold.stride, unfold.padding, padded))
    output, lines = (
        Output(pointer(op.y), pieces, *lengths),
        Chunks.of_rows(batch * depth * height, 4 * width),
    )
    noise = (float(op.noise), op.targets) if op.noise else None
    launch = _augment(
        lines.tasks, renderer, op.views.shape[1], noise, output, lines, Scratch(padded * channels),
        at_once=3 if channels == 3 else 1,
    )  # fmt: skip
    return [*steps, launch]


@kernel
def _elastic_field(
    task: Value,
    views: Pointer,
    height: Value,
    width: Value,
    fields: Pointer,
    draws: Pointer,
    half_blurred: Pointer,
) -> None:
    """One task for each view and axis."""

    def blurred(start: Pointer, step: Int) -> Value:
        terms = (start.load(i * step) * weight for i, weight in enumerate(BLUR))
        return functools.reduce(operator.add, terms)

    key, stride = (views + task // 2).field("key")[0], width + lanes()
    sums.clear(draws, width + 2 * ELASTIC_RADIUS + lanes())
    sums.clear(half_blurred, (height + 2 * ELASTIC_RADIUS) * stride)
    for y in loop(height):
        for x in vectors(width):
            draw = random.uniform(key, task % 2, (y * width + x).to("i32") + lane_numbers())
            draws.store(ELASTIC_RADIUS + x, 2 * draw - 1, width - x)
        for x in vectors(width):
            half_blurred.store((ELASTIC_RADIUS + y) * stride + x, blurred(draws + x, 1))
    for y in loop(height):
        for x in vectors(width):
            field = blurred(half_blurred + (y * stride + x), stride)
            fields.store((task * height + y) * width + x, field, width - x)


@kernel
def _augment(
    task: Value,
    renderer: Renderer,
    views: Value,
    noise: tuple[Value, Pointer] | None,
    output: Output,
    lines: Chunks,
    padded: Pointer,
    *,
    at_once: int,
) -> None:
    grid, channels = renderer.grid, renderer.images.channels
    sums.clear(padded, output.padded_length)
    for line in lines.items(task):
        image, z, y = grid.locate(line)
        copied = not noise and renderer.copy_if_cropped(
            image * views, z, y, padded + output.padding
        )
        for x in vectors(where(copied, 0, grid.width)):
            for channel in loop(0, channels, at_once):
                values = _mixed(renderer, image * views, views, (z, y, x), channel, at_once)
                for offset, value in enumerate(values):
                    if noise:
                        amplitude, targets = noise
                        first = (
                            ((z * grid.height + y) * grid.width + x) * channels + channel + offset
                        )
                        elements = first.to("i32") + lane_numbers() * constant(channels).to("i32")
                        draw = random.uniform(
                            (targets + image).field("key")[0], NOISE_SALT, elements
                        )
                        signed = 2 * draw.to(real()) - 1
                        value = maths.multiply_add(amplitude.broadcast(), signed, value)
                    value = where(lanes_below(grid.width - x), value, 0)
                    target = padded + (output.padding + x * channels + channel + offset)
                    for number in range(lanes()):
                        target[number * (3 if at_once == 3 else channels)] = lane(value, number)
        output.write(line, padded)


def _mixed(
    renderer: Renderer,
    first: Value,
    views: Value,
    at: tuple[Value, Value, Value],
    channel: Value,
    count: int,
) -> list[Value]:
    """The first view outside its box, moved towards the second inside that one's box."""
    if renderer.views.dtype == records.VIEW:  # there is one, and it has no box
        return renderer.render(first, *at, channel, count)
    _, y, x = at
    results, columns = [Variable(splat(0)) for _ in range(count)], x.to("i32") + lane_numbers()
    for number in loop(first, first + views):
        view, is_first = renderer.views + number, number == first
        top, bottom, left, right = (view.field("box")[side] for side in range(4))
        in_box = (
            (columns >= left.to("i32")) & (columns < right.to("i32")) & (y >= top) & (y < bottom)
        )
        changes = in_box ^ is_first
        with when(any_lane(changes)):
            share = where(is_first, 1, view.field("share")[0])
            for result, value in zip(
                results, renderer.render(number, *at, channel, count), strict=True
            ):
                old = result.value
                result.value = where(changes, old + share * (value - old), old)
    return [result.value for result in results]
