"""The weights' gradient as one matrix product: the transposed im2col matrix times dy."""

from typing import NamedTuple

from cudacnn.kernels.cpu.conv import gemm
from cudacnn.kernels.cpu.conv.gemm import ROWS, Gemm, Matrix
from cudacnn.kernels.cpu.conv.patches import Patches
from cudacnn.kernels.cpu.conv.problem import Correlation
from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.kernel import Launch, Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer, cache_line
from cudacnn.kernels.cpu.jit.values import Int, Value, Variable, lanes, minimum
from cudacnn.kernels.cpu.lowering import Chunks, Context, unravel
from cudacnn.kernels.cpu.sums import PartialSums
from cudacnn.kernels.tensor import ceil_div

TASKS = 32  # wanted where there is enough work
BLOCK, PIXELS = 288, 128  # rows and columns of a task's gradient, and its steps in K
PANEL_ROWS = PIXELS + 1  # so that the panels of dy do not share cache sets


class Region(NamedTuple):
    """Part of a matrix."""

    start: Pointer
    row_stride: Int
    columns: Int

    def prefetch_row(self, row: Value) -> None:
        for column in loop(0, self.columns, cache_line()):
            self.start.prefetch(row * self.row_stride + column)


def weight_gradient(problem: Correlation, accumulate: bool, context: Context) -> list[Launch]:
    """`problem` is the forward pass, with dy as its output and the gradient as its weights."""
    target, (inputs, outputs) = context.target, problem.filters.shape
    width = gemm.panel_width(outputs, target)
    rows = Chunks.evenly(problem.window.taps * inputs, BLOCK, ROWS)
    columns = Chunks.evenly(outputs, BLOCK, width)
    blocks = problem.groups * rows.tasks * columns.tasks
    splits = Chunks.into(problem.rows, ceil_div(TASKS, blocks), least=4 * PIXELS)
    total = PartialSums(problem.weights, splits.tasks, accumulate)
    stride = gemm.row_stride(rows.size + target.lanes, target)
    block = Matrix(pointer(Scratch(PIXELS * stride)), stride, 1)
    scratches = block, Scratch(PANEL_ROWS * columns.size), Scratch(rows.size * columns.size)
    tensors = Patches.of(problem), problem.y, problem.y.channels, total.partials
    launch = _weight_gradient(
        blocks * splits.tasks, *tensors, rows, columns, splits, *scratches, width=width
    )
    return [launch, *total.launches()]


@kernel
def _weight_gradient(
    task: Value,
    patches: Patches,
    dy: Pointer,
    channels: Value,
    partials: Pointer,
    rows: Chunks,
    columns: Chunks,
    splits: Chunks,
    block: Matrix,
    panels: Pointer,
    results: Pointer,
    *,
    width: int,
) -> None:
    """Split-K: a task sums one block of the gradient over one range of pixels."""
    group, split, row_block, column_block = unravel(task, splits, rows, columns)
    (top, bottom), (left, right) = rows.bounds(row_block), columns.bounds(column_block)
    corner, (first, last) = group * columns.total + left, splits.bounds(split)
    transposed = Matrix(block.start, 1, block.row_stride)
    for pixel in loop(first, last, PIXELS):
        steps = minimum(last - pixel, PIXELS)
        patches.copy(group, (pixel, pixel + steps), (top, bottom), block)
        for k in loop(steps):
            for column in loop(0, right - left, width):
                for j in range(0, width, lanes()):
                    vector = dy.load((pixel + k) * channels + corner + column + j)
                    panels.store(column * PANEL_ROWS + k * width + j, vector)
        upcoming = (
            Region(
                patches.origin(group, pixel + steps) + top % patches.channels,
                patches.pixel_stride * patches.strides[2],
                minimum(patches.channels, bottom - top),
            ),
            Region(dy + ((pixel + steps) * channels + corner), channels, right - left),
        )
        tiles = (right - left + width - 1) // width * ((bottom - top + ROWS - 1) // ROWS)
        done, fetched = Variable(0), Variable(0)
        for column in loop(0, right - left, width):
            b, c = panels + column * PANEL_ROWS, results + column * rows.size
            matmul = Gemm(transposed, b, c, bottom - top, steps, width, pixel > first)
            for row in matmul.tiles():
                done += 1  # each tile prefetches its share of the next pixels
                due = done.value * PIXELS // tiles
                for k in loop(fetched.value, due):
                    for each in upcoming:
                        each.prefetch_row(k)
                fetched.value = due
                matmul.multiply_tile(row)
    for row in loop(bottom - top):
        target = partials + ((split * rows.total + top + row) * channels + corner)
        for at in vectors(right - left):
            result = results.load((at // width * rows.size + row) * width + at % width)
            target.prefetch(4 * channels + at)
            target.store(at, result, right - left - at)
