"""The matrix product that all dense convolutions share, and the packing of weights for it.

A tile of `height` x `width` results stays in registers. Its shape is a compile-time constant, one
to five vectors wide. Each step along K broadcasts one element from each row of A, which may have
any strides, and loads one row of a packed panel of B: K x `width`, contiguous.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import Launch, kernel, pointer
from cudacnn.kernels.cpu.jit.pointers import CACHE_LINE, Pointer
from cudacnn.kernels.cpu.jit.simd import lanes_below, splat, transpose
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.values import Int, Value, Variable, constant, lanes, minimum, where
from cudacnn.kernels.cpu.lowering import Chunks, unravel, workspace
from cudacnn.kernels.tensor import Tensor, ceil_div

ROWS = 6
FEW_ROWS = 64  # then a lower tile may waste less, as on a 7 x 7 map
FMAS_IN_FLIGHT = 8  # a tile with fewer accumulators waits for its own results
PACK_ROWS = 128  # of a panel, in one task


def panel_width(columns: int, target: CpuTarget) -> int:
    """The width that wastes the least, allowing for narrow tiles' lower speed."""
    widest = (target.registers - 1) // (ROWS + 1)  # accumulators, a row of B and a broadcast
    widths = [count * target.lanes for count in range(1, widest + 1)]
    return min(widths, key=lambda width: ceil_div(columns, width) * (width + target.lanes / 4))


