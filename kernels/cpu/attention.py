"""Attention and its gradient, for a panel of one head's tokens at a time.

The forward pass computes the scores as keys x queries, with a panel of queries in the vector lanes.
So the softmax needs no sum across lanes, and its result is already a packed panel for the next
product. The gradient has a panel of keys in the lanes, so that only dq is summed across panels.
"""

import functools
import math
from typing import NamedTuple

from cudacnn.kernels.cpu.conv.gemm import ROWS, Gemm, Matrix, Panels, panel_width, tile_shape
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import Scratch, kernel, previous_task
from cudacnn.kernels.cpu.jit.pointers import Pointer, cache_line
from cudacnn.kernels.cpu.jit.simd import splat, transpose
from cudacnn.kernels.cpu.jit.values import (
    Int,
    Value,
    Variable,
    constant,
    lanes,
    maximum,
    minimum,
    where,
)
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower, unravel
from cudacnn.kernels.cpu.sums import copy, sum_of_row
from cudacnn.kernels.ops import Attention, AttentionGradient
from cudacnn.kernels.ops.attention import AttentionPass
from cudacnn.kernels.tensor import ceil_div

TASKS = 32  # wanted, so with few images a head's queries are divided
AHEAD = 8  # rows that a copy prefetches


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
                self.part(row + AHEAD, 1).prefetch()
                copy(self.start + row * self.stride, scratch + row * self.size, self.size)
        return self._replace(start=scratch, stride=self.size)

    def prefetch(self, to_write: bool = False) -> None:
        for row in loop(self.tokens):
            for channel in loop(0, self.size, cache_line()):
                self.start.prefetch(row * self.stride + channel, to_write)

    def dot(self, other: "Rows", row: Value) -> Value:
        a, b = self.start + row * self.stride, other.start + row * other.stride
        return sum_of_row(constant(self.size), lambda at: a.load(at) * b.load(at))

    def times(self, panel: Pointer, result: Pointer, height: int, width: int) -> Gemm:
        a = Matrix(self.start, self.stride, 1)
        return Gemm(a, panel, result, self.tokens, self.size, width, height=height)

    def transposed_times(self, panel: Pointer, result: Pointer, height: int, width: int) -> Gemm:
        a = Matrix(self.start, 1, self.stride)
        return Gemm(a, panel, result, self.size, self.tokens, width, height=height)

    def pack_transposed(self, panel: Pointer, width: int) -> None:
        """Columns past the last token repeat it."""
        panels = Panels(panel, self.size, width)
        panels.fill(self.start.load, self.stride, (0, self.size), self.tokens, transposed=True)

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
    queries: int
    scale: float

    @classmethod
    def of(cls, op: AttentionPass) -> "Heads":
        return cls(op.heads, op.head_size, op.tokens, op.queries, op.scale)

    def parts(self, qkv: Pointer, number: Value) -> tuple[Rows, Rows, Rows]:
        """A head's queries, keys and values. `number` counts the heads of all images."""
        q, k, v = (self._rows(qkv, number, self.tokens, part, 3) for part in range(3))
        return q, k, v

    def results(self, y: Pointer, number: Value) -> Rows:
        return self._rows(y, number, self.queries, 0, 1)

    def _rows(self, maps: Pointer, number: Value, tokens: int, part: int, parts: int) -> Rows:
        image, head = number // self.per_image, number % self.per_image
        channels = self.per_image * self.size
        start = maps + ((image * tokens * parts + part) * channels + head * self.size)
        return Rows(start, parts * channels, tokens, self.size)


def _multiply(gemm: Gemm) -> None:
    for row in gemm.tiles():
        gemm.multiply_tile(row)


def _panel(rows: int, width: int, context: Context) -> Scratch:
    """With room for whole tiles of a product, and for whole squares of a transposition."""
    return Scratch((rows + max(ROWS, context.target.lanes)) * width)


def _copies(op: AttentionPass) -> tuple[Scratch, Scratch]:
    """For two parts of a head."""
    return Scratch(op.tokens * op.head_size), Scratch(op.tokens * op.head_size)


