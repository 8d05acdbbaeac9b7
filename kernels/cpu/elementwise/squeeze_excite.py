"""Squeeze and excitation. Sums take images or their parts as tasks, and the others take pixels."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cudacnn.kernels import ops
from cudacnn.kernels.cpu import sums
from cudacnn.kernels.cpu.elementwise.pointwise import BatchNormTerm, finish_sums
from cudacnn.kernels.cpu.epilogue import Affine, Epilogue, write_mask
from cudacnn.kernels.cpu.functions import Activation
from cudacnn.kernels.cpu.grid import pixels
from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.kernel import Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.values import Operand, Value
from cudacnn.kernels.cpu.lowering import (
    TASK_ELEMENTS,
    Chunks,
    Context,
    Step,
    lower,
    unravel,
    workspace,
)
from cudacnn.kernels.tensor import ceil_div

SQUEEZE_PARTS = 16  # of a large image, so that predicting one image keeps the threads busy
PIXELS_AT_ONCE = 4  # or with few channels, each addition would wait for the last one's store


class Source(NamedTuple):
    """An `ops.Activated` as a kernel's argument."""

    x: Pointer
    affine: Affine
    activation: Activation
    pixels: int  # of one image
    channels: int

    @classmethod
    def of(cls, source: ops.Activated) -> "Source":
        x, affine = source.x, Affine.of(source.scale, source.shift, None)
        activation = Activation.of(source.function)
        return cls(pointer(x), affine, activation, math.prod(x.shape[1:4]), x.channels)

    def value(self, index: Value, channel: Value) -> Value:
        return self.activation(self.affine(self.x.load(index), index, channel))

    def derivative(self, index: Value, channel: Value) -> Operand:
        return self.activation.derivative_at_input(self.affine(self.x.load(index), index, channel))

    def walk(self, first: Value, last: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over the vectors of those pixels, yielding the image, index and channel of each."""
        for pixel in loop(first, last):
            image = pixel // self.pixels
            for channel in vectors(self.channels):
                yield image, pixel * self.channels + channel, channel


def _images(source: ops.Activated) -> Chunks:
    return Chunks.of_rows(source.x.shape[0], math.prod(source.x.shape[1:]))


@lower.register
def _lower_squeeze(op: ops.Squeeze, context: Context) -> list[Step]:
    source = Source.of(op.source)
    parts = Chunks.into(source.pixels, SQUEEZE_PARTS, ceil_div(4 * TASK_ELEMENTS, source.channels))
    total, images = sums.PartialSums(op.y, parts.tasks), _images(op.source)
    arguments = source, op.weight, total.partials, Scratch(source.channels), images, parts
    return [_squeeze(images.tasks * parts.tasks, *arguments), *total.launches()]


@kernel
def _squeeze(
    task: Value,
    source: Source,
    weight: Value,
    partials: Pointer,
    running: Pointer,
    images: Chunks,
    parts: Chunks,
) -> None:
    (group, part), channels = unravel(task, parts), source.channels
    for image in images.items(group):
        sums.clear(running, channels)
        first, last = (image * source.pixels + at for at in parts.bounds(part))
        whole = last - (last - first) % PIXELS_AT_ONCE
        for start, stop, count in (first, whole, PIXELS_AT_ONCE), (whole, last, 1):
            for pixel in loop(start, stop, count):
                for c in vectors(channels):
                    terms = [source.value((pixel + i) * channels + c, c) for i in range(count)]
                    running.add_to(c, sum(terms[1:], terms[0]))
        row = partials + (part * images.total + image) * channels
        for channel in vectors(channels):
            row.store(channel, weight * running.load(channel), channels - channel)


@lower.register
def _lower_excite(op: ops.Excite, context: Context) -> list[Step]:
    rows = Chunks.of_rows(pixels(op.y), op.y.channels)
    epilogue = Epilogue(pointer(op.y), Affine.of(None, None, op.addend), Activation.of(op.function))
    launch = _excite(rows.tasks, Source.of(op.source), op.gate, epilogue, rows)
    return (
        [launch, functools.partial(write_mask, op)] if op.mask and op.mask.persistent else [launch]
    )


@kernel
def _excite(task: Value, source: Source, gate: Pointer, epilogue: Epilogue, rows: Chunks) -> None:
    for image, index, channel in source.walk(*rows.bounds(task)):
        product = source.value(index, channel) * gate.load(image * source.channels + channel)
        epilogue.store(product, index, channel, source.channels - channel)


@lower.register
def _lower_gate_gradient(op: ops.GateGradient, context: Context) -> list[Step]:
    images, stride = _images(op.source), context.target.whole_vectors(op.dy.channels)
    outputs = op.d_gate, op.image_sums, Scratch(5 * stride), stride
    return [_gate_gradient(images.tasks, Source.of(op.source), op.dy, *outputs, images)]


@kernel
def _gate_gradient(
    task: Value,
    source: Source,
    dy: Pointer,
    d_gate: Pointer,
    image_sums: Pointer | None,
    running: Pointer,
    stride: Value,
    images: Chunks,
) -> None:
    channels = source.channels
    for image in images.items(task):
        sums.clear(running, 5 * stride)
        for _, index, channel in source.walk(image * source.pixels, (image + 1) * source.pixels):
            x, upstream = source.x.load(index), dy.load(index)
            terms: list[Operand] = [upstream * source.value(index, channel)]
            if image_sums:
                derivative = source.derivative(index, channel)
                g = upstream * derivative
                terms += [g, g * x, derivative, x * derivative]
            for kind, term in enumerate(terms):
                running.add_to(kind * stride + channel, term)
        sums.copy(running, d_gate + image * channels, channels)
        if image_sums:
            for kind in range(4):
                row = image_sums + (4 * image + kind) * channels
                sums.copy(running + (kind + 1) * stride, row, channels)


class Gating(NamedTuple):
    """The two paths by which a gradient reaches the map."""

    gate: Pointer
    d_squeezed: Pointer
    weight: Operand

    def __call__(self, at: Value, through_product: Value, through_pooling: Operand = 1) -> Value:
        pooled = self.d_squeezed.load(at) * self.weight
        return through_product * self.gate.load(at) + pooled * through_pooling


@lower.register
def _lower_gradient(op: ops.SqueezeExciteGradient, context: Context) -> list[Step]:
    source, images, channels = Source.of(op.source), op.dy.shape[0], op.dy.channels
    gating = Gating(pointer(op.gate), pointer(op.d_squeezed), op.weight)
    steps: list[Step] = []
    term = None
    if op.image_sums:
        stride = context.target.whole_vectors(channels)
        mean = op.scaling.mean if isinstance(op.scaling, ops.BatchNormBackward) else None
        partials, rows = workspace(images * 2 * stride), Chunks.of_rows(images, 4 * channels)
        finish, term = finish_sums(partials, images, op.dy, op.scaling, op.d_shift, context)
        layout = stride, channels, rows
        steps = [_partial_sums(rows.tasks, op.image_sums, gating, mean, partials, *layout), finish]
    if op.dx:
        rows = Chunks.of_rows(pixels(op.dy), channels)
        steps.append(_input_gradient(rows.tasks, source, op.dy, gating, term, op.dx, rows))
    return steps


@kernel
def _partial_sums(
    task: Value,
    image_sums: Pointer,
    gating: Gating,
    mean: Pointer | None,
    partials: Pointer,
    stride: Value,
    channels: Value,
    images: Chunks,
) -> None:
    """Writes each image's sums of g and of g * (x - mean)."""
    for image in images.items(task):
        for channel in vectors(channels):
            own = [image_sums.load((4 * image + kind) * channels + channel) for kind in range(4)]
            of_g, of_product = (gating(image * channels + channel, *own[i::2]) for i in range(2))
            partials.store(2 * image * stride + channel, of_g)
            centred = of_product - of_g * mean.load(channel) if mean else of_product
            partials.store((2 * image + 1) * stride + channel, centred)


@kernel
def _input_gradient(
    task: Value,
    source: Source,
    dy: Pointer,
    gating: Gating,
    term: BatchNormTerm | None,
    dx: Pointer,
    rows: Chunks,
) -> None:
    scale = source.affine.scale
    for image, index, channel in source.walk(*rows.bounds(task)):
        g = gating(image * source.channels + channel, dy.load(index))
        g *= source.derivative(index, channel)
        if term:
            g = term.subtracted_from(g, image * source.pixels < term.live_pixels(), index, channel)
        dx.store(index, g * scale.load(channel) if scale else g, source.channels - channel)
