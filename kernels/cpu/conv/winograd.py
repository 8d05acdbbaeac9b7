"""Winograd's F(4x4, 3x3) and F(4x4, 5x5), in all three passes.

A tile of 16 outputs takes 36 products instead of 144, or 64 instead of 400. A task transforms a
block of tiles, multiplies one matrix for each position in a tile, and transforms back, all within
its own cache. The depth of a 3-D window is treated as more input channels.
"""

from collections.abc import Iterator

from cudacnn.kernels.cpu.conv import gemm
from cudacnn.kernels.cpu.conv.gemm import ROWS, Gemm, Matrix, Prefetch
from cudacnn.kernels.cpu.conv.problem import Correlation
from cudacnn.kernels.cpu.conv.winograd_tiles import Stack, Tiles, tile_count
from cudacnn.kernels.cpu.conv.winograd_transforms import TILE, matrices, transform
from cudacnn.kernels.cpu.epilogue import Epilogue
from cudacnn.kernels.cpu.jit.control import loop, when
from cudacnn.kernels.cpu.jit.kernel import Launch, Scratch, kernel, previous_task
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.values import Value, minimum
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, unravel, workspace
from cudacnn.kernels.cpu.sums import PartialSums
from cudacnn.kernels.tensor import ceil_div

FORWARD_TASKS, WGRAD_TASKS = 8, 32  # wanted, even where dividing the channels repeats transforms
WGRAD_BLOCK, WGRAD_TILES = 128, 48  # channels each way in a task's gradient, and its steps in K
FILTER_COLUMNS = 512  # that a task transforms
# The costs of transforming a tile's channel and of transforming a filter, in multiplications.
TILE_COST, FILTER_COST = 7, 24


def pays(problem: Correlation, target: CpuTarget) -> bool:
    planes, height, size = problem.taps.shape
    square = size == height and size in (3, 5)
    if not (square and problem.groups == 1 and all(axis.is_contiguous for axis in problem.axes)):
        return False
    inputs, outputs = map(target.whole_vectors, problem.filters.shape)
    tiles, inputs = tile_count(problem), inputs * planes
    products = inputs * outputs * (tiles + FILTER_COST) + TILE_COST * (inputs + outputs) * tiles
    direct = problem.rows * problem.taps.size * problem.filters.shape[0] * outputs
    return (TILE + size - 1) ** 2 * products < direct


def correlate(problem: Correlation, epilogue: Epilogue, context: Context) -> list[Step]:
    target, (planes, size, _) = context.target, problem.taps.shape
    filters = problem.filters._replace(taps=problem.taps.transpose(1, 2, 0).ravel())
    k_size, columns = planes * filters.shape[0], filters.shape[1]
    width, positions = gemm.panel_width(columns, target), (TILE + size - 1) ** 2
    panel_count, parts = ceil_div(columns, width), Chunks(k_size * width, FILTER_COLUMNS)
    packed, packing = filters.pack(width)
    transformed = workspace(panel_count * positions * parts.total)
    intermediate = Scratch(
        positions * max(FILTER_COLUMNS, target.whole_vectors(problem.x.channels))
    )
    transforming = _transform_filters(
        panel_count * parts.tasks, packed, transformed, parts, intermediate, size=size
    )

    # Larger filters come from further out in the cache, so it takes more tiles to hide their wait.
    filter_bytes = transformed.size * target.real.itemsize
    most = 4 * ROWS if filter_bytes < 1 << 20 else 8 * ROWS if filter_bytes < 1 << 24 else 12 * ROWS
    blocks = Chunks.evenly(tile_count(problem), most, ROWS)
    panels = Chunks.into(panel_count, ceil_div(FORWARD_TASKS, blocks.tasks))
    inputs = Stack.of(
        positions, blocks.size, gemm.row_stride(k_size + target.lanes, target), target
    )
    scratches = inputs, Stack.of(positions, blocks.size, width, target), intermediate
    tensors = *Tiles.of(problem), planes, transformed, epilogue
    launch = _correlate(
        blocks.tasks * panels.tasks, *tensors, blocks, panels, *scratches, size=size, width=width
    )
    return [*problem.packing(transformed, [packing, transforming], context), launch]


@kernel
def _transform_filters(
    task: Value,
    packed: Pointer,
    transformed: Pointer,
    parts: Chunks,
    intermediate: Pointer,
    *,
    size: int,
) -> None:
    side, stride, (panel, part) = TILE + size - 1, parts.total, unravel(task, parts)
    first, last = parts.bounds(part)
    source = Stack(packed + (panel * size * size * stride + first), stride, 0)
    target = transformed + (panel * side * side * stride + first)
    for i, j, column, vector in transform(
        matrices(size).filters, source.tile(0, size), last - first, intermediate
    ):
        target.store((i * side + j) * stride + column, vector)


