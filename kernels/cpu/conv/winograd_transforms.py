"""The constant matrices of Winograd's algorithm, and code that applies one to a tile."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.values import Int, Value, lanes

TILE = 4
# By filter size. These keep rounding errors small, and pairs of opposite sign share their sums.
POINTS = {3: (0, 0.75, -0.75, 1.5, -1.5), 5: (0, 1, -1, 2, -2, 0.5, -0.5)}


class Matrices(NamedTuple):
    """In one dimension, y = outputs @ ((filters @ w) * (inputs @ x))."""

    inputs: np.ndarray
    filters: np.ndarray
    outputs: np.ndarray


@functools.cache
def matrices(size: int) -> Matrices:
    """Toom-Cook: correlation is the transpose of a polynomial product by interpolation."""
    points = np.array(POINTS[size], float)

    def evaluation(terms: int) -> np.ndarray:  # at the points, and at infinity
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's polynomials. Their denominators go with the filters, which are transformed least.
    others = [np.delete(points, index) for index in range(len(points))]
    numerators = [np.append(np.poly(roots)[::-1], 0) for roots in others] + [np.poly(points)[::-1]]
    denominators = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    filters = evaluation(size) / np.append(denominators, 1)[:, None]
    return Matrices(np.array(numerators), filters, evaluation(TILE).T)


def transform(
    matrix: np.ndarray, tile: Callable[[Int, Int], Pointer], count: Int, intermediate: Pointer
) -> Iterator[tuple[Value, int, Value, Value]]:
    """Loops over matrix @ tile @ matrix.T, yielding a row, a column, a channel and their vector.

    `tile` points to the `count` channels at a row and column. `intermediate` holds matrix @ tile.
    """
    rows, side = matrix.shape
    for j in loop(side):
        sources = [tile(i, j) for i in range(side)]
        for channel in vectors(count):
            target = intermediate + (channel * rows * side + j * lanes())
            for i, vector in enumerate(_apply(matrix, [at.load(channel) for at in sources])):
                target.store(i * side * lanes(), vector)
    for row in loop(rows):
        for channel in vectors(count):
            source = intermediate + (channel * rows * side + row * side * lanes())
            loaded = [source.load(j * lanes()) for j in range(side)]
            for column, vector in enumerate(_apply(matrix, loaded)):
                yield row, column, channel, vector


def _apply(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """Rows that differ only in the signs of alternate columns reuse the same two partial sums."""

    @functools.cache
    def partial_sum(terms: tuple[tuple[float, int], ...]) -> Value:
        ones_first = sorted(terms, key=lambda term: term[0] != 1)  # so that the rest become FMAs
        products = (values[j] if factor == 1 else values[j] * factor for factor, j in ones_first)
        return functools.reduce(operator.add, products)

    results = []
    for row in matrix:
        signed = []
        for parity in 0, 1:
            if terms := [(float(row[j]), j) for j in range(parity, len(row), 2) if row[j]]:
                sign = 1 if terms[-1][0] > 0 else -1
                signed.append(partial_sum(tuple((sign * factor, j) for factor, j in terms)) * sign)
        results.append(functools.reduce(operator.add, signed))
    return results
