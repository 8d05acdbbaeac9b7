"""Convolution with its own filters at each pixel, in NumPy: a small matrix product for each."""

import numpy as np

from cudacnn.kernels.cpu import windows
from cudacnn.kernels.cpu.memory import Memory
from cudacnn.kernels.ops import Conv, ConvInputGradient, ConvWeightGradient, Window


def forward(op: Conv, memory: Memory) -> None:
    """With the scale and the bias. The compiled epilogue does the rest."""
    patches = _patches(memory[op.x], op.window, op.y.shape, op.groups)
    memory[op.y] = (patches @ _filters(memory[op.weights], op.groups)).transpose(2, 0, 1, 3)
    y = memory[op.y].reshape(op.y.shape[0], -1, op.y.channels)
    if op.scale:
        y *= memory[op.scale].ravel()
    if op.bias:
        y += memory[op.bias].reshape(-1, op.y.channels)


def dgrad(op: ConvInputGradient, memory: Memory) -> None:
    dy, (images, *grid, _) = memory[op.dy], op.dy.shape
    shares = _by_pixel(dy, op.groups) @ _filters(memory[op.weights], op.groups).swapaxes(2, 3)
    by_tap = shares.reshape(*shares.shape[:3], op.window.taps, -1).transpose(3, 2, 0, 1, 4)
    padded = windows.canvas(op.dx.shape, op.window, dy.shape, dy.dtype)
    for tap, share in zip(windows.taps(padded, op.window, dy.shape), by_tap, strict=True):
        tap += share.reshape(images, *grid, -1)
    memory[op.dx] = windows.interior(padded, op.dx.shape, op.window)


def wgrad(op: ConvWeightGradient, memory: Memory) -> None:
    assert op.d_weights
    patches = _patches(memory[op.x], op.window, op.dy.shape, op.groups)
    gradient = (patches.swapaxes(2, 3) @ _by_pixel(memory[op.dy], op.groups)).swapaxes(1, 2)
    gradient = gradient.reshape(op.d_weights.shape)
    memory[op.d_weights] = memory[op.d_weights] + gradient if op.accumulate else gradient


def _patches(x: np.ndarray, window: Window, outputs: tuple[int, ...], groups: int) -> np.ndarray:
    """Pixels x groups x images x (taps x a group's inputs)."""
    patches = windows.patches(windows.pad(x, window, outputs), window, outputs)
    patches = patches.reshape(len(x), -1, window.taps, groups, x.shape[4] // groups)
    return patches.transpose(1, 3, 0, 2, 4).reshape(patches.shape[1], groups, len(x), -1)


def _filters(weights: np.ndarray, groups: int) -> np.ndarray:
    """Pixels x groups x (taps x a group's inputs) x a group's outputs."""
    return weights.reshape(len(weights), -1, groups, weights.shape[3] // groups).swapaxes(1, 2)


def _by_pixel(dy: np.ndarray, groups: int) -> np.ndarray:
    """Pixels x groups x images x a group's outputs."""
    return dy.reshape(len(dy), -1, groups, dy.shape[4] // groups).transpose(1, 2, 0, 3)
