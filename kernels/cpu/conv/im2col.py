"""Convolution as one matrix product. Each task lays out its own patches, so they stay in cache."""

from collections.abc import Iterator
from typing import NamedTuple

from cudacnn.kernels.cpu import sums
from cudacnn.kernels.cpu.conv import gemm
from cudacnn.kernels.cpu.conv.gemm import ROWS, Matrix, Product, Stream
from cudacnn.kernels.cpu.conv.problem import Correlation, Placement
from cudacnn.kernels.cpu.epilogue import Epilogue
from cudacnn.kernels.cpu.grid import Grid
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import INDEX, Launch, Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.values import Int, Value, clamp, lanes, maximum, minimum, where
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, ceil_div

BLOCK_BYTES = 1 << 18  # of a task's patches
FEWEST_ROWS, MOST_ROWS = 8 * ROWS, 64 * ROWS  # fewer rows do not repay reading the weights
LARGEST_BLOCK_BYTES = 1 << 22
DEPTH_BLOCK = 512  # rows of a panel that are used at a time
WGRAD_BLOCK, WGRAD_PIXELS = 288, 128  # rows and columns of a task's gradient, and its steps in K
TASKS = 32  # wanted where there is enough work
TASK_PRODUCTS = 1 << 19  # the least work for a task


class Patches(NamedTuple):
    """The matrix that has a row for each result, and a column for each tap and channel."""

    x: Pointer
    grid: Grid
    pixel_stride: Int
    channels: Int  # of a group
    results: Grid
    strides: tuple[Int, ...]
    offsets: Pointer | None  # None where x itself is the matrix

    @classmethod
    def of(cls, problem: Correlation) -> "Patches":
        x, channels = problem.x, problem.filters.shape[0]
        offsets = None if problem.is_pointwise else pointer(problem.offsets)
        geometry = problem.results, problem.strides, offsets
        return cls(pointer(x), Grid.of(x), x.channels, channels, *geometry)

    def copy(
        self, group: Value, rows: tuple[Value, Value], columns: tuple[Int, Int], to: Matrix
    ) -> None:
        """Writes a block of it. Each row of `to` needs a spare vector at its end."""
        (first, last), (left, right) = rows, columns
        x = self.x + group * self.channels
        if not self.offsets:
            for row in loop(first, last):
                source, target = (
                    x + (row * self.pixel_stride + left),
                    to.start + (row - first) * to.row_stride,
                )
                for j in vectors(right - left):
                    target.store(j, source.load(j))
            return
        for line in self.results.lines(first, last):
            for tap in loop(left // self.channels, (right + self.channels - 1) // self.channels):
                dz, dy, dx = (self.offsets[3 * tap + axis] for axis in range(3))
                z, y = line.z * self.strides[0] + dz, line.y * self.strides[1] + dy
                start = maximum(left - tap * self.channels, 0)
                count = minimum(right - tap * self.channels, self.channels) - start
                stride, width = self.strides[2], self.grid.width
                # The results whose tap falls inside the image.
                begin, end = (
                    clamp((maximum(edge - dx, 0) + stride - 1) // stride, line.start, line.stop)
                    for edge in (0, where(self.grid.has_line(z, y), width, dx))
                )
                end = maximum(begin, end)
                source = x + (self.grid.pixel(line.image, z, y, dx) * self.pixel_stride + start)
                target = to.start + (tap * self.channels + start - left)
                target += (line.origin - first) * to.row_stride
                # A last vector may run over, into columns that the next tap then writes.
                for column, j in _each_vector(begin, end, count):
                    vector = source.load(column * stride * self.pixel_stride + j)
                    target.store(column * to.row_stride + j, vector)
                for outside in (line.start, begin), (end, line.stop):
                    for column in loop(*outside):
                        for j in vectors(count):
                            target.store(column * to.row_stride + j, 0)

    def near(self, group: Value, row: Value) -> Pointer:
        """The pixel of x at the corner of a row's window, if there were no padding."""
        pixel = row
        if self.offsets:
            image, z, y = self.results.locate(row // self.results.width)
            at = zip((z, y, row % self.results.width), self.strides, strict=True)
            pixel = self.grid.pixel(image, *(i * stride for i, stride in at))
        return self.x + (pixel * self.pixel_stride + group * self.channels)


def _each_vector(first: Value, last: Value, count: Value) -> Iterator[tuple[Value, Value]]:
    """Loops over rows of `count` elements, with the longer loop inside."""
    with when(count <= 2 * lanes()):
        for j in vectors(count):
            for row in loop(first, last):
                yield row, j
    with when(count > 2 * lanes()):
        for row in loop(first, last):
            for j in vectors(count):
                yield row, j


def correlate(problem: Correlation, epilogue: Epilogue, context: Context) -> list[Step]:
    target, filters, patches = context.target, problem.filters, Patches.of(problem)
    depth, columns = len(filters.taps) * filters.shape[0], filters.shape[1]
    width = gemm.panel_width(columns, target)
    packed, packing = filters.pack(width)
    stride = gemm.row_stride(depth + target.lanes, target)
    rows = _row_blocks(problem.rows, stride * target.real.itemsize)
    panel_count = ceil_div(columns, width)
    wanted = min(TASKS, problem.rows * depth * columns // TASK_PRODUCTS + 1)
    panels = Chunks(panel_count, ceil_div(panel_count, ceil_div(wanted, rows.tasks)))
    block = Scratch(0 if problem.is_pointwise else rows.size * stride)
    launch = _correlate(
        problem.groups * rows.tasks * panels.tasks,
        patches, packed, depth, columns, problem.y.channels, problem.placement, epilogue,
        rows, rows.tasks, panels, panels.tasks,
        Matrix(pointer(block), stride, 1), Scratch(rows.size, INDEX), Scratch(rows.size * width),
        width=width,
    )  # fmt: skip
    return [*problem.packing(packed, [packing], context), launch]


def _row_blocks(rows: int, row_bytes: int) -> Chunks:
    fewest = min(FEWEST_ROWS, LARGEST_BLOCK_BYTES // row_bytes + 1)
    most = max(min(BLOCK_BYTES // row_bytes, MOST_ROWS, ceil_div(rows, TASKS)), fewest)
    return Chunks.evenly(rows, most, ROWS)


@kernel
def _correlate(
    task: Value,
    patches: Patches,
    packed: Pointer,
    depth: Value,
    columns: Value,
    channels: Value,
    placement: Placement,
    epilogue: Epilogue,
    row_blocks: Chunks,
    row_tasks: Value,
    panels: Chunks,
    panel_tasks: Value,
    block: Matrix,
    pixels: Pointer,
    results: Pointer,
    *,
    width: int,
) -> None:
    first, last = row_blocks.bounds(task // panel_tasks % row_tasks)
    group, rows = task // panel_tasks // row_tasks, last - first
    if patches.offsets:
        a = Matrix(block.start, block.row_stride, 1)
        patches.copy(group, (first, last), (0, depth), a)
    else:
        start = first * patches.pixel_stride + group * patches.channels
        a = Matrix(patches.x + start, patches.pixel_stride, 1)
    for line in patches.results.lines(first, last):
        for x in loop(line.start, line.stop):
            pixels[line.origin + x - first] = placement.pixel(line, x)
    with when(depth.equals(0)):  # a phase of dgrad that no tap reaches
        sums.clear(results, rows * width)
    start, end = patches.near(group, first), patches.near(group, last)

    def upcoming(row: Value, k: Value) -> Stream:
        """The input of the tile after next or, where it is copied first, of the next task."""
        if patches.offsets:
            rate = (end.distance_from(start)) // maximum(rows * depth // ROWS, 1) + 1
            return Stream(end + (row // ROWS * depth + k) * rate, rate)
        return Stream(start + ((row + 2 * ROWS) * a.row_stride + k * ROWS), ROWS)

    for panel in panels.items(task % panel_tasks):
        b = packed + (group * panels.total + panel) * depth * width
        for k in loop(0, maximum(depth, 1), DEPTH_BLOCK):
            steps = minimum(depth - k, DEPTH_BLOCK)
            product = Product(
                a._replace(start=a.start + k), b + k * width, results, rows, steps, width, k > 0
            )
            for row in product.tiles():
                finished = row, where(k + steps < depth, row, minimum(row + ROWS, rows))
                for i in loop(*finished):
                    for j in range(0, width, lanes()):
                        epilogue.prefetch(
                            pixels[i] * channels + group * columns + panel * width + j
                        )
                with when(depth > 0):
                    product.multiply_tile(row, product.next_b(row), upcoming(row, k))
                for i in loop(*finished):
                    for j in range(0, width, lanes()):
                        column = panel * width + j
                        channel = group * columns + column
                        index = pixels[i] * channels + channel
                        epilogue.store(
                            results.load(i * width + j), index, channel, columns - column
                        )


def weight_gradient(problem: Correlation, accumulate: bool, context: Context) -> list[Launch]:
    """`problem` is the forward pass, with dy as its output and the gradient as its weights."""
    target, (inputs, columns) = context.target, problem.filters.shape
    depth, width = problem.window.taps * inputs, gemm.panel_width(columns, target)
    rows = Chunks.evenly(depth, WGRAD_BLOCK, ROWS)
    outputs = Chunks.evenly(columns, WGRAD_BLOCK, width)
    blocks = problem.groups * rows.tasks * outputs.tasks
    splits = Chunks.evenly(
        problem.rows, max(problem.rows // ceil_div(TASKS, blocks), 4 * WGRAD_PIXELS)
    )
    total = sums.PartialSums(problem.weights, splits.tasks, accumulate)
    stride = gemm.row_stride(rows.size + target.lanes, target)
    launch = _weight_gradient(
        splits.tasks * blocks,
        Patches.of(problem), problem.y, problem.y.channels, total.partials,
        splits, blocks, rows, rows.tasks, outputs, outputs.tasks,
        Matrix(pointer(Scratch(WGRAD_PIXELS * stride)), stride, 1),
        Scratch(WGRAD_PIXELS * outputs.size), Scratch(rows.size * outputs.size),
        width=width,
    )  # fmt: skip
    return [launch, *total.launches()]


@kernel
def _weight_gradient(
    task: Value,
    patches: Patches,
    dy: Pointer,
    channels: Value,
    partials: Pointer,
    splits: Chunks,
    blocks: Value,
    rows: Chunks,
    row_tasks: Value,
    outputs: Chunks,
    output_tasks: Value,
    block: Matrix,
    panels: Pointer,
    results: Pointer,
    *,
    width: int,
) -> None:
    split, place = task // blocks, task % blocks
    group = place // output_tasks // row_tasks
    top, bottom = rows.bounds(place // output_tasks % row_tasks)
    left, right = outputs.bounds(place % output_tasks)
    corner, (first, last) = group * outputs.total + left, splits.bounds(split)
    transposed = Matrix(block.start, 1, block.row_stride)
    for pixel in loop(first, last, WGRAD_PIXELS):
        steps = minimum(last - pixel, WGRAD_PIXELS)
        patches.copy(group, (pixel, pixel + steps), (top, bottom), block)
        for k in loop(steps):
            for column in loop(0, right - left, width):
                for j in range(0, width, lanes()):
                    vector = dy.load((pixel + k) * channels + corner + column + j)
                    panels.store(column * WGRAD_PIXELS + k * width + j, vector)
        next_x = patches.near(group, pixel + steps) + top % patches.channels
        for column in loop(0, right - left, width):
            b, c = panels + column * WGRAD_PIXELS, results + column * rows.size
            product = Product(transposed, b, c, bottom - top, steps, width, pixel > first)
            for row in product.tiles():
                # Each tile prefetches one vector of each of the next pixels, of x and of dy.
                ahead = (column // width * rows.size + row) // ROWS * lanes()
                of_x = Stream(
                    next_x + minimum(ahead, minimum(patches.channels, bottom - top) - 1),
                    patches.pixel_stride * patches.strides[2],
                )
                of_dy = Stream(
                    dy + ((pixel + steps) * channels + corner + minimum(ahead, right - left - 1)),
                    channels,
                )
                product.multiply_tile(row, of_x, of_dy)
    for row in loop(bottom - top):
        target = partials + ((split * rows.total + top + row) * channels + corner)
        for j in vectors(right - left):
            result = results.load(j // width * width * rows.size + row * width + j % width)
            target.store(j, result, right - left - j)
