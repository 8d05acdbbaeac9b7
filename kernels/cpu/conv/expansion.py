"""A 1x1 convolution and the depthwise one that follows it, as in MobileNet's blocks, in one kernel.

A task expands a band of rows to one panel of channels, and filters it while it is in the cache. So
the block's widest tensor is never stored, and never moves between cores.
"""

from typing import NamedTuple

from cudacnn.kernels.cpu import sums
from cudacnn.kernels.cpu.conv import gemm, problem
from cudacnn.kernels.cpu.conv.depthwise import Strip
from cudacnn.kernels.cpu.conv.gemm import Gemm, Matrix
from cudacnn.kernels.cpu.epilogue import Affine, Destination, Epilogue
from cudacnn.kernels.cpu.functions import Activation
from cudacnn.kernels.cpu.grid import Grid
from cudacnn.kernels.cpu.jit.control import loop, when
from cudacnn.kernels.cpu.jit.kernel import INDEX, Scratch, kernel, pointer, previous_task
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import splat
from cudacnn.kernels.cpu.jit.values import Int, Value, Variable, lanes, maximum, minimum
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower, unravel
from cudacnn.kernels.ops import Conv, Squeeze, Window
from cudacnn.kernels.ops.base import Group
from cudacnn.kernels.tensor import ceil_div

MOST_INPUTS = 256  # channels; with more, the 1x1 layer's own algorithms gain more
WIDEST = 7  # a filter's row is held in registers
ROWS_PER_SHARED = 16  # of a band, for each that it shares with the next, and so computes again


class ExpandedDepthwise(Group, frozen=True):
    expansion: Conv
    depthwise: Conv
    squeeze: Squeeze | None = None


def suits(first: Conv, second: Conv) -> bool:
    """This does not depend on the batch's size, so no answer does."""
    for op in first, second:
        if op.addend or op.dropout or op.statistics or op.preactivation or op.mask:
            return False
        if op.second_source or op.weights.shape[0] > 1 or op.x.shape[1] > 1:
            return False
    window = second.window
    return (
        (first.window, first.groups) == (Window(), 1)
        and first.x.channels <= MOST_INPUTS
        and second.groups == second.x.channels == second.y.channels > 1
        and (window.size[0], window.padding[0], window.dilation) == (1, 0, (1, 1, 1))
        and window.size[2] <= WIDEST
    )


class Band(NamedTuple):
    """A thread's rows of one panel of the expanded map, with zeros on both sides of each."""

    pixels: Pointer
    rows: Int
    row_stride: Int
    padding: Int  # columns
    starts: Pointer  # of each pixel that is not padding

    def prepare(self, columns: Int, width: int) -> None:
        sums.clear(self.pixels, self.rows * self.row_stride)
        for y in loop(self.rows):
            for x in loop(columns):
                self.starts[y * columns + x] = y * self.row_stride + (self.padding + x) * width

    def fill(self, matmul: Gemm, epilogue: Epilogue, channel: Value) -> None:
        def destinations(row: Value, count: int) -> list[Destination]:
            starts = [self.starts[row + i] for i in range(count)]
            columns = range(0, matmul.width, lanes())
            return [Destination(at + j, channel + j, lanes()) for at in starts for j in columns]

        for row in matmul.tiles():
            tile, places = matmul.tile(row, matmul.next_b(row)), destinations(row, matmul.height)
            if epilogue.is_cheap:
                epilogue.store_all(tile, places)
            else:
                for vector, place in zip(tile, places, strict=True):
                    self.pixels.store(place.offset, vector)
        if not epilogue.is_cheap:  # beside a whole tile, its constants would be spilled
            for row in loop(0, matmul.rows, 2):
                places = destinations(row, 2)
                epilogue.store_all([self.pixels.load(place.offset) for place in places], places)


class Filter(NamedTuple):
    """The depthwise layer. Its `size`, `stride` and `padding` are along the height."""

    weights: Pointer
    size: Int
    stride: Int
    padding: Int
    outputs: Grid
    epilogue: Epilogue

    def first_row(self, y: Value) -> Value:
        return y * self.stride - self.padding