@lower.register
def _lower_forward(op: Attention, context: Context) -> list[Step]:
    height, width = tile_shape(op.tokens, op.tokens, context.target)
    count = op.y.shape[0] * op.heads
    queries = Chunks.evenly(op.queries, ceil_div(op.queries, ceil_div(TASKS, count)), width)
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
    (q, k, v), results = heads.parts(qkv, number), heads.results(y, number)
    is_new = previous_task() // queries.tasks != number
    k, v = k.copied(copies[0], is_new), v.copied(copies[1], is_new)
    for first in loop(*queries.bounds(part), width):
        q.part(first, width).pack_transposed(panel, width)
        q.part(first + width, width).prefetch()
        results.part(first, width).prefetch(to_write=True)
        totals = _softmax_numerators(k.times(panel, scores, height, width), heads)
        _multiply(v.transposed_times(scores, panel, height, width))
        for query, (largest, total) in zip(range(0, width, lanes()), totals, strict=True):
            inverse, token = 1 / total, first + query
            for at in loop(query, heads.size * width, width):
                panel.store(at, panel.load(at) * inverse)
            if logsumexp:
                saved = largest * heads.scale + maths.log(total)
                logsumexp.store(number * heads.queries + token, saved, heads.queries - token)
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
    for column, largest, total in columns:
        for row in loop(0, heads.tokens * width, width):
            column.store(row, weight := maths.exp((column.load(row) - largest.value) * heads.scale))
            total += weight
    return [(largest.value, total.value) for _, largest, total in columns]


class QuerySums(NamedTuple):
    """dq, which is a sum over the keys. Each `width` of a head's channels has a panel."""

    start: Pointer
    panel_size: Value
    width: int

    def add(self, ds: Matrix, queries: Int, keys: Rows, packed: Pointer, adds: Value) -> None:
        """Adds ds @ keys."""
        panels = Panels(packed, keys.tokens, self.width)
        panels.fill(keys.start.load, keys.stride, (0, keys.tokens), keys.size, transposed=False)
        for channel in loop(0, keys.size, self.width):
            b = packed + channel * keys.tokens
            sums = self.start + channel // self.width * self.panel_size
            _multiply(Gemm(ds, b, sums, queries, keys.tokens, self.width, adds))

    def store(self, rows: Rows, queries: Int) -> None:
        """The other tokens' rows are zeros."""
        for query in loop(rows.tokens):
            for channel in vectors(rows.size):
                sums = self.start + (channel // self.width * self.panel_size + channel % self.width)
                total = where(query < queries, sums.load(query * self.width), 0)
                rows.start.store(query * rows.stride + channel, total, rows.size - channel)


@lower.register
def _lower_gradient(op: AttentionGradient, context: Context) -> list[Step]:
    height, width = tile_shape(op.tokens, op.tokens, context.target)
    sums_width = panel_width(op.head_size, context.target)
    panel_size = _panel(op.tokens, sums_width, context).count
    scratches = (
        _copies(op),
        Scratch(op.tokens),
        *(_panel(rows, width, context) for rows in (op.head_size, op.tokens, op.tokens)),
        Scratch(ceil_div(op.head_size, sums_width) * panel_size),
        Scratch(width * (op.head_size + sums_width)),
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
    deltas: Pointer,
    panel: Pointer,
    p: Pointer,
    ds: Pointer,
    sums: Pointer,
    packed: Pointer,
    *,
    height: int,
    width: int,
    sums_width: int,
) -> None:
    """A task is a whole head, since all its keys add to dq."""
    (q, k, v), (dq, dk, dv) = heads.parts(qkv, task), heads.parts(d_qkv, task)
    results, d_results = heads.results(y, task), heads.results(dy, task)
    q, d_results = map(Rows.copied, (q._replace(tokens=heads.queries), d_results), copies)
    for query in loop(heads.queries):
        results.part(query + AHEAD, 1).prefetch()
        deltas[query] = results.dot(d_results, query)
    dq_sums, shifts = QuerySums(sums, panel_size, sums_width), logsumexp + task * heads.queries
    for first in loop(0, heads.tokens, width):
        for rows, other, product in (k, q, p), (v, d_results, ds):
            rows.part(first, width).pack_transposed(panel, width)
            rows.part(first + width, width).prefetch()
            _multiply(other.times(panel, product, height, width))
        for query in loop(heads.queries):
            shift, delta = shifts[query], deltas[query]
            for at in (query * width + j for j in range(0, width, lanes())):
                p.store(at, probability := maths.exp(p.load(at) * heads.scale - shift))
                ds.store(at, probability * (ds.load(at) - delta) * heads.scale)
        for gradient, other, factor in (dv, d_results, p), (dk, q, ds):
            gradient.part(first, width).prefetch(to_write=True)
            _multiply(other.transposed_times(factor, panel, height, width))
            gradient.part(first, width).unpack_transposed(panel, width)
        dq_sums.add(Matrix(ds, width, 1), heads.queries, k.part(first, width), packed, first > 0)
        dq.part(first, width).prefetch(to_write=True)
    dq_sums.store(dq, heads.queries)