@kernel
def _correlate(
    task: Value,
    x: Tiles,
    y: Tiles,
    planes: Value,
    filters: Pointer,
    epilogue: Epilogue,
    blocks: Chunks,
    panels: Chunks,
    inputs: Stack,
    products: Stack,
    intermediate: Pointer,
    *,
    size: int,
    width: int,
) -> None:
    side, k_size, (to_inputs, _, to_outputs) = TILE + size - 1, planes * x.channels, matrices(size)
    block, part = unravel(task, panels)
    first, last = blocks.bounds(block)
    with when(previous_task() // panels.tasks != block):
        for tile in loop(first, last):
            for plane in loop(planes):
                target = inputs.moved(tile - first, plane * x.channels)
                x.transform(to_inputs, tile, plane, (0, x.channels), target, intermediate)
    share = (x.channels + panels.total - 1) // panels.total
    for panel in panels.items(part):
        for position in loop(side * side):
            # The tiles' outputs, and the next task's inputs, are prefetched a few at a time.
            for tile in loop(first + position, last, side * side):
                for index in y.indices(tile, 0, (panel * width, width)):
                    epilogue.prefetch(index)
                for index in x.indices(tile + blocks.size, size - 1, (panel * share, share)):
                    x.pixels.prefetch(index)
            a = Matrix(inputs.matrix(position), inputs.row_stride, 1)
            b = filters + (panel * side * side + position) * k_size * width
            matmul = Gemm(a, b, products.matrix(position), last - first, k_size, width)
            for row in matmul.tiles():
                matmul.multiply_tile(row, matmul.next_b(row), matmul.next_a(row))
        count = minimum(y.channels - panel * width, width)
        for tile in loop(first, last):
            image, z, top, left = y.corner(tile)
            source = products.tile(tile - first, side)
            for i, j, column, vector in transform(to_outputs, source, count, intermediate):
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
    blocks = planes * rows.tasks * columns.tasks
    splits = Chunks.into(tile_count(problem), ceil_div(WGRAD_TASKS, blocks), least=4 * WGRAD_TILES)
    total = PartialSums(problem.weights, splits.tasks, accumulate)
    scratches = (
        Stack.of(positions, WGRAD_TILES, gemm.row_stride(rows.size, target), target),
        Stack.of(positions, WGRAD_TILES, width, target),
        Stack.of(columns.size // width * positions, rows.size + ROWS, width, target),
        Scratch(positions * max(rows.size, width)),
    )
    arguments = *Tiles.of(problem), planes, total.partials, splits, rows, columns, *scratches
    return [
        _weight_gradient(blocks * splits.tasks, *arguments, size=size, width=width),
        *total.launches(),
    ]


@kernel
def _weight_gradient(
    task: Value,
    x: Tiles,
    dy: Tiles,
    planes: Value,
    partials: Pointer,
    splits: Chunks,
    rows: Chunks,
    columns: Chunks,
    inputs: Stack,
    gradients: Stack,
    totals: Stack,
    intermediate: Pointer,
    *,
    size: int,
    width: int,
) -> None:
    """Split-K: a task sums one block of the gradient over one range of tiles."""
    side, (to_inputs, to_filters, to_outputs) = TILE + size - 1, matrices(size)
    plane, split, row_block, column_block = unravel(task, splits, rows, columns)
    (top, bottom), (left, right) = rows.bounds(row_block), columns.bounds(column_block)
    first, last = splits.bounds(split)

    def panels() -> Iterator[tuple[tuple[Value, Value], Stack]]:
        """Loops over each one's first channel and count, and its totals."""
        for column in loop(left, right, width):
            start = totals.matrix((column - left) // width * side * side)
            yield (column, minimum(right - column, width)), totals._replace(start=start)

    for tile in loop(first, last, WGRAD_TILES):
        steps, read = minimum(last - tile, WGRAD_TILES), (top, bottom - top)
        for k in loop(steps):
            x.transform(to_inputs, tile + k, plane, read, inputs.moved(k), intermediate)
        for written, sums in panels():
            for k in loop(steps):
                dy.transform(to_outputs.T, tile + k, 0, written, gradients.moved(k), intermediate)
            for position in loop(side * side):
                for upcoming in loop(tile + steps + position, tile + 2 * steps, side * side):
                    for index in dy.indices(upcoming, 0, written):
                        dy.pixels.prefetch(index)
                    with when(written[0] + width >= right):
                        for index in x.indices(upcoming, size - 1, read):
                            x.pixels.prefetch(index)
                a, c = Matrix(inputs.matrix(position), 1, inputs.row_stride), sums.matrix(position)
                matmul = Gemm(
                    a, gradients.matrix(position), c, bottom - top, steps, width, tile > first
                )
                for row in matmul.tiles():
                    next_c = Prefetch(
                        c + (row + 2 * ROWS) * width, ceil_div(ROWS * width, WGRAD_TILES)
                    )
                    matmul.multiply_tile(row, next_c)
    for (column, count), sums in panels():
        for row in loop(top, bottom):
            for i, j, at, vector in transform(
                to_filters.T, sums.tile(row - top, side), count, intermediate
            ):
                tap = ((split * planes + plane) * size + i) * size + j
                partials.store(
                    (tap * x.channels + row) * dy.channels + column + at, vector, count - at
                )
