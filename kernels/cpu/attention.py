"""Attention and its gradient, for a panel of one head's queries at a time.

The scores are computed transposed, as keys x queries, with the queries in the vector lanes. So the
softmax needs no sum across lanes, its result is already a packed panel for the next product, and
the keys and values are read where they lie.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cudacnn.kernels.cpu.conv.gemm import ROWS, Gemm, Matrix, panel_width, tile_shape
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import Scratch, kernel, previous_task
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import splat, transpose
from cudacnn.kernels.cpu.jit.values import Int, Value, Variable, lanes, maximum, minimum
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower, unravel
from cudacnn.kernels.cpu.sums import copy
from cudacnn.kernels.ops import Attention, AttentionGradient
from cudacnn.kernels.ops.attention import AttentionPass
from cudacnn.kernels.tensor import ceil_div

TASKS = 32  # wanted, so with few images a head's queries are divided


class Rows(NamedTuple):
    """One head's channels of some consecutive tokens."""

    start: Pointer
    stride: Int
    tokens: Int
    size: Int

    def part(self, first: Value, most: int) -> "Rows":
        start = self.start + first * self.stride
        return self._replace(start=start, tokens=minimum(self.tokens - first, most))

    def copied(self, scratch: Pointer, is_new: Value | bool = True) -> "Rows":
        """Rows that are far apart share cache sets, so those that are read often are copied."""
        with when(is_new):
            for row in loop(self.tokens):
                copy(self.start + row * self.stride, scratch + row * self.size, self.size)
        return self._replace(start=scratch, stride=self.size)

    def times(self, panel: Pointer, result: Pointer, height: int, width: int) -> Gemm:
        a = Matrix(self.start, self.stride, 1)
        return Gemm(a, panel, result, self.tokens, self.size, width, height=height)

    def transposed_times(self, panel: Pointer, result: Pointer, height: int, width: int) -> Gemm:
        a = Matrix(self.start, 1, self.stride)
        return Gemm(a, panel, result, self.size, self.tokens, width, height=height)

    def pack_transposed(self, panel: Pointer, width: int) -> None:
        """Columns past the last token repeat it."""
        for token in vectors(width):
            offsets = [minimum(token + i, self.tokens - 1) * self.stride for i in range(lanes())]
            for channel in vectors(self.size):
                square = transpose([self.start.load(offset + channel) for offset in offsets])
                for i, vector in enumerate(square):
                    panel.store((channel + i) * width + token, vector)

    def unpack_transposed(self, panel: Pointer, width: int) -> None:
        for token in vectors(self.tokens):
            for channel in vectors(self.size):
                square = [panel.load((channel + i) * width + token) for i in range(lanes())]
                for i, vector in enumerate(transpose(square)):
                    with when(token + i < self.tokens):
                        at = (token + i) * self.stride + channel
                        self.start.store(at, vector, self.size - channel)


class Heads(NamedTuple):
    per_image: int
    size: int
    tokens: int
    scale: float

    @classmethod
    def of(cls, op: AttentionPass) -> "Heads":
        return cls(op.heads, op.head_size, op.tokens, op.scale)

    def rows(self, maps: Pointer, number: Value, parts: int = 1) -> Iterator[Rows]:
        """A head's rows in each of the maps' parts. `number` counts the heads of all images."""
        image, head = number // self.per_image, number % self.per_image
        channels = self.per_image * self.size
        start = maps + (image * self.tokens * parts * channels + head * self.size)
        for part in range(parts):
            yield Rows(start + part * channels, parts * channels, self.tokens, self.size)


def _multiply(gemm: Gemm) -> None:
    for row in gemm.tiles():
        gemm.multiply_tile(row)


def _panel(rows: int, width: int, context: Context) -> Scratch:
    """With room for whole tiles of a product, and for whole squares of a transposition."""
    return Scratch((rows + max(ROWS, context.target.lanes)) * width)


def _copies(op: AttentionPass) -> tuple[Scratch, Scratch]:
    """For one head's keys and values."""
    return Scratch(op.tokens * op.head_size), Scratch(op.tokens * op.head_size)


@lower.register
def _lower_forward(op: Attention, context: Context) -> list[Step]:
    height, width = tile_shape(op.tokens, op.tokens, context.target)
    count = op.y.shape[0] * op.heads
    queries = Chunks.evenly(op.tokens, ceil_div(op.tokens, ceil_div(TASKS, count)), width)
    panels = _panel(op.head_size, width, context), _panel(op.tokens, width, context)
    arguments = op.qkv, op.y, op.logsumexp, Heads.of(op), queries, _copies(op), *panels
    return [_forward(count * queries.tasks, *arguments, height=height, width=width)]


@kernel
def _forward(
    task: Value,
    qkv: Pointer,
    y: Pointer,
    logsumexp: Pointer | None,
    heads: Heads,
    queries: Chunks,
    copies: tuple[Pointer, Pointer],
    panel: Pointer,
    scores: Pointer,
    *,
    height: int,
    width: int,
) -> None:
    number, part = unravel(task, queries)
    (q, k, v), [results] = heads.rows(qkv, number, 3), heads.rows(y, number)
    is_new = previous_task() // queries.tasks != number
    k, v = k.copied(copies[0], is_new), v.copied(copies[1], is_new)
    for first in loop(*queries.bounds(part), width):
        q.part(first, width).pack_transposed(panel, width)
        totals = _softmax_numerators(k.times(panel, scores, height, width), heads)
        _multiply(v.transposed_times(scores, panel, height, width))
        for query, (largest, total) in zip(range(0, width, lanes()), totals, strict=True):
            inverse, token = 1 / total, first + query
            for at in loop(query, heads.size * width, width):
                panel.store(at, panel.load(at) * inverse)
            if logsumexp:
                saved = largest * heads.scale + maths.log(total)
                logsumexp.store(number * heads.tokens + token, saved, heads.tokens - token)
        results.part(first, width).unpack_transposed(panel, width)


