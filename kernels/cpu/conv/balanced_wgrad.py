"""The weights' gradient by Winograd's inner product.

Balancing costs more than copying, so a task's block is larger than in `im2col_wgrad`. Only x's
tiles stay in the cache: a panel of dy is packed just before its use, and sums are added in memory.
"""

from cudacnn.kernels.cpu.conv import gemm, inner_product
from cudacnn.kernels.cpu.conv.gemm import Matrix, Prefetch
from cudacnn.kernels.cpu.conv.inner_product import HEIGHT, LANES, SPARE, WIDTH, balance_columns
from cudacnn.kernels.cpu.conv.patches import Patches
from cudacnn.kernels.cpu.conv.problem import Correlation
from cudacnn.kernels.cpu.jit.control import loop, when
from cudacnn.kernels.cpu.jit.kernel import Launch, Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.values import Int, Value, Variable, minimum, where
from cudacnn.kernels.cpu.lowering import Chunks, Context, unravel
from cudacnn.kernels.cpu.sums import PartialSums, clear
from cudacnn.kernels.tensor import ceil_div

TASKS = 24  # wanted where there is enough work
BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_PIXELS = 200, 384, 272  # of a task's gradient, and its steps in K
FEWEST_COLUMNS = 128  # that repay balancing x


def pays(problem: Correlation, context: Context) -> bool:
    inputs, outputs = problem.filters.shape
    is_large = problem.window.taps * inputs >= 32 and outputs >= FEWEST_COLUMNS
    is_long = problem.rows >= inner_product.FEWEST_ROWS
    return inner_product.suits(context.target) and problem.groups == 1 and is_large and is_long


def weight_gradient(problem: Correlation, accumulate: bool, context: Context) -> list[Launch]:
    """`problem` is the forward pass, with dy as its output and the gradient as its weights."""
    inputs, outputs = problem.filters.shape
    rows = Chunks.evenly(problem.window.taps * inputs, BLOCK_ROWS, HEIGHT)
    columns = Chunks.evenly(outputs, BLOCK_COLUMNS, WIDTH)
    blocks = rows.tasks * columns.tasks
    splits = Chunks.into(problem.rows, ceil_div(TASKS, blocks), least=512)
    total = PartialSums(problem.weights, splits.tasks, accumulate)
    pixels = Chunks.evenly(splits.size, BLOCK_PIXELS, LANES).size
    stride = gemm.row_stride(rows.size + LANES, context.target)
    block = Matrix(pointer(Scratch(pixels * stride)), stride, 1)
    scratches = block, *(Scratch((pixels + SPARE) * count) for count in (rows.size, WIDTH))
    arguments = Patches.of(problem), problem.y, total.partials, rows, columns, splits, pixels
    return [_weight_gradient(blocks * splits.tasks, *arguments, *scratches), *total.launches()]


@kernel
def _weight_gradient(
    task: Value,
    patches: Patches,
    dy: Pointer,
    partials: Pointer,
    rows: Chunks,
    columns: Chunks,
    splits: Chunks,
    pixels: Value,
    block: Matrix,
    tiles: Pointer,
    panel: Pointer,
) -> None:
    """Split-K: a task sums one block of the gradient over one range of pixels."""
    split, row_block, column_block = unravel(task, rows, columns)
    (top, bottom), (left, right) = rows.bounds(row_block), columns.bounds(column_block)
    (first, last), channels, count = splits.bounds(split), columns.total, bottom - top
    for pixel in loop(first, last, pixels):
        steps = minimum(last - pixel, pixels)
        k_size = (steps + (LANES - 1)) // LANES * LANES  # padded with zeros
        a, stride = Matrix(tiles, k_size + SPARE, HEIGHT), block.row_stride
        patches.copy(0, (pixel, pixel + steps), (top, bottom), block)
        clear(block.start + steps * stride, (k_size - steps) * stride)
        for row in loop(0, count, HEIGHT):
            balance_columns(block.start + row, stride, k_size, tiles + row * a.row_stride, HEIGHT)
        for column in loop(left, right, WIDTH):
            source = dy + (pixel * channels + column)
            for k in loop(steps):
                for j in 0, LANES:
                    panel.store(k * WIDTH + j, source.load(k * channels + j))
            clear(panel + steps * WIDTH, (k_size - steps) * WIDTH)
            balance_columns(panel, WIDTH, k_size, panel, WIDTH)
            following = where(column + WIDTH < right, WIDTH, steps * channels + left - column)
            c = partials + ((split * rows.total + top) * channels + column)
            matmul = inner_product.Gemm(a, panel, c, count, k_size, WIDTH, height=HEIGHT)
            for row in matmul.tiles():
                # A tile prefetches at every eighth step, so eight of them cover the next panel.
                share = source + (following + row // HEIGHT % LANES * channels)
                tile = matmul.tile(row, Prefetch(share, where(row < LANES * HEIGHT, channels, 0)))
                room = count - row, right - column
                _store(tile, c + row * channels, channels, *room, adds=pixel > first)


def _store(
    tile: list[Value], c: Pointer, stride: Int, rows: Value, columns: Value, adds: Value
) -> None:
    """Stores as much of a tile as there are rows and columns, or adds it to what is there."""
    places = [
        (minimum(i, rows - 1) * stride + j, where(i < rows, columns - j, 0))
        for i in range(HEIGHT)
        for j in (0, LANES)
    ]
    sums = [(at, Variable(vector), room) for vector, (at, room) in zip(tile, places, strict=True)]
    with when(adds):
        for at, total, _ in sums:
            total += c.load(at)
    c.store_all([(at, total.value, room) for at, total, room in sums])