@lower.register
def _lower(op: ExpandedDepthwise, context: Context) -> list[Step]:
    convs, target = (op.expansion, op.depthwise), context.target
    expansion, depthwise = (problem.forward(c.x, c.weights, c.y, c.window, c.groups) for c in convs)
    first, second = (Epilogue.forward(c, Affine.of(c.scale, c.bias, None)) for c in convs)
    x, window, strip = op.expansion.x, op.depthwise.window, Strip.of(depthwise)
    (rows, columns), (out_rows, out_columns, channels) = x.shape[2:4], depthwise.y.shape[2:]
    height, width = gemm.tile_shape(rows * columns, channels, target)
    packed, packing = expansion.filters.pack(width)

    (_, size, taps), stride = window.size, window.stride[1]
    bands = Chunks.evenly(out_rows, ceil_div(ROWS_PER_SHARED * max(size - stride, 1), stride))
    # The last tile and the last strip may both run over.
    held = min((bands.size - 1) * stride + size, rows) + ceil_div(height, columns)
    strips = ceil_div(out_columns, strip.length)
    row_stride = (strips * strip.length * strip.stride + taps - 1) * width
    pixels, starts = Scratch(held * row_stride), Scratch(held * columns, INDEX)
    band = Band(pointer(pixels), held, row_stride, window.padding[2], pointer(starts))

    geometry = size, stride, window.padding[1], depthwise.results
    pooled = op.squeeze and sums.PartialSums(op.squeeze.y, bands.tasks)
    squeeze = (pooled.partials, x.shape[0], op.squeeze.weight) if pooled and op.squeeze else None
    panels = Chunks(channels, width)
    launch = _correlate(
        x.shape[0] * bands.tasks * panels.tasks,
        x, Grid.of(x), x.channels, packed, (first.affine, first.activation), band,
        Filter(pointer(depthwise.weights), *geometry, second), squeeze, bands, panels,
        height=height, width=width, strip=strip,
    )  # fmt: skip
    steps = [*expansion.packing(packed, [packing], context), launch]
    return [*steps, *pooled.launches()] if pooled else steps


@kernel
def _correlate(
    task: Value,
    x: Pointer,
    inputs: Grid,
    k_size: Value,
    packed: Pointer,
    stages: tuple[Affine, Activation],
    band: Band,
    depthwise: Filter,
    squeeze: tuple[Pointer, Value, Value] | None,
    bands: Chunks,
    panels: Chunks,
    *,
    height: int,
    width: int,
    strip: Strip,
) -> None:
    image, number, panel = unravel(task, bands, panels)
    (first, last), (left, right) = bands.bounds(number), panels.bounds(panel)
    top = maximum(depthwise.first_row(first), 0)
    bottom = minimum(depthwise.first_row(last - 1) + depthwise.size, inputs.height)
    with when(previous_task() < 0):
        band.prepare(inputs.width, width)
    a = Matrix(x + inputs.pixel(image, 0, top, 0) * k_size, k_size, 1)
    b, count = packed + left * k_size, (bottom - top) * inputs.width
    matmul = Gemm(a, b, band.pixels, count, k_size, width, False, height)
    band.fill(matmul, Epilogue(band.pixels, *stages), left)

    outputs, epilogue, channels = depthwise.outputs, depthwise.epilogue, panels.total
    size = len(strip.offsets)
    for y in loop(first, last):
        line, origin = outputs.pixel(image, 0, y, 0), depthwise.first_row(y)
        rows = maximum(-origin, 0), minimum(inputs.height - origin, depthwise.size)
        for column in loop(0, outputs.width, strip.length):
            own = (minimum(column + i, outputs.width - 1) for i in range(strip.length))
            starts = [(line + each) * channels for each in own]
            for channel in loop(left, right, lanes()):
                totals = [Variable(splat(0)) for _ in starts]
                corner = band.pixels + (column * strip.stride * width + channel - left)
                for row in loop(*rows):
                    pixels = corner + (origin + row - top) * band.row_stride
                    weights = depthwise.weights + (row * size * channels + channel)
                    filters = [weights.load(tap * channels) for tap in range(size)]
                    strip.add_products(totals, lambda j: pixels.load(j * width), filters)  # noqa: B023
                strip.store(totals, starts, channel, channels, epilogue)
    if squeeze:
        partials, images, weight = squeeze
        pixels = epilogue.y + (outputs.pixel(image, 0, first, 0) * channels + left)
        own_sums = partials + ((number * images + image) * channels + left)
        for j, total in _column_sums(pixels, (last - first) * outputs.width, channels, width):
            own_sums.store(j, weight * total, right - left - j)


def _column_sums(start: Pointer, rows: Value, stride: Int, width: int) -> list[tuple[int, Value]]:
    """Each vector's first column, and its sums."""
    totals = {j: Variable(splat(0)) for j in range(0, width, lanes())}
    for row in loop(rows):
        for j, total in totals.items():
            total += start.load(row * stride + j)
    return [(j, total.value) for j, total in totals.items()]
