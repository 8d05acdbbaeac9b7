"""Layer norm over each pixel's channels, and its gradient. A row is read from memory once."""

from collections.abc import Callable

from cudacnn.kernels.cpu.grid import pixels
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import vectors
from cudacnn.kernels.cpu.jit.kernel import Scratch, kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.values import Value, real
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower
from cudacnn.kernels.cpu.sums import PartialSums, clear, copy, sum_of_row
from cudacnn.kernels.ops import LayerNorm, LayerNormGradient


def _mean(channels: Value, term: Callable[[Value], Value]) -> Value:
    return sum_of_row(channels, term) / channels.to(real())


def _standardizer(
    row: Pointer, channels: Value, epsilon: Value
) -> tuple[Callable[[Value], Value], Value]:
    """Returns the function that loads (x - mean) * inverse_std at a channel, and inverse_std."""
    mean = _mean(channels, row.load)
    variance = _mean(channels, lambda c: (centred := row.load(c) - mean) * centred)
    inverse_std = 1 / maths.sqrt(variance + epsilon)
    return lambda c: (row.load(c) - mean) * inverse_std, inverse_std


@lower.register
def _lower_forward(op: LayerNorm, context: Context) -> list[Step]:
    rows = Chunks.of_rows(pixels(op.x), op.x.channels)
    arguments = op.x, op.gamma, op.beta, op.y, rows, op.x.channels, float(op.epsilon)
    return [_forward(rows.tasks, *arguments)]


@kernel
def _forward(
    task: Value,
    x: Pointer,
    gamma: Pointer | None,
    beta: Pointer | None,
    y: Pointer,
    rows: Chunks,
    channels: Value,
    epsilon: Value,
) -> None:
    for row in rows.items(task):
        z, _ = _standardizer(x + row * channels, channels, epsilon)
        for c in vectors(channels):
            scaled = z(c) * gamma.load(c) if gamma else z(c)
            y.store(row * channels + c, scaled + beta.load(c) if beta else scaled, channels - c)


@lower.register
def _lower_gradient(op: LayerNormGradient, context: Context) -> list[Step]:
    channels = op.x.channels
    rows = Chunks.for_column_sums(pixels(op.x), channels)
    sums = [total and PartialSums(total, rows.tasks) for total in (op.d_gamma, op.d_beta)]
    partials = tuple(each and each.partials for each in sums)
    scratch = Scratch(channels), Scratch(channels)
    tensors = op.x, op.gamma, op.dy, op.addend, op.dx, partials, scratch
    launch = _gradient(rows.tasks, *tensors, rows, channels, float(op.epsilon))
    return [launch, *(step for each in sums if each for step in each.launches())]


@kernel
def _gradient(
    task: Value,
    x: Pointer,
    gamma: Pointer | None,
    dy: Pointer,
    addend: Pointer | None,
    dx: Pointer | None,
    partials: tuple[Pointer | None, Pointer | None],
    sums: tuple[Pointer, Pointer],
    rows: Chunks,
    channels: Value,
    epsilon: Value,
) -> None:
    def one_row(start: Value) -> None:
        def dz(c: Value) -> Value:
            return dy.load(start + c) * gamma.load(c) if gamma else dy.load(start + c)

        z, inverse_std = _standardizer(x + start, channels, epsilon)
        mean, projection = _mean(channels, dz), _mean(channels, lambda c: dz(c) * z(c))
        for c in vectors(channels):
            d_gamma.add_to(c, dy.load(start + c) * z(c))
            d_beta.add_to(c, dy.load(start + c))
            if dx:
                own = (dz(c) - mean - z(c) * projection) * inverse_std
                dx.store(start + c, own + addend.load(start + c) if addend else own, channels - c)

    d_gamma, d_beta = sums
    for total in sums:
        clear(total, channels)
    for row in rows.items(task):
        one_row(row * channels)
    for total, partial in zip(sums, partials, strict=True):
        if partial:
            copy(total, partial + task * channels, channels)
