"""Convolution as a product of spectra."""

import numpy as np

from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.ops import FftConv, FftConvGradient, Triple

ORIGIN, UNIT = (0, 0, 0), (1, 1, 1)
GRID_AXES = (2, 3, 4)


@run.register
def _forward(op: FftConv, memory: Memory) -> None:
    window = op.window
    filters = memory[op.weights].reshape(*window.size, *op.weights.shape[2:])
    x = _transform(np.moveaxis(memory[op.x], 4, 1), op.grid, window.padding, UNIT)
    weights = _transform(filters.transpose(3, 4, 0, 1, 2), op.grid, ORIGIN, window.dilation)
    memory[op.x_spectrum], memory[op.weight_spectrum] = x, weights
    y = _sample(_product(x, weights.conj()), op.grid, ORIGIN, window.stride, op.y.shape[1:4])
    memory[op.y] = np.moveaxis(y, 1, 4)


@run.register
def _gradient(op: FftConvGradient, memory: Memory) -> None:
    window = op.window
    dy = _transform(np.moveaxis(memory[op.dy], 4, 1), op.grid, ORIGIN, window.stride)
    images, outputs, *frequencies = dy.shape
    if op.dx:
        weights = memory[op.weight_spectrum].reshape(-1, outputs, *frequencies)
        spectrum = _product(dy, weights.swapaxes(0, 1))
        dx = _sample(spectrum, op.grid, window.padding, UNIT, op.dx.shape[1:4])
        memory[op.dx] = np.moveaxis(dx, 1, 4)
    if op.d_weights:
        x = memory[op.x_spectrum].reshape(images, -1, *frequencies)
        spectrum = _product(x.swapaxes(0, 1), dy.conj())
        filters = _sample(spectrum, op.grid, ORIGIN, window.dilation, window.size)
        memory[op.d_weights] = filters.transpose(2, 3, 4, 0, 1)


def _lattice(start: Triple, step: Triple, counts: tuple[int, ...]) -> list[slice]:
    return [slice(a, a + n * s, s) for a, s, n in zip(start, step, counts, strict=True)]


def _transform(planes: np.ndarray, grid: Triple, start: Triple, step: Triple) -> np.ndarray:
    placed = np.zeros((*planes.shape[:2], *grid), planes.dtype)
    placed[:, :, *_lattice(start, step, planes.shape[2:])] = planes
    return np.fft.rfftn(placed, axes=GRID_AXES)


def _sample(
    spectrum: np.ndarray, grid: Triple, start: Triple, step: Triple, counts: tuple[int, ...]
) -> np.ndarray:
    return np.fft.irfftn(spectrum, grid, GRID_AXES)[:, :, *_lattice(start, step, counts)]


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A matrix product over the first two axes, at each frequency."""
    left, right = (np.ascontiguousarray(np.moveaxis(m, (0, 1), (-2, -1))) for m in (a, b))
    return np.moveaxis(left @ right, (-2, -1), (0, 1))
