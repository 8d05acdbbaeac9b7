"""Broadcasting and reduction."""

import math
from collections.abc import Iterator, Sequence

from cudacnn.kernels.cpu.grid import Grid, pixels
from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.kernel import Scratch, kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.values import Value
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower
from cudacnn.kernels.cpu.sums import clear, sum_of_row
from cudacnn.kernels.ops import Broadcast, Reduce
from cudacnn.kernels.tensor import Tensor


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """In elements, of the four pixel axes. That of an axis of length 1 is 0, so it broadcasts."""
    shape = tensor.shape
    return tuple(math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis in range(4))


@lower.register
def _lower_broadcast(op: Broadcast, context: Context) -> list[Step]:
    rows, channels = Chunks.of_rows(pixels(op.y), op.y.channels), op.y.channels
    tensors = op.x, op.factor, op.addend, op.y
    layout = _strides(op.x), Grid.of(op.y), rows, channels
    one_channel = op.x.channels < channels
    return [_broadcast(rows.tasks, *tensors, float(op.scale), *layout, one_channel=one_channel)]


@kernel
def _broadcast(
    task: Value,
    x: Pointer,
    factor: Pointer | None,
    addend: Pointer | None,
    y: Pointer,
    scale: Value,
    strides: tuple[Value, Value, Value, Value],
    grid: Grid,
    rows: Chunks,
    channels: Value,
    *,
    one_channel: bool,
) -> None:
    for line in grid.lines(*rows.bounds(task)):
        start = x + (line.image * strides[0] + line.z * strides[1] + line.y * strides[2])
        for column in loop(line.start, line.stop):
            source, target = start + column * strides[3], (line.origin + column) * channels
            for c in vectors(channels):
                value = scale * (source[0] if one_channel else source.load(c))
                value = value * factor.load(target + c) if factor else value
                value = value + addend.load(target + c) if addend else value
                y.store(target + c, value, channels - c)


@lower.register
def _lower_reduce(op: Reduce, context: Context) -> list[Step]:
    rows, channels = Chunks.of_rows(pixels(op.y), op.x.size // pixels(op.y)), op.x.channels
    counts = tuple(n // m for n, m in zip(op.x.shape[:4], op.y.shape[:4], strict=True))
    tensors = op.x, op.factor, op.y, Scratch(channels)
    layout = _strides(op.x), counts, Grid.of(op.y), rows, channels
    one_channel = op.y.channels < channels
    return [_reduce(rows.tasks, *tensors, float(op.scale), *layout, one_channel=one_channel)]


def _offsets(start: Value, counts: Sequence[Value], strides: Sequence[Value]) -> Iterator[Value]:
    """Nested loops, one for each axis, over the offsets of a box's elements."""
    if not counts:
        yield start
        return
    for index in loop(counts[0]):
        yield from _offsets(start + index * strides[0], counts[1:], strides[1:])


@kernel
def _reduce(
    task: Value,
    x: Pointer,
    factor: Pointer | None,
    y: Pointer,
    sums: Pointer,
    scale: Value,
    strides: tuple[Value, Value, Value, Value],
    counts: tuple[Value, Value, Value, Value],
    grid: Grid,
    rows: Chunks,
    channels: Value,
    *,
    one_channel: bool,
) -> None:
    """Each pixel of y sums a box of x, with sides of `counts`, that starts at its own position."""
    for row in rows.items(task):
        image, depth, height = grid.locate(row // grid.width)
        start = image * strides[0] + depth * strides[1] + height * strides[2]
        clear(sums, channels)
        for at in _offsets(start + row % grid.width * strides[3], counts, strides):
            for c in vectors(channels):
                sums.add_to(c, x.load(at + c) * factor.load(at + c) if factor else x.load(at + c))
        if one_channel:
            y[row] = scale * sum_of_row(channels, sums.load)
        else:
            for c in vectors(channels):
                y.store(row * channels + c, scale * sums.load(c), channels - c)
