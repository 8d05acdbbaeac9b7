"""Scaling, adding, pooling, activating and dropout in one pass over memory, and their gradient."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from cudacnn.kernels.cpu import sums
from cudacnn.kernels.cpu.elementwise.pooling import Pool
from cudacnn.kernels.cpu.epilogue import NO_AFFINE, ActivationGradient, Affine, Epilogue, write_mask
from cudacnn.kernels.cpu.grid import Grid, Line, pixels
from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.kernel import Launch, Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.values import Value, maximum, real, where
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower, workspace
from cudacnn.kernels.cpu.memory import Memory
from cudacnn.kernels.cpu.windows import at_argmax
from cudacnn.kernels.ops import (
    BatchNormBackward,
    Pointwise,
    PointwiseGradient,
    Pooling,
    Reduce,
    Scaling,
)
from cudacnn.kernels.tensor import Tensor


@lower.register
def _lower_forward(op: Pointwise, context: Context) -> list[Step]:
    affine = Affine.of(op.scale, op.shift, op.addend)
    if pooling := op.global_pooling:
        return lower(Reduce(op.x, op.y, scale=pooling.tap_weight), context)  # it reads x in order
    if op.pooling:
        rows = Chunks.of_rows(pixels(op.y), op.y.channels * op.pooling.window.taps)
        geometry = Grid.of(op.x), Grid.of(op.y), op.y.channels, op.argmax
        epilogue = Epilogue.forward(op, NO_AFFINE)
        launch = _pool(rows.tasks, op.x, affine, geometry, epilogue, rows, pooling=op.pooling)
    else:
        launch = apply_epilogue(op.x, Epilogue.forward(op, affine))
    steps: list[Step] = [launch, *(lower(op.statistics, context) if op.statistics else [])]
    if any(saved and saved.persistent for saved in (op.mask, op.pooled_x)):
        steps.append(functools.partial(_write_mask_and_pooled_x, op))
    return steps


def _write_mask_and_pooled_x(op: Pointwise, memory: Memory) -> None:
    """The gradient here reads neither, so this runs only as the reference for a GPU."""
    write_mask(op, memory)
    if op.pooled_x and op.pooling and op.argmax:
        memory[op.pooled_x] = at_argmax(memory[op.x], op.pooling.window, memory[op.argmax])


def apply_epilogue(x: Tensor, epilogue: Epilogue) -> Launch:
    """x may be the epilogue's own output."""
    per_channel = epilogue.affine.scale or epilogue.affine.shift
    width = x.channels if per_channel or len(x.shape) < 5 else x.shape[3] * x.channels
    rows = Chunks.of_rows(x.size // width, width)
    return _map(rows.tasks, x, epilogue, rows, width)


@kernel
def _map(task: Value, x: Pointer, epilogue: Epilogue, rows: Chunks, width: Value) -> None:
    for row in rows.items(task):
        for channel in vectors(width):
            index = row * width + channel
            epilogue.store(x.load(index), index, channel, width - channel)


Geometry = tuple[Grid, Grid, Value, Pointer | None]


@kernel
def _pool(
    task: Value,
    x: Pointer,
    affine: Affine,
    geometry: Geometry,
    epilogue: Epilogue,
    rows: Chunks,
    *,
    pooling: Pooling,
) -> None:
    pool = Pool(pooling, *geometry)
    for line, column, channel, index in _walk(pool.outputs, rows, task, pool.channels):
        result = pool.forward(line, column, channel, lambda at: affine(x.load(at), at, channel))  # noqa: B023
        epilogue.store(result, index, channel, pool.channels - channel)


def _walk(
    grid: Grid, rows: Chunks, task: Value, channels: Value
) -> Iterator[tuple[Line, Value, Value, Value]]:
    """Loops over a task's vectors, yielding the line, column, channel and index of each."""
    for line in grid.lines(*rows.bounds(task)):
        for column in loop(line.start, line.stop):
            for channel in vectors(channels):
                yield line, column, channel, (line.origin + column) * channels + channel


class Sums(NamedTuple):
    """Per channel, of g and of g * (x - mean): a thread's running sums, and each task's totals."""

    running: Pointer
    partials: Pointer
    stride: int  # from the first kind to the second
    x: Pointer | None
    mean: Pointer | None


@lower.register
def _lower_gradient(op: PointwiseGradient, context: Context) -> list[Step]:
    like_x, before, unpooling = op.like_x, op.preactivation, op.unpooling
    norm = op.scaling if isinstance(op.scaling, BatchNormBackward) else None
    mean, step = (norm.mean, norm.step) if norm else (None, None)
    scale = op.scaling.scale if op.scaling else None
    channels, stride = like_x.channels, context.target.whole_vectors(like_x.channels)
    rows = Chunks.of_rows(pixels(like_x), channels)
    totals = None
    if op.d_shift or op.d_scale or step:
        rows = Chunks.for_column_sums(pixels(like_x), channels)
        running, partials = Scratch(2 * stride), workspace(rows.tasks * 2 * stride)
        x = op.x if op.d_scale or step else None
        totals = Sums(pointer(running), pointer(partials), stride, pointer(x), pointer(mean))

    # Where x is read anyway, it gives the same sign as y, so y need not be read.
    is_relu = op.activation.function.name == "relu" and not (unpooling or op.has_addend)
    recomputed = None
    if before and (not op.activation.function.backward_from_output or (is_relu and step)):
        recomputed = before.x, Affine.of(before.scale, before.shift, before.addend)
    # With the batch's own statistics, dx needs the sums, so g waits in dx for a second pass.
    g = op.d_addend or (op.dx if step else None)
    steps: list[Step] = [
        _backward(
            rows.tasks, op.dy, ActivationGradient.of(op.activation, op.dy), recomputed,
            (Grid.of(like_x), Grid.of(op.dy), channels, unpooling.argmax if unpooling else None),
            g, (op.dx, scale) if op.dx and not step else None, totals, rows,
            pooling=unpooling.pooling if unpooling else None,
        )
    ]  # fmt: skip
    if totals:
        finish, term = finish_sums(partials, rows.tasks, like_x, op.scaling, op.d_shift, context)
        steps.append(finish)
        if term and op.dx:
            steps.append(_batch_norm_gradient(rows.tasks, g, term, scale, op.dx, rows, channels))
    return steps


class BatchNormTerm(NamedTuple):
    """What the batch's own statistics take from g. It is a + b * (x - mean), for each channel."""

    a: Pointer
    b: Pointer
    x: Pointer
    mean: Pointer
    step: Pointer
    image_pixels: int

    def live_pixels(self) -> Value:
        return self.step.field("live")[0] * self.image_pixels

    def subtracted_from(self, g: Value, is_live: Value, index: Value, channel: Value) -> Value:
        centred = self.x.load(index) - self.mean.load(channel)
        lost = self.a.load(channel) + centred * self.b.load(channel)
        return where(is_live, g - lost, 0)


def finish_sums(
    partials: Tensor,
    rows: int,
    like_x: Tensor,
    scaling: Scaling | None,
    d_shift: Tensor | None,
    context: Context,
) -> tuple[Launch, BatchNormTerm | None]:
    """Adds up `rows` pairs of partial sums, which are laid out as in `Sums`."""
    columns = Chunks(like_x.channels, 4 * context.target.lanes)
    stride = context.target.whole_vectors(like_x.channels)
    norm, term = scaling if isinstance(scaling, BatchNormBackward) else None, None
    if norm and norm.step:
        tensors = workspace(stride), workspace(stride), norm.x, norm.mean, norm.step
        a, b, x, mean, step = (pointer(tensor) for tensor in tensors)
        term = BatchNormTerm(a, b, x, mean, step, pixels(like_x) // like_x.shape[0])
    outputs = scaling.d_scale if scaling else None, d_shift, term
    inverse_std = norm.inverse_std if norm else None
    return _finish_sums(columns.tasks, partials, rows, stride, columns, inverse_std, *outputs), term


@kernel
def _backward(
    task: Value,
    dy: Pointer,
    activation: ActivationGradient,
    recomputed: tuple[Pointer, Affine] | None,
    geometry: Geometry,
    g_out: Pointer | None,
    scaled_out: tuple[Pointer, Pointer | None] | None,
    totals: Sums | None,
    rows: Chunks,
    *,
    pooling: Pooling | None,
) -> None:
    grid, _, channels, _ = geometry
    if totals:
        sums.clear(totals.running, 2 * totals.stride)
    for line, column, channel, index in _walk(grid, rows, task, channels):
        if pooling:
            pool = Pool(pooling, *geometry)
            g = pool.backward(line, column, channel, lambda at: activation(dy.load(at), at))
        elif recomputed:
            x, affine = recomputed
            g = activation(dy.load(index), index, affine(x.load(index), index, channel))
        else:
            g = activation(dy.load(index), index)
        if totals:
            totals.running.add_to(channel, g)
        if totals and totals.x:
            centred = totals.x.load(index) - (totals.mean.load(channel) if totals.mean else 0)
            totals.running.add_to(totals.stride + channel, g * centred)
        if g_out:
            g_out.store(index, g, channels - channel)
        if scaled_out:
            dx, scale = scaled_out
            dx.store(index, g * scale.load(channel) if scale else g, channels - channel)
    if totals:
        sums.copy(totals.running, totals.partials + task * 2 * totals.stride, 2 * totals.stride)


@kernel
def _finish_sums(
    task: Value,
    partials: Pointer,
    rows: Value,
    stride: Value,
    columns: Chunks,
    inverse_std: Pointer | None,
    d_scale: Pointer | None,
    d_shift: Pointer | None,
    term: BatchNormTerm | None,
) -> None:
    for channel in columns.vectors(task):
        of_g, of_product = (
            sums.sum_in_float64(partials + (channel + offset), rows, 2 * stride).to(real())
            for offset in (0, stride)
        )
        factor = inverse_std.load(channel) if inverse_std else 1
        for output, value in (d_shift, of_g), (d_scale, of_product * factor):
            if output:
                output.store(channel, value, columns.total - channel)
        if term:
            count = maximum(term.live_pixels(), 1).to(real())
            term.a.store(channel, of_g / count)
            term.b.store(channel, of_product * factor * factor / count)


@kernel
def _batch_norm_gradient(
    task: Value,
    g: Pointer,
    term: BatchNormTerm,
    scale: Pointer,
    dx: Pointer,
    rows: Chunks,
    channels: Value,
) -> None:
    live_rows = term.live_pixels()
    for row in rows.items(task):
        for channel in vectors(channels):
            index = row * channels + channel
            result = term.subtracted_from(g.load(index), row < live_rows, index, channel)
            dx.store(index, result * scale.load(channel), channels - channel)
