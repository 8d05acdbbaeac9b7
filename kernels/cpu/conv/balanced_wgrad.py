"""The weights' gradient as a product of balanced operands, by `inner_product` or `int16`.

Balancing costs more than copying, so x and dy are each packed once, by a launch of its own. The
pixels are packed in chunks, each with its own scales, and the chunks' products are added in memory.
"""

from types import ModuleType
from typing import NamedTuple

from cudacnn.kernels.cpu.conv import gemm
from cudacnn.kernels.cpu.conv.gemm import Matrix
from cudacnn.kernels.cpu.conv.inner_product import LANES, WIDTH
from cudacnn.kernels.cpu.conv.patches import Patches
from cudacnn.kernels.cpu.conv.problem import Correlation
from cudacnn.kernels.cpu.conv.tiling import FEWEST_ROWS, balanced_method
from cudacnn.kernels.cpu.jit.control import loop, when
from cudacnn.kernels.cpu.jit.kernel import Launch, Scratch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.values import Int, Value, Variable, minimum, where
from cudacnn.kernels.cpu.lowering import Chunks, Context, unravel, workspace
from cudacnn.kernels.cpu.sums import PartialSums, clear
from cudacnn.kernels.tensor import ceil_div

TASKS, PACKING_TASKS = 32, 16  # wanted where there is enough work
BLOCK_ROWS, BLOCK_COLUMNS = 96, 192  # of a task's gradient
CHUNK_PIXELS = 420
FEWEST_PACKED, MOST_PACKED = 96, 384  # channels that a task packs; long rows are read faster
FEWEST_INPUTS, FEWEST_OUTPUTS = 32, 96  # that repay packing
MOST_OVERLAP = 3  # the im2col matrix is packed whole, so it may be only this many times x's size


class Packed(NamedTuple):
    """For each chunk of pixels, some tiles of x or panels of dy, each of `size` elements."""

    start: Pointer
    groups: Int
    size: Int

    def group(self, chunk: Value, number: Value) -> Pointer:
        return self.start + (chunk * self.groups + number) * self.size


def pays(problem: Correlation, context: Context) -> bool:
    inputs, outputs = problem.filters.shape
    is_large = problem.window.taps * inputs >= FEWEST_INPUTS and outputs >= FEWEST_OUTPUTS
    is_long = problem.rows >= FEWEST_ROWS
    fits = problem.rows * problem.window.taps * inputs <= MOST_OVERLAP * problem.x.size
    method = balanced_method(context.target, is_gradient=True)
    return bool(method) and problem.groups == 1 and is_large and is_long and fits


def weight_gradient(problem: Correlation, accumulate: bool, context: Context) -> list[Launch]:
    """`problem` is the forward pass, with dy as its output and the gradient as its weights."""
    (inputs, outputs), target = problem.filters.shape, context.target
    method = balanced_method(target, is_gradient=True)
    assert method
    pixels = Chunks.evenly(problem.rows, CHUNK_PIXELS, LANES)
    rows = Chunks.evenly(problem.window.taps * inputs, BLOCK_ROWS, method.HEIGHT)
    columns = Chunks.evenly(outputs, BLOCK_COLUMNS, WIDTH)
    a, pack_a = _packing(Patches.of(problem), pixels, rows.total, method.HEIGHT, method, target)
    b, pack_b = _packing(Patches.of_pixels(problem.y), pixels, outputs, WIDTH, method, target)
    blocks = rows.tasks * columns.tasks
    splits = Chunks.into(pixels.tasks, ceil_div(TASKS, blocks), least=2)
    total = PartialSums(problem.weights, splits.tasks, accumulate)
    arguments = a, b, pixels.size, total.partials, rows, columns, splits
    product = _multiply(blocks * splits.tasks, *arguments, method=method)
    return [pack_b, pack_a, product, *total.launches()]


def _packing(
    patches: Patches, pixels: Chunks, count: int, width: int, method: ModuleType, target: CpuTarget
) -> tuple[Packed, Launch]:
    """Packs `count` channels in groups of `width`. A spare row takes a narrow group's overlap."""
    groups, size = ceil_div(count, width), (method.packed_rows(pixels.size) + 1) * width
    packed = Packed(pointer(workspace(pixels.tasks * groups * size)), groups, size)
    share = count * pixels.tasks // PACKING_TASKS
    channels = Chunks.evenly(count, min(max(share, FEWEST_PACKED), MOST_PACKED), width)
    stride = gemm.row_stride(channels.size + LANES, target)
    block = Matrix(pointer(Scratch(pixels.size * stride)), stride, 1)
    arguments = patches, pixels, channels, block, packed
    return packed, _pack(pixels.tasks * channels.tasks, *arguments, method=method, width=width)


@kernel
def _pack(
    task: Value,
    patches: Patches,
    pixels: Chunks,
    channels: Chunks,
    block: Matrix,
    packed: Packed,
    *,
    method: ModuleType,
    width: int,
) -> None:
    chunk, part = unravel(task, channels)
    (first, last), (left, right) = pixels.bounds(chunk), channels.bounds(part)
    patches.copy(0, (first, last), (left, right), block)
    count, stride = last - first, block.row_stride
    clear(block.start + count * stride, (pixels.size - count) * stride)
    for channel in loop(left, right, width):
        source, to = block.start + (channel - left), packed.group(chunk, channel // width)
        if width == WIDTH:
            method.balance_panel(source, stride, pixels.size, to)
        else:
            method.balance_columns(source, stride, pixels.size, to, width)


@kernel
def _multiply(
    task: Value,
    a: Packed,
    b: Packed,
    k_size: Value,
    partials: Pointer,
    rows: Chunks,
    columns: Chunks,
    splits: Chunks,
    *,
    method: ModuleType,
) -> None:
    """Split-K: a task sums one block of the gradient over some chunks of pixels."""
    split, row_block, column_block = unravel(task, rows, columns)
    (top, bottom), (left, right) = rows.bounds(row_block), columns.bounds(column_block)
    (first, last), channels, height = splits.bounds(split), columns.total, method.HEIGHT
    for chunk in loop(first, last):
        tiles = Matrix(a.group(chunk, top // height), a.size // height, height)
        for column in loop(left, right, WIDTH):
            c = partials + ((split * rows.total + top) * channels + column)
            panel = b.group(chunk, column // WIDTH)
            matmul = method.Gemm(tiles, panel, c, bottom - top, k_size, WIDTH, height=height)
            for row in matmul.tiles():
                tile = matmul.tile(row, matmul.next_b(row))
                room = bottom - top - row, right - column
                _store(tile, c + row * channels, channels, *room, adds=chunk > first)


def _store(
    tile: list[Value], c: Pointer, stride: Int, rows: Value, columns: Value, adds: Value
) -> None:
    """Stores as much of a tile as there are rows and columns, or adds it to what is there."""
    places = [
        (minimum(i, rows - 1) * stride + j, where(i < rows, columns - j, 0))
        for i in range(len(tile) // 2)
        for j in (0, LANES)
    ]
    sums = [(at, Variable(vector), room) for vector, (at, room) in zip(tile, places, strict=True)]
    with when(adds):
        for at, total, _ in sums:
            total += c.load(at)
    c.store_all([(at, total.value, room) for at, total, room in sums])
