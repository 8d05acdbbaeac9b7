"""Winograd's F(4x4, 3x3) and F(4x4, 5x5), in all three passes.

A tile of 16 outputs takes 36 products instead of 144, or 64 instead of 400. A task transforms a
block of tiles, multiplies one matrix for each position in a tile, and transforms back, all within
its own cache. The depth of a 3-D window is treated as more input channels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cudacnn.kernels.cpu.conv import gemm
from cudacnn.kernels.cpu.conv.gemm import ROWS, Matrix, Product, Stream
from cudacnn.kernels.cpu.conv.problem import Correlation
from cudacnn.kernels.cpu.conv.winograd_transforms import TILE, Square, matrices, transform
from cudacnn.kernels.cpu.epilogue import Epilogue
from cudacnn.kernels.cpu.grid import Grid
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import Launch, Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.values import Int, Value, inside, minimum
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, ceil_div, workspace
from cudacnn.kernels.cpu.sums import PartialSums
from cudacnn.kernels.tensor import Real, Tensor

TASKS = 32  # wanted where there is enough work
WGRAD_BLOCK, WGRAD_TILES = 128, 48  # channels each way in a task's gradient, and its steps in K
FILTER_COLUMNS = 512  # that a task transforms
# The costs of transforming a tile's channel and of transforming a filter, in multiplications.
TILE_COST, FILTER_COST = 7, 24


class Tiles(NamedTuple):
    """Square tiles of x that start TILE apart. Pixels outside it are zeros."""

    x: Pointer
    grid: Grid
    channels: Int
    tiles: Grid
    offset: tuple[Int, ...]  # of the first tile
    zeros: Pointer

    @classmethod
    def of(cls, x: Tensor, problem: Correlation, offset: tuple[int, ...]) -> "Tiles":
        zeros = Tensor("zeros", (x.channels,), Real.FULL, persistent=True)
        return cls(pointer(x), Grid.of(x), x.channels, _tiles(problem), offset, pointer(zeros))

    def corner(self, tile: Value) -> tuple[Value, Value, Value, Value]:
        image, z, y = self.tiles.locate(tile // self.tiles.width)
        dz, dy, dx = self.offset
        return image, z + dz, y * TILE + dy, tile % self.tiles.width * TILE + dx

    def indices(self, tile: Value, skipped: int, channel: Value, count: Int) -> Iterator[Value]:
        """Loops over the vectors of TILE x TILE pixels, after `skipped` rows and columns."""
        image, z, top, left = self.corner(tile)
        for i in loop(TILE):
            start = self.grid.pixel(image, z, top + skipped + i, left + skipped) * self.channels
            for offset in vectors(count):
                for j in range(TILE):
                    yield start + j * self.channels + channel + offset

    def pixel(self, image: Value, z: Value, y: Value, x: Value) -> Pointer:
        present = self.grid.has_line(z, y) & inside(x, self.grid.width)
        return (self.x + self.grid.pixel(image, z, y, x) * self.channels).or_else(
            present, self.zeros
        )


def pays(problem: Correlation, target: CpuTarget) -> bool:
    depth, height, width = problem.axes
    size = len(width.taps)
    if problem.groups > 1 or size not in (3, 5) or len(height.taps) != size:
        return False
    for axis in problem.axes:
        adjacent = (
            axis.offsets == tuple(range(axis.offsets[0], axis.offsets[-1] + 1))
            if axis.taps
            else False
        )
        if (axis.stride, axis.step) != (1, 1) or not adjacent:
            return False
    inputs, outputs = map(target.whole_vectors, problem.filters.shape)
    tiles, inputs = _tile_count(problem), inputs * len(depth.taps)
    products = inputs * outputs * (tiles + FILTER_COST) + TILE_COST * (inputs + outputs) * tiles
    direct = problem.rows * len(problem.filters.taps) * problem.filters.shape[0] * outputs
    return (TILE + size - 1) ** 2 * products < direct


def _tiles(problem: Correlation) -> Grid:
    depth, height, width = (axis.count for axis in problem.axes)
    return Grid(depth, ceil_div(height, TILE), ceil_div(width, TILE))


def _tile_count(problem: Correlation) -> int:
    depth, height, width = (axis.count for axis in problem.axes)
    return problem.x.shape[0] * depth * ceil_div(height, TILE) * ceil_div(width, TILE)


def _input_tiles(problem: Correlation) -> Tiles:
    return Tiles.of(problem.x, problem, tuple(axis.offsets[0] for axis in problem.axes))


def correlate(problem: Correlation, epilogue: Epilogue, context: Context) -> list[Step]:
    target, (planes, size, _) = context.target, problem.taps.shape
    filters = problem.filters._replace(taps=problem.taps.transpose(1, 2, 0).ravel())
    depth, columns = planes * filters.shape[0], filters.shape[1]
    width, positions = gemm.panel_width(columns, target), (TILE + size - 1) ** 2
    panel_count, panel_size = ceil_div(columns, width), depth * width
    packed, packing = filters.pack(width)
    transformed = workspace(panel_count * positions * panel_size)
    parts = Chunks(panel_size, FILTER_COLUMNS)
    transforming = _transform_filters(
        panel_count * parts.tasks, packed, transformed, parts, parts.tasks,
        Scratch(positions * FILTER_COLUMNS),
        size=size,
    )  # fmt: skip

    # Larger filters come from further out in the cache, so it takes more tiles to hide their wait.
    filter_bytes = transformed.size * target.real.itemsize
    most = 4 * ROWS if filter_bytes < 1 << 20 else 8 * ROWS if filter_bytes < 1 << 24 else 12 * ROWS
    blocks = Chunks.evenly(_tile_count(problem), most, ROWS)
    panels = Chunks.evenly(panel_count, max(panel_count // ceil_div(TASKS // 4, blocks.tasks), 1))
    stride = gemm.row_stride(depth + target.lanes, target)
    input_stride, product_stride = (
        gemm.row_stride(blocks.size * n, target) for n in (stride, width)
    )
    launch = _correlate(
        blocks.tasks * panels.tasks,
        _input_tiles(problem), planes, transformed, Tiles.of(problem.y, problem, (0, 0, 0)), epilogue,
        blocks, panels, panels.tasks,
        Scratch(positions * input_stride), input_stride, stride,
        Scratch(positions * product_stride), product_stride,
        Scratch(positions * target.whole_vectors(max(problem.x.channels, width))),
        size=size, width=width,
    )  # fmt: skip
    return [*problem.packing(transformed, [packing, transforming], context), launch]


@kernel
def _transform_filters(
    task: Value,
    packed: Pointer,
    transformed: Pointer,
    parts: Chunks,
    part_count: Value,
    halfway: Pointer,
    *,
    size: int,
) -> None:
    side, stride, panel = TILE + size - 1, parts.total, task // part_count
    first, last = parts.bounds(task % part_count)
    source = packed + (panel * size * size * stride + first)
    target = transformed + (panel * side * side * stride + first)
    for i, j, column, vector in transform(
        matrices(size).filters, lambda i, j: source + (i * size + j) * stride, last - first, halfway
    ):
        target.store((i * side + j) * stride + column, vector)


@kernel
def _correlate(
    task: Value,
    x: Tiles,
    planes: Value,
    filters: Pointer,
    y: Tiles,
    epilogue: Epilogue,
    blocks: Chunks,
    panels: Chunks,
    panel_tasks: Value,
    inputs: Pointer,
    input_stride: Value,
    tile_stride: Value,
    products: Pointer,
    product_stride: Value,
    halfway: Pointer,
    *,
    size: int,
    width: int,
) -> None:
    side, depth = TILE + size - 1, planes * x.channels
    first, last = blocks.bounds(task // panel_tasks)
    for tile in loop(first, last):
        for plane in loop(planes):
            target = inputs + ((tile - first) * tile_stride + plane * x.channels)
            _transform_tile(
                matrices(size).inputs, x, tile, plane, 0, x.channels, target, input_stride, halfway
            )
    share = (x.channels + panels.total - 1) // panels.total
    for panel in panels.items(task % panel_tasks):
        for position in loop(side * side):
            a = Matrix(inputs + position * input_stride, tile_stride, 1)
            b = filters + (panel * side * side + position) * depth * width
            # The tiles' outputs, and the next task's inputs, are prefetched a few at a time.
            for tile in loop(first + position, last, side * side):
                for index in y.indices(tile, 0, panel * width, width):
                    epilogue.prefetch(index)
                for index in x.indices(tile + blocks.size, side - TILE, panel * share, share):
                    x.x.prefetch(index)
            product = Product(
                a, b, products + position * product_stride, last - first, depth, width
            )
            for row in product.tiles():
                product.multiply_tile(row, product.next_b(row), product.next_a(row))
        count = minimum(y.channels - panel * width, width)
        for tile in loop(first, last):
            image, z, top, left = y.corner(tile)
            source = Square(products + (tile - first) * width, side, product_stride)
            for i, j, column, vector in transform(matrices(size).outputs, source, count, halfway):
                with when((top + i < y.grid.height) & (left + j < y.grid.width)):
                    channel = panel * width + column
                    index = y.grid.pixel(image, z, top + i, left + j) * y.channels + channel
                    epilogue.store(vector, index, channel, count - column)


def weight_gradient(problem: Correlation, accumulate: bool, context: Context) -> list[Launch]:
    """`problem` is the forward pass, with dy as its output and the gradient as its weights."""
    target, (planes, size, _) = context.target, problem.taps.shape
    positions, width = (TILE + size - 1) ** 2, gemm.panel_width(problem.y.channels, target)
    rows = Chunks.evenly(problem.x.channels, WGRAD_BLOCK, target.lanes)
    columns = Chunks.evenly(problem.y.channels, WGRAD_BLOCK, width)
    blocks, tiles = planes * rows.tasks * columns.tasks, _tile_count(problem)
    splits = Chunks.evenly(tiles, max(tiles // ceil_div(TASKS, blocks), 4 * WGRAD_TILES))
    sums = PartialSums(problem.weights, splits.tasks, accumulate)
    tile_stride = gemm.row_stride(rows.size, target)
    strides = [
        gemm.row_stride(count, target)
        for count in (WGRAD_TILES * tile_stride, WGRAD_TILES * width, (rows.size + ROWS) * width)
    ]
    panels = columns.size // width
    launch = _weight_gradient(
        splits.tasks * blocks,
        _input_tiles(problem), Tiles.of(problem.y, problem, (0, 0, 0)), planes, sums.partials,
        splits, blocks, rows, rows.tasks, columns, columns.tasks,
        Scratch(positions * strides[0]), strides[0], tile_stride,
        Scratch(positions * strides[1]), strides[1],
        Scratch(panels * positions * strides[2]), strides[2],
        Scratch(positions * max(rows.size, width)),
        size=size, width=width,
    )  # fmt: skip
    return [launch, *sums.launches()]


@kernel
def _weight_gradient(
    task: Value,
    x: Tiles,
    dy: Tiles,
    planes: Value,
    partials: Pointer,
    splits: Chunks,
    blocks: Value,
    rows: Chunks,
    row_tasks: Value,
    columns: Chunks,
    column_tasks: Value,
    inputs: Pointer,
    input_stride: Value,
    tile_stride: Value,
    gradients: Pointer,
    gradient_stride: Value,
    totals: Pointer,
    total_stride: Value,
    halfway: Pointer,
    *,
    size: int,
    width: int,
) -> None:
    side, (to_inputs, to_filters, to_outputs) = TILE + size - 1, matrices(size)
    split, place = task // blocks, task % blocks
    plane = place // column_tasks // row_tasks
    top, bottom = rows.bounds(place // column_tasks % row_tasks)
    left, right = columns.bounds(place % column_tasks)
    first, last = splits.bounds(split)
    for tile in loop(first, last, WGRAD_TILES):
        steps = minimum(last - tile, WGRAD_TILES)
        for k in loop(steps):
            target = inputs + k * tile_stride
            _transform_tile(
                to_inputs, x, tile + k, plane, top, bottom - top, target, input_stride, halfway
            )
        for column in loop(left, right, width):
            count = minimum(right - column, width)
            for k in loop(steps):
                target = gradients + k * width
                _transform_tile(
                    to_outputs.T, dy, tile + k, 0, column, count, target, gradient_stride, halfway
                )
            panel = totals + (column - left) // width * side * side * total_stride
            for position in loop(side * side):
                a = Matrix(inputs + position * input_stride, 1, tile_stride)
                b, c = gradients + position * gradient_stride, panel + position * total_stride
                for upcoming in loop(tile + position, tile + steps, side * side):
                    for index in dy.indices(upcoming + steps, 0, column, count):
                        dy.x.prefetch(index)
                    with when(column + width >= right):
                        for index in x.indices(upcoming + steps, side - TILE, top, bottom - top):
                            x.x.prefetch(index)
                product = Product(a, b, c, bottom - top, steps, width, tile > first)
                for row in product.tiles():
                    step = ceil_div(ROWS * width, WGRAD_TILES)
                    product.multiply_tile(row, Stream(c + (row + 2 * ROWS) * width, step))
    for column in loop(left, right, width):
        count = minimum(right - column, width)
        panel = totals + (column - left) // width * side * side * total_stride
        for row in loop(top, bottom):
            source = Square(panel + (row - top) * width, side, total_stride)
            for i, j, offset, vector in transform(to_filters.T, source, count, halfway):
                tap = ((split * planes + plane) * size + i) * size + j
                index = (tap * x.channels + row) * dy.channels + column + offset
                partials.store(index, vector, count - offset)


def _transform_tile(
    matrix: np.ndarray,
    tiles: Tiles,
    tile: Value,
    plane: Int,
    channel: Int,
    count: Int,
    target: Pointer,
    stride: Value,
    halfway: Pointer,
) -> None:
    image, z, top, left = tiles.corner(tile)
    for i, j, column, vector in transform(
        matrix,
        lambda i, j: tiles.pixel(image, z + plane, top + i, left + j) + channel,
        count,
        halfway,
    ):
        target.store((i * len(matrix) + j) * stride + column, vector)
