"""Matrix products by Winograd's inner product, which also uses the adders beside Zen's FMA units.

    a1 b1 + a2 b2 = (a1 + b2) (a2 + b1) - a1 a2 - b1 b2

That is one FMA and two additions in place of two FMAs, since the last two terms are summed once for
each row of A and each column of B. A tile computes its left vector so and its right one as usual,
in three FMAs for four. Every other pair takes -(a1 - b2) (a2 - b1) + a1 a2 + b1 b2 instead, so that
the terms to cancel do not pile up where the operands have one sign.

The sums round away the smaller operand, so rows and columns are first *balanced*: divided by a
power of two near their norm (Brent, 1970). The error is then relative to the two norms. Each row or
column is followed by two more elements, that power and its sum of terms. For zeros the power is 0,
so their products are exactly 0.
"""

import functools
import operator
from collections.abc import Sequence

from cudacnn.kernels.cpu.conv import gemm
from cudacnn.kernels.cpu.conv.gemm import Prefetch
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.kernel import Launch, kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import across_lanes, lane_numbers, splat, swap_lanes
from cudacnn.kernels.cpu.jit.values import (
    Int,
    Size,
    Value,
    Variable,
    constant,
    instruction,
    maximum,
    where,
)
from cudacnn.kernels.cpu.lowering import Chunks
from cudacnn.kernels.tensor import Tensor

LANES = 8  # of float32. K must be a multiple of it.
HEIGHT, WIDTH = 5, 2 * LANES
FEWEST_COLUMNS = 96  # that repay balancing the rows
EXPONENT_BITS = 0x7F800000
SMALLEST_NORMAL = 2.0**-126


def packed_rows(k_size: Size) -> Size:
    """The rows of a panel, with its columns' powers and terms."""
    return k_size + 2


def _power(largest: Value, total: Value) -> tuple[Value, Value]:
    """The power of two for some magnitudes, and its inverse.

    The geometric mean of their largest and their sum stands for the 2-norm, whose squares could
    underflow. Averaging the bits of floats averages their exponents.
    """
    mean = (largest.cast("bitcast", "i32") + total.cast("bitcast", "i32")) >> 1
    power = (mean & EXPONENT_BITS).cast("bitcast", "float")
    return power, 1 / maximum(power, SMALLEST_NORMAL)


class Magnitudes:
    """The largest absolute value so far in each lane, and their sum."""

    def __init__(self) -> None:
        self.largest, self.total = Variable(splat(0)), Variable(splat(0))

    def include(self, *vectors: Value) -> None:
        sizes = [maths.absolute(vector) for vector in vectors]
        self.largest.value = maximum(functools.reduce(maximum, sizes), self.largest.value)
        self.total += functools.reduce(operator.add, sizes)


def balance_rows(tile: Pointer, k_size: Value, sources: Sequence[Pointer] | None = None) -> None:
    """Balances a tile of A in place, or fills it from contiguous rows.

    The tile holds a vector of each row in turn, so a row takes a whole vector more than `k_size`.
    """
    targets = [tile + i * LANES for i in range(HEIGHT)]
    rows, step = (sources, 1) if sources else (targets, HEIGHT)
    magnitudes = [Magnitudes() for _ in rows]
    for k in vectors(k_size):
        for row, each in zip(rows, magnitudes, strict=True):
            each.include(row.load(k * step))
    scales, terms = [], [Variable(splat(0)) for _ in rows]
    for target, each in zip(targets, magnitudes, strict=True):
        largest = across_lanes(maximum, each.largest.value)
        power, scale = _power(largest, across_lanes(operator.add, each.total.value))
        target[k_size * HEIGHT] = power
        scales.append(scale.broadcast())
    for k in vectors(k_size):
        for row, target, scale, total in zip(rows, targets, scales, terms, strict=True):
            target.store(k * HEIGHT, vector := row.load(k * step) * scale)
            total += vector * swap_lanes(vector, 1)
    signs = where((lane_numbers() & 2) == 0, 0.5, -0.5)  # both lanes of a pair hold its term
    for target, total in zip(targets, terms, strict=True):
        target[k_size * HEIGHT + 1] = across_lanes(operator.add, total.value * signs)


def balance_columns(source: Pointer, stride: Int, k_size: Value, to: Pointer, width: int) -> None:
    """Balances a vector of columns into rows that are `width` apart, and so may overlap."""
    magnitudes = Magnitudes()
    for k in loop(0, k_size, 4):
        magnitudes.include(*(source.load((k + i) * stride) for i in range(4)))
    power, scale = _power(magnitudes.largest.value, magnitudes.total.value)
    terms = Variable(splat(0))
    for k in loop(0, k_size, 4):
        four = [source.load((k + i) * stride) * scale for i in range(4)]
        for i, vector in enumerate(four):
            to.store((k + i) * width, vector)
        terms += four[0] * four[1] - four[2] * four[3]
    to.store(k_size * width, power)
    to.store((k_size + 1) * width, terms.value)