def tile_shape(rows: int, columns: int, target: CpuTarget) -> tuple[int, int]:
    """The height and width that take the fewest cycles. With 16 registers, a wide tile is lower."""

    def cost(shape: tuple[int, int]) -> float:
        height, width = shape
        step = max(height * width // target.lanes, FMAS_IN_FLIGHT) + height / 4
        return ceil_div(rows, height) * ceil_div(columns, width) * step

    # The registers hold the accumulators, a row of B and a broadcast.
    heights = {count: min((target.registers - 1) // count - 1, ROWS) for count in range(1, 5)}
    shapes = [(height, count * target.lanes) for count, height in heights.items() if height >= 4]
    if rows < FEW_ROWS:
        shapes += [(ROWS - 1, width) for height, width in shapes if height == ROWS]
    if columns == 5 * target.lanes:  # common in small networks, and no other width divides it
        shapes.append(((target.registers - 1) // 5 - 1, columns))
    return (1, 4 * target.lanes) if rows == 1 else min(shapes, key=cost)


def row_blocks(rows: int, about: int, height: int) -> Chunks:
    """Blocks of whole tiles. Few rows make a power of two of them, which threads share evenly."""
    count = ceil_div(rows, about)
    if rows < 1000:
        count = 1 << (count.bit_length() - 1)
    return Chunks.evenly(rows, ceil_div(rows, count), height)


def row_stride(count: int, target: CpuTarget) -> int:
    """An odd number of cache lines, so that the rows of a matrix do not share cache sets."""
    line = CACHE_LINE // target.real.itemsize
    return (ceil_div(count, line) | 1) * line


class Matrix(NamedTuple):
    """The left operand."""

    start: Pointer
    row_stride: Int
    k_stride: Int


class Prefetch(NamedTuple):
    """Memory to prefetch: each step along K fetches from a `stride` further on."""

    start: Pointer
    stride: Int


class Tile:
    """Accumulators, which stay in registers."""

    def __init__(self, height: int, width: int) -> None:
        self.width = width
        self.rows = [[Variable(splat(0)) for _ in range(width // lanes())] for _ in range(height)]

    def add_product(
        self, a: Sequence[Pointer], k_stride: Int, b: Pointer, k_size: Int, *prefetches: Prefetch
    ) -> None:
        """`a` has the start of each row, and `b` is a panel."""
        for k in loop(k_size):
            for prefetch in prefetches:
                prefetch.start.prefetch(k * prefetch.stride)
            b_row = [b.load(k * self.width + j) for j in range(0, self.width, lanes())]
            for start, accumulators in zip(a, self.rows, strict=True):
                element = start[k * k_stride].broadcast()
                for accumulator, vector in zip(accumulators, b_row, strict=True):
                    accumulator += element * vector

    def add(self, c: Pointer) -> None:
        for number, accumulator in enumerate(itertools.chain(*self.rows)):
            accumulator += c.load(number * lanes())

    def values(self) -> list[Value]:
        """Its vectors, row by row."""
        return [accumulator.value for accumulator in itertools.chain(*self.rows)]


class Gemm(NamedTuple):
    """c = a @ b, or c += a @ b. c is `width` wide, with room for a whole number of tiles."""

    a: Matrix
    b: Pointer
    c: Pointer
    rows: Int
    k_size: Int
    width: int
    adds: Value | bool = False
    height: int = ROWS

    def tiles(self) -> Iterator[Value]:
        """Loops over the first row of each."""
        return loop(0, self.rows, self.height)

    def next_b(self, row: Value) -> Prefetch:
        """A tile's part of the panel that follows b. Together, the tiles cover all of it."""
        tiles = (constant(self.rows) + (self.height - 1)) // self.height
        stride = minimum((tiles + (self.width - 1)) // tiles, lanes())
        return Prefetch(self.b + (self.width + row // self.height * stride) * self.k_size, stride)

    def next_a(self, row: Value) -> Prefetch:
        """The rows of the tile after next, where they lie close together."""
        return Prefetch(self.a.start + (row + 2 * self.height) * self.a.row_stride, self.height + 1)

    def multiply_tile(self, row: Value, *prefetches: Prefetch) -> None:
        self.store_tile(row, self.tile(row, *prefetches))

    def store_tile(self, row: Value, tile: Sequence[Value]) -> None:
        for number, vector in enumerate(tile):
            self.c.store(row * self.width + number * lanes(), vector)

    def tile(self, row: Value, *prefetches: Prefetch) -> list[Value]:
        """Its vectors, row by row."""
        a, tile = self.a, Tile(self.height, self.width)
        if isinstance(a.row_stride, int):  # a scratch matrix, where one pointer serves all rows
            starts = [a.start + row * a.row_stride + i * a.row_stride for i in range(self.height)]
        else:  # past its last row, a repeats it
            starts = [
                a.start + minimum(row + i, self.rows - 1) * a.row_stride for i in range(self.height)
            ]
        tile.add_product(starts, a.k_stride, self.b, self.k_size, *prefetches)
        with when(self.adds):
            tile.add(self.c + row * self.width)
        return tile.values()


class Panels(NamedTuple):
    """A packed right operand. Each panel begins `rows` rows after the one before."""

    start: Pointer
    rows: Int
    width: int

    def fill(
        self,
        load: Callable[[Value], Value],
        stride: Int,
        rows: tuple[Int, Int],
        columns: Int,
        transposed: bool,
    ) -> None:
        """Packs some rows of a matrix. `stride` separates them, or its columns if transposed."""
        (first, last), width = rows, self.width
        for left in loop(0, columns, width):
            panel = self.start + left * self.rows
            if not transposed:
                for k in loop(first, last):
                    for j in range(0, width, lanes()):
                        present = lanes_below(columns - left - j)
                        panel.store(k * width + j, where(present, load(k * stride + left + j), 0))
                continue
            for at in vectors(width):
                starts = [minimum(left + at + i, columns - 1) * stride for i in range(lanes())]
                for k in loop(first, last, lanes()):
                    for i, vector in enumerate(transpose([load(start + k) for start in starts])):
                        with when(k + i < last):
                            panel.store((k + i) * width + at, vector)


class Filters(NamedTuple):
    """Some taps of a weight tensor, as the right operand of a convolution or of its dgrad."""

    weights: Tensor
    taps: np.ndarray  # their numbers, in the order of K
    groups: int
    transposed: bool  # for dgrad, which sums over the outputs

    @property
    def shape(self) -> tuple[int, int]:
        """The channels that a group reads and writes."""
        inputs, outputs = self.weights.shape[2], self.weights.shape[3] // self.groups
        return (outputs, inputs) if self.transposed else (inputs, outputs)

    def in_kernel(self) -> "Taps":
        (k_size, columns), (inputs, outputs) = self.shape, self.weights.shape[2:]
        sizes = inputs * outputs, outputs, k_size, columns
        return Taps(pointer(self.weights), pointer(self.taps), *sizes, self.transposed)

    def pack(self, width: int) -> tuple[Tensor, Launch]:
        """As groups x panels x taps x channels read x `width`."""
        k_size, columns = self.shape
        taps, blocks = Chunks(len(self.taps), 1), Chunks(k_size, PACK_ROWS)
        size = ceil_div(columns, width) * width * taps.total * k_size
        packed, tasks = workspace(self.groups * size), self.groups * taps.tasks * blocks.tasks
        return packed, _pack(tasks, self.in_kernel(), packed, size, taps, blocks, width=width)


class Taps(NamedTuple):
    """`Filters` as a kernel's argument. A group's part of a tap is `k_size` x `columns`."""

    weights: Pointer
    numbers: Pointer
    size: Int
    outputs: Int
    k_size: Int
    columns: Int
    transposed: bool

    def pack(
        self, group: Value, tap: Value, rows: tuple[Int, Int], columns: tuple[Int, Int], to: Panels
    ) -> None:
        """`to` has the rows of all the taps, and begins with the first of `columns`."""
        left, right = columns
        across = left * self.outputs if self.transposed else left
        corner = group * (self.k_size if self.transposed else self.columns) + across
        source = self.weights + (self.numbers[tap] * self.size + corner)
        own = to._replace(start=to.start + tap * self.k_size * to.width)
        own.fill(source.load, self.outputs, rows, right - left, self.transposed)


@kernel
def _pack(
    task: Value,
    weights: Taps,
    packed: Pointer,
    size: Value,
    taps: Chunks,
    blocks: Chunks,
    *,
    width: int,
) -> None:
    group, tap, block = unravel(task, taps, blocks)
    panels = Panels(packed + group * size, taps.total * blocks.total, width)
    weights.pack(group, tap, blocks.bounds(block), (0, weights.columns), panels)