def _softmax_numerators(product: Gemm, heads: Heads) -> list[tuple[Value, Value]]:
    """Stores them in the product's place. Returns the largest scores and the sums, by vector."""
    width = product.width
    columns = [
        (product.c + j, Variable(splat(-math.inf)), Variable(splat(0)))
        for j in range(0, width, lanes())
    ]
    for row in product.tiles():
        product.store_tile(row, tile := product.tile(row))
        for j, (_, largest, _) in enumerate(columns):
            in_tile = functools.reduce(maximum, tile[j :: len(columns)])
            largest.value = maximum(largest.value, in_tile)
    for row in loop(0, heads.tokens * width, width):
        for column, largest, total in columns:
            column.store(row, weight := maths.exp((column.load(row) - largest.value) * heads.scale))
            total += weight
    return [(largest.value, total.value) for _, largest, total in columns]


class KeySums(NamedTuple):
    """dk or dv, which are sums over the queries. Each `width` of a head's channels has a panel."""

    start: Pointer
    panel_size: Value
    width: int

    def add(self, weights: Matrix, keys: Int, rows: Rows, packed: Pointer, adds: Value) -> None:
        """Adds weights @ rows."""
        for channel in loop(0, rows.size, self.width):
            for query in loop(rows.tokens):
                for j in range(0, self.width, lanes()):
                    vector = rows.start.load(query * rows.stride + channel + j)
                    packed.store(query * self.width + j, vector)
            sums = self.start + channel // self.width * self.panel_size
            _multiply(Gemm(weights, packed, sums, keys, rows.tokens, self.width, adds))

    def store(self, rows: Rows) -> None:
        for channel in vectors(rows.size):
            sums = self.start + (channel // self.width * self.panel_size + channel % self.width)
            for key in loop(rows.tokens):
                at = key * rows.stride + channel
                rows.start.store(at, sums.load(key * self.width), rows.size - channel)


@lower.register
def _lower_gradient(op: AttentionGradient, context: Context) -> list[Step]:
    height, width = tile_shape(op.tokens, op.tokens, context.target)
    sums_width = panel_width(op.head_size, context.target)
    of_channels, of_keys = (_panel(rows, width, context) for rows in (op.head_size, op.tokens))
    panel_size = _panel(op.tokens, sums_width, context).count
    sums = Scratch(ceil_div(op.head_size, sums_width) * panel_size)
    scratches = (
        _copies(op),
        (of_channels,) * 2,
        (of_keys,) * 2,
        (sums,) * 2,
        Scratch(width * sums_width),
    )
    arguments = op.qkv, op.y, op.logsumexp, op.dy, op.d_qkv, Heads.of(op), panel_size, *scratches
    tasks = op.y.shape[0] * op.heads
    return [_gradient(tasks, *arguments, height=height, width=width, sums_width=sums_width)]


@kernel
def _gradient(
    task: Value,
    qkv: Pointer,
    y: Pointer,
    logsumexp: Pointer,
    dy: Pointer,
    d_qkv: Pointer,
    heads: Heads,
    panel_size: Value,
    copies: tuple[Pointer, Pointer],
    of_channels: tuple[Pointer, Pointer],
    of_keys: tuple[Pointer, Pointer],
    sums: tuple[Pointer, Pointer],
    packed: Pointer,
    *,
    height: int,
    width: int,
    sums_width: int,
) -> None:
    """A task is a whole head, since all its queries add to dk and dv."""
    (q, k, v), (dq, dk, dv) = heads.rows(qkv, task, 3), heads.rows(d_qkv, task, 3)
    [results], [d_results] = heads.rows(y, task), heads.rows(dy, task)
    k, v = map(Rows.copied, (k, v), copies)
    (panel, dy_panel), (p, ds) = of_channels, of_keys
    dk_sums, dv_sums = (KeySums(start, panel_size, sums_width) for start in sums)
    for first in loop(0, heads.tokens, width):
        own_q, own_dy = q.part(first, width), d_results.part(first, width)
        own_q.pack_transposed(panel, width)
        _multiply(k.times(panel, p, height, width))
        own_dy.pack_transposed(dy_panel, width)
        _multiply(v.times(dy_panel, ds, height, width))
        results.part(first, width).pack_transposed(panel, width)
        for query in vectors(own_q.tokens):
            delta = Variable(splat(0))
            for at in loop(query, heads.size * width, width):
                delta += panel.load(at) * dy_panel.load(at)
            shift = logsumexp.load(task * heads.tokens + first + query)
            for at in loop(query, heads.tokens * width, width):
                probability = maths.exp(p.load(at) * heads.scale - shift)
                p.store(at, probability)
                ds.store(at, probability * (ds.load(at) - delta.value) * heads.scale)
        _multiply(k.transposed_times(ds, panel, height, width))
        dq.part(first, width).unpack_transposed(panel, width)
        dk_sums.add(Matrix(ds, width, 1), heads.tokens, own_q, packed, first > 0)
        dv_sums.add(Matrix(p, width, 1), heads.tokens, own_dy, packed, first > 0)
    dk_sums.store(dk)
    dv_sums.store(dv)
