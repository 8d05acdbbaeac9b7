"""Shrinks one 8-bit image by averaging areas, on the calling thread and without the GIL.

The weights, and the order of the float32 products and sums, are those of OpenCV's INTER_AREA, so
that every pixel is the same. Each row is shrunk across, with a pixel's channels in the lanes of a
vector, and then added to the rows of the result that it overlaps.
"""

import functools
from typing import NamedTuple

import numpy as np

from cudacnn.kernels.cpu.jit.compiler import python_function
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import allocate
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import splat
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.values import Value, Variable, instruction, lanes, unify

TARGET = CpuTarget(np.dtype(np.float32), vector_bytes=16, registers=16)  # a lane for each channel
PIXELS_AT_ONCE = 4  # their sums are independent, which hides the latency of the additions
LEAST_OVERLAP = 1e-3  # of a source pixel, for it to count
ROUNDER = 2.0**23  # adding it leaves the nearest integer in the lowest bits


class Taps(NamedTuple):
    """Along one axis, each output is a weighted sum of consecutive inputs."""

    firsts: np.ndarray
    weights: np.ndarray  # outputs x taps, padded with zeros


@functools.lru_cache(1024)
def _taps(inputs: int, outputs: int) -> Taps:
    scale = 1 / (outputs / inputs)
    starts = np.arange(outputs)[:, None] * scale
    firsts = np.floor(starts)
    cells = firsts + np.arange(int(scale) + 2)
    overlaps = np.minimum(np.minimum(cells + 1, inputs), starts + scale) - np.maximum(cells, starts)
    weights = np.where(overlaps > LEAST_OVERLAP, overlaps / np.minimum(scale, inputs - starts), 0)
    padding = (0, -outputs % PIXELS_AT_ONCE), (0, 0)
    return Taps(np.pad(firsts, padding).astype(np.int64), np.pad(weights, padding).astype("f4"))


def shrink_by_area(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """H x W x C, whose rows are each contiguous, to that height and width."""
    (height, width, channels), (rows, columns) = image.shape, size
    down, across = _taps(height, rows), _taps(width, columns)
    length = columns * channels
    result = allocate(rows * length, zeroed=False)
    line = np.zeros((width + across.weights.shape[1] + 4) * channels, np.float32)
    shrunk, total = np.zeros((2, length + 4 * PIXELS_AT_ONCE + 4), np.float32)
    arrays = image, result, line, shrunk, total, *down, *across
    numbers = image.strides[0], width * channels, channels, rows, columns
    counts = down.weights.shape[1], across.weights.shape[1]
    words = np.array([*(each.ctypes.data for each in arrays), *numbers, *counts], np.int64)
    python_function(_shrink, TARGET)(words.ctypes.data, 0, None)
    return result.reshape(rows, columns, channels)


def _shrink(words: Pointer, number: Value, scratch: Pointer) -> None:
    types = "u1", "u1", "f4", "f4", "f4", "i8", "f4", "i8", "f4"
    image, result, line, shrunk, total, tops, row_weights, lefts, column_weights = (
        words.pointer_at(at, np.dtype(kind)) for at, kind in enumerate(types)
    )
    stride, source_length, channels, rows, columns, row_taps, column_taps = (
        words[len(types) + at] for at in range(7)
    )
    length, loaded = columns * channels, Variable(-1)
    for row in loop(rows):
        for tap in loop(row_taps):
            source_row, weight = tops[row] + tap, row_weights[row * row_taps + tap]
            with when(weight > 0):
                with when(source_row > loaded.value):  # else the last output row shares it
                    loaded.value = source_row
                    _to_floats(image + source_row * stride, line, source_length)
                    _across(line, shrunk, lefts, column_weights, column_taps, columns, channels)
                for at in vectors(length):
                    total.add_to(at, _product(shrunk.load(at), weight))
        for at in vectors(length):
            rounded = (total.load(at) + ROUNDER).cast("bitcast", "i32")
            result.store(row * length + at, rounded)
            total.store(at, 0.0)


def _to_floats(source: Pointer, line: Pointer, length: Value) -> None:
    """Reads nothing past the row, since the image has no spare bytes at its end."""
    whole = length - length % lanes()
    for at in vectors(whole):
        line.store(at, source.load(at))
    for at in loop(whole, length):
        line[at] = source[at]


def _across(
    line: Pointer,
    shrunk: Pointer,
    lefts: Pointer,
    weights: Pointer,
    taps: Value,
    columns: Value,
    channels: Value,
) -> None:
    for first in loop(0, columns, PIXELS_AT_ONCE):
        group = [first + offset for offset in range(PIXELS_AT_ONCE)]
        sources = [line + lefts[column] * channels for column in group]
        sums = [Variable(splat(0.0)) for _ in group]
        for tap in loop(taps):
            for column, source, each in zip(group, sources, sums, strict=True):
                each += _product(source.load(tap * channels), weights[column * taps + tap])
        for column, each in zip(group, sums, strict=True):
            shrunk.store(column * channels, each.value)  # the next one overwrites the spare lanes


def _product(a: Value, b: Value) -> Value:
    """Rounded on its own: `a * b` could fuse into the sum that follows."""
    a, b = unify(a, b)
    return Value(instruction(f"fmul {a}, {b.name}"), a.element, a.is_vector)
