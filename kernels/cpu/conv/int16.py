"""Matrix products of 16-bit integers, for dgrad and wgrad. AVX2 multiplies 16 of them at a time.

Each row of A and each column of B is scaled to a 2-norm of just under 2^15, and rounded. By the
Cauchy-Schwarz inequality no sum can then overflow 32 bits, so all sums are exact. A result errs by
about 1e-5 of the product of the two norms, which is close to TF32's error on such operands.

The interface is that of `inner_product`. A 32-bit word holds two steps along K. Each row or column
is followed by the factor that undoes its scaling.
"""

import operator
from collections.abc import Sequence

import numpy as np

from cudacnn.kernels.cpu.conv import gemm
from cudacnn.kernels.cpu.conv.gemm import Prefetch
from cudacnn.kernels.cpu.conv.inner_product import LANES, WIDTH
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import across_lanes, splat
from cudacnn.kernels.cpu.jit.values import Int, Size, Value, Variable, call, constant, instruction

HEIGHT = 6
FEWEST_COLUMNS = 64  # that repay rounding the rows
WORDS = LANES // 2  # that hold a vector's elements
NORM = 32_700  # rounding adds at most half the square root of K
UNDERFLOW = 2.0**-110  # more than all the squares that are too small for float32
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the lowest bits


def packed_rows(k_size: Size) -> Size:
    """The rows of words in a panel."""
    return k_size // 2 + 1


def _scale(squares: Value) -> Value:
    """A NaN among the elements, or a norm over 1e19, makes all their results NaN."""
    return NORM / maths.sqrt(squares + UNDERFLOW)


def _rounded(vector: Value, scale: Value) -> Value:
    return (vector * scale + ROUNDER).cast("bitcast", "i32")


def balance_rows(tile: Pointer, k_size: Value, rows: Sequence[Pointer]) -> None:
    """Fills a tile of A, which holds a vector of each row in turn."""
    squares = [Variable(splat(0)) for _ in rows]
    for k in vectors(k_size):
        for row, total in zip(rows, squares, strict=True):
            total += (vector := row.load(k)) * vector
    scales = [_scale(across_lanes(operator.add, total.value)) for total in squares]
    for k in vectors(k_size):
        for i, (row, scale) in enumerate(zip(rows, scales, strict=True)):
            halves = _rounded(row.load(k), scale).cast("trunc", "i16")
            tile.viewed_as(np.dtype(np.int16)).store(k * HEIGHT + i * LANES, halves)
    for i, scale in enumerate(scales):
        tile[k_size // 2 * HEIGHT + i] = 1 / scale


def balance_columns(source: Pointer, stride: Int, k_size: Value, to: Pointer, width: int) -> None:
    """Rounds a vector of columns into rows of words that are `width` apart, and so may overlap."""
    squares = [Variable(splat(0)) for _ in range(LANES)]
    for k in vectors(k_size):
        for i, total in enumerate(squares):
            total += (vector := source.load((k + i) * stride)) * vector
    scale = _scale(sum((total.value for total in squares[1:]), squares[0].value))
    for k in loop(0, k_size // 2, 2):
        four = [_rounded(source.load((2 * k + i) * stride), scale) for i in range(4)]
        for i in 0, 1:
            words = four[2 * i] & 0xFFFF | four[2 * i + 1] << 16
            to.store((k + i) * width, words.cast("bitcast", "float"))
    to.store(k_size // 2 * width, 1 / scale)


def balance_panel(source: Pointer, stride: Int, k_size: Value, panel: Pointer) -> None:
    for j in 0, LANES:
        balance_columns(source + j, stride, k_size, panel + j, WIDTH)


def _add_products(total: Value, a: Value, b: Value) -> Value:
    """Adds two products to each word. With VNNI, LLVM may fuse that into one instruction."""
    halves = (Value(instruction(f"bitcast {x} to <16 x i16>"), "<16 x i16>") for x in (a, b))
    total += call("llvm.x86.avx2.pmadd.wd", total, *halves)
    # An empty statement keeps LLVM from regrouping the additions, which would spill registers.
    total.name = instruction(f'call {total.type} asm sideeffect "", "=x,0"({total})')
    return total


class Gemm(gemm.Gemm):
    """c = a @ b, of rounded operands. The tiles of `a` are transposed if `k_stride` is HEIGHT.

    A tile prefetches only at every LANES-th step along K.
    """

    def next_b(self, row: Value) -> Prefetch:
        """A quarter of the panel that follows b."""
        following = self.b + packed_rows(constant(self.k_size)) * WIDTH
        return Prefetch(following + row // HEIGHT % 4 * 2 * self.k_size, 2)

    def tile(self, row: Value, *prefetches: Prefetch) -> list[Value]:
        a, k_stride = self.a.start + row * self.a.row_stride, self.a.k_stride
        sums = [Variable(constant(0, "i32", True)) for _ in range(2 * HEIGHT)]
        for first in loop(0, words := self.k_size // 2, WORDS):
            for prefetch in prefetches:
                prefetch.start.prefetch(2 * first * prefetch.stride)
            for k in range(WORDS):
                b_row = [self.b.load((first + k) * WIDTH + j) for j in (0, LANES)]
                for i in range(HEIGHT):
                    at = i * WORDS + k if k_stride == 1 else k * HEIGHT + i
                    pair = a[first * HEIGHT + at].broadcast()
                    for j, vector in enumerate(b_row):
                        sums[2 * i + j].value = _add_products(sums[2 * i + j].value, pair, vector)
        columns = [self.b.load(words * WIDTH + j) for j in (0, LANES)]
        return [
            total.value.to("float") * columns[n % 2] * a[words * HEIGHT + n // 2]
            for n, total in enumerate(sums)
        ]
