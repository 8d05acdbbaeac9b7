"""The forward pass and dgrad as one matrix product, a cache-sized block of patches at a time."""

from typing import NamedTuple

from cudacnn.kernels.cpu.conv import gemm
from cudacnn.kernels.cpu.conv.gemm import ROWS, Matrix, Prefetch
from cudacnn.kernels.cpu.conv.patches import Patches
from cudacnn.kernels.cpu.conv.problem import Correlation, OutputView
from cudacnn.kernels.cpu.conv.tiling import Tiling
from cudacnn.kernels.cpu.epilogue import Destination, Epilogue
from cudacnn.kernels.cpu.jit.control import CHAINS, loop, when
from cudacnn.kernels.cpu.jit.kernel import INDEX, Scratch, kernel, previous_task
from cudacnn.kernels.cpu.jit.pointers import Pointer, cache_line
from cudacnn.kernels.cpu.jit.values import Int, Value, lanes, maximum, minimum
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, unravel
from cudacnn.kernels.tensor import ceil_div

TASKS = 32  # wanted where there is enough work
TASK_PRODUCTS = 1 << 17  # the least work for a task
BLOCK_BYTES, LARGEST_BLOCK_BYTES = 1 << 18, 1 << 22  # of a task's patches
FEWEST_ROWS, MOST_ROWS = 8 * ROWS, 64 * ROWS  # fewer rows do not repay reading the weights
K_BLOCK = 512  # rows of a panel that are used at a time


class Output(NamedTuple):
    epilogue: Epilogue
    view: OutputView
    channels: Int
    columns: Int  # the channels of one group


def correlate(problem: Correlation, epilogue: Epilogue, context: Context) -> list[Step]:
    target, filters = context.target, problem.filters
    k_size, columns = len(filters.taps) * filters.shape[0], filters.shape[1]
    planned = problem.rows // problem.x.shape[0] * problem.images_to_plan_for(context)
    tiling = Tiling.of(problem.rows, planned, k_size, columns, target, problem.transposed)
    height, width, _ = tiling
    packed, packing = tiling.pack(filters)
    stride = gemm.row_stride(k_size + target.lanes, target)
    blocks = _row_blocks(problem, stride * target.real.itemsize, height)
    # Where there are few rows, the columns are divided too, though each thread copies the patches.
    # Reading the weights takes as long as multiplying them by two tiles.
    work = max(problem.rows, 2 * ROWS) * k_size * columns
    wanted = min(TASKS, work // (TASK_PRODUCTS if problem.is_pointwise else 4 * TASK_PRODUCTS) + 1)
    panels = Chunks.into(ceil_div(columns, width), ceil_div(wanted, blocks.tasks))
    output = Output(epilogue, problem.output_view, problem.y.channels, columns)
    block = Scratch(0 if problem.is_pointwise else blocks.size * stride)
    balanced = Scratch(blocks.size * (k_size + target.lanes) if tiling.balanced else 0)
    starts, results = Scratch(blocks.size + height, INDEX), Scratch(blocks.size * width)
    arguments = Patches.of(problem), packed, k_size, output, blocks, panels, block, stride
    tasks = problem.groups * blocks.tasks * panels.tasks
    return [
        *problem.packing(packed, [packing], context),
        _correlate(tasks, *arguments, balanced, starts, results, tiling=tiling),
    ]


def _row_blocks(problem: Correlation, row_bytes: int, height: int) -> Chunks:
    rows, fewest = problem.rows, min(FEWEST_ROWS, LARGEST_BLOCK_BYTES // row_bytes + 1)
    if problem.is_pointwise and rows < 2 * fewest:  # so each weight is read once
        fewest = rows
    most = max(min(BLOCK_BYTES // row_bytes, MOST_ROWS, ceil_div(rows, TASKS)), fewest)
    return (gemm.row_blocks if problem.is_pointwise else Chunks.evenly)(rows, most, height)


@kernel
def _correlate(
    task: Value,
    patches: Patches,
    packed: Pointer,
    k_size: Value,
    output: Output,
    blocks: Chunks,
    panels: Chunks,
    copied: Pointer,
    copied_stride: Value,
    balanced: Pointer,
    starts: Pointer,
    results: Pointer,
    *,
    tiling: Tiling,
) -> None:
    height, width, _ = tiling
    group, block, part = unravel(task, blocks, panels)
    first, last = blocks.bounds(block)
    rows, own, following = last - first, patches.origin(group, first), patches.origin(group, last)
    a = (
        Matrix(copied, copied_stride, 1)
        if patches.offsets
        else Matrix(own, patches.pixel_stride, 1)
    )
    with when(previous_task() // panels.tasks != task // panels.tasks):
        if patches.offsets:
            patches.copy(group, (first, last), (0, k_size), a)
        if tiling.balanced:
            for row in loop(0, rows, height):
                offsets = [minimum(row + i, rows - 1) * a.row_stride for i in range(height)]
                to = balanced + row * (k_size + lanes())
                tiling.balanced.balance_rows(to, k_size, [a.start + at for at in offsets])
        for line in patches.results.lines(first, last):
            for x in loop(line.start, line.stop):
                starts[line.origin + x - first] = output.view.pixel(line, x) * output.channels
        for i in loop(rows, rows + height):  # as in a, the last row repeats
            starts[i] = starts[rows - 1]
    prefetch_stride = following.distance_from(own) // maximum(rows * k_size // height, 1) + 1

    def destinations(panel: Value, row: Value, count: int, step: int) -> list[Destination]:
        """The destination of every `step`th column in `count` rows of a panel."""
        columns = [panel * width + j for j in range(0, width, step)]
        channels = [(group * output.columns + j, output.columns - j) for j in columns]
        return [Destination(starts[row + i] + c, c, n) for i in range(count) for c, n in channels]

    if tiling.balanced:
        a = Matrix(balanced, k_size + lanes(), 1)
    k_block = k_size if tiling.balanced else K_BLOCK
    for panel in panels.items(part):
        # A balanced tile prefetches only at every eighth step, so the panels take turns.
        ahead = following + panel % 4 * cache_line() if tiling.balanced else following
        for k in loop(0, maximum(k_size, 1), k_block):  # K is 0 in a phase that no tap reaches
            b = packed + ((group * panels.total + panel) * tiling.packed_rows(k_size) + k) * width
            steps, is_last = minimum(k_size - k, k_block), k + k_block >= k_size
            matmul = tiling.gemm(a._replace(start=a.start + k), b, results, rows, steps, k > 0)
            for row in matmul.tiles():
                with when(is_last):
                    for place in destinations(panel, row, height, cache_line()):
                        output.epilogue.prefetch(place.offset)
                next_block = Prefetch(
                    ahead + (row // height * k_size + k) * prefetch_stride, prefetch_stride
                )
                upcoming = next_block if tiling.balanced or patches.offsets else matmul.next_a(row)
                tile = matmul.tile(row, matmul.next_b(row), upcoming)
                with when(done := is_last & output.epilogue.is_cheap):
                    output.epilogue.store_all(tile, destinations(panel, row, height, lanes()))
                with when(~done):
                    matmul.store_tile(row, tile)
        if not output.epilogue.is_cheap:  # beside a whole tile, its constants would be spilled
            count = ceil_div(CHAINS * lanes(), width)
            for row in loop(0, rows, count):
                offsets = [minimum(row + i, rows - 1) * width for i in range(count)]
                tile = [results.load(at + j) for at in offsets for j in range(0, width, lanes())]
                output.epilogue.store_all(tile, destinations(panel, row, count, lanes()))