def balance_panel(source: Pointer, stride: Int, k_size: Value, panel: Pointer) -> None:
    """Its right vector is only copied."""
    balance_columns(source, stride, k_size, panel, WIDTH)
    for k in loop(k_size):
        panel.store(k * WIDTH + LANES, source.load(k * stride + LANES))


def balancing(packed: Tensor, k_size: int) -> Launch:
    """The launch that balances packed panels in place."""
    size = packed_rows(k_size) * WIDTH
    panels = Chunks.of_rows(packed.size // size, size)
    return _balance_panels(panels.tasks, packed, panels, k_size)


@kernel
def _balance_panels(task: Value, packed: Pointer, panels: Chunks, k_size: Value) -> None:
    for number in panels.items(task):
        panel = packed + number * packed_rows(k_size) * WIDTH
        balance_columns(panel, WIDTH, k_size, panel, WIDTH)


class Gemm(gemm.Gemm):
    """c = a @ b, of balanced operands. The tiles of `a` are transposed if `k_stride` is HEIGHT.

    A tile prefetches only at every LANES-th step along K.
    """

    def tile(self, row: Value, *prefetches: Prefetch) -> list[Value]:
        a, k_stride = self.a.start + row * self.a.row_stride, self.a.k_stride
        assert isinstance(k_stride, int)
        rows = [i * (LANES if k_stride == 1 else 1) for i in range(HEIGHT)]
        sums = _multiply(a, rows, k_stride, self.b, constant(self.k_size), prefetches)
        a, b = a + self.k_size * HEIGHT, self.b + self.k_size * WIDTH
        column_powers, column_terms, tile = b.load(0), b.load(WIDTH), []
        for at, left, right in zip(rows, sums[::2], sums[1::2], strict=True):
            power, terms = a[at], a[at + k_stride]
            tile += [(left - column_terms - terms) * (column_powers * power), right * power]
        return tile


def _multiply(
    a: Pointer,
    rows: Sequence[int],
    k_stride: int,
    b: Pointer,
    k_size: Value,
    prefetches: Sequence[Prefetch],
) -> list[Value]:
    """The loop over K. It needs all 16 registers, and LLVM's scheduler would spill some."""
    sums = 2 * HEIGHT
    changed = a.address, b.address, k_size, *(each.start.address for each in prefetches)
    strides = [constant(each.stride * 4 * LANES) for each in prefetches]
    at_a, at_b, steps, *ahead = (f"${sums + i}" for i in range(len(changed)))
    lines = [*(f"vxorps %xmm{i}, %xmm{i}, %xmm{i}" for i in range(sums)), ".p2align 6", "1:"]
    for k in range(0, LANES, 2):
        add, fma = ("vsubps", "vfnmadd231ps") if k % 4 else ("vaddps", "vfmadd231ps")
        lines += [f"vmovups {4 * (k * WIDTH + i * LANES)}({at_b}), %ymm{12 + i}" for i in range(4)]
        for i, row in enumerate(rows):
            lines += [
                f"vbroadcastss {4 * (row + k * k_stride)}({at_a}), %ymm10",  # a1
                f"vbroadcastss {4 * (row + (k + 1) * k_stride)}({at_a}), %ymm11",  # a2
                f"vfmadd231ps %ymm10, %ymm13, %ymm{2 * i + 1}",
                f"vfmadd231ps %ymm11, %ymm15, %ymm{2 * i + 1}",
                f"{add} %ymm14, %ymm10, %ymm10",  # a1 + b2
                f"{add} %ymm12, %ymm11, %ymm11",  # a2 + b1
                f"{fma} %ymm10, %ymm11, %ymm{2 * i}",
            ]
    for i, address in enumerate(ahead):
        lines += [f"prefetcht1 ({address})", f"add ${sums + 2 * len(changed) + i}, {address}"]
    lines += [f"add $${4 * LANES * HEIGHT}, {at_a}", f"add $${4 * LANES * WIDTH}, {at_b}"]
    lines += [f"sub $${LANES}, {steps}", "jg 1b"]

    constraints = [
        *(f"=&{{ymm{i}}}" for i in range(sums)),
        *("=&r" for _ in changed),
        *(str(sums + i) for i in range(len(changed))),
        *("r" for _ in strides),
        *(f"~{{ymm{i}}}" for i in range(sums, 16)),
        "~{memory},~{flags}",
    ]
    results = "{" + ", ".join([splat(0).type] * sums + [each.type for each in changed]) + "}"
    assembly = f'asm sideeffect "{";".join(lines)}", "{",".join(constraints)}"'
    call = instruction(f"call {results} {assembly}({', '.join(map(str, [*changed, *strides]))})")
    return [
        Value(instruction(f"extractvalue {results} {call}, {i}"), "float", True)
        for i in range(sums)
    ]
