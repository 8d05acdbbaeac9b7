"""Pooling and its gradient, tap by tap."""

import numpy as np

from cudacnn.kernels.cpu import windows
from cudacnn.kernels.cpu.windows import Shape
from cudacnn.kernels.ops import Pooling

ELEMENTS_A_RUN = 1 << 16


def pool(x: np.ndarray, pooling: Pooling, shape: Shape, argmax: np.ndarray | None) -> np.ndarray:
    """Fills in `argmax`, which start as zeros, if they are given."""
    window = pooling.window
    if pooling.mode in ("sum", "average"):
        total = windows.patches(windows.pad(x, window, shape), window, shape).sum((4, 5, 6))
        return total / _counts(pooling, x.shape, shape, x.dtype)
    largest = pooling.mode == "max"
    beats, choose = (np.greater, np.maximum) if largest else (np.less, np.minimum)
    y = np.empty(shape, x.dtype)
    for images in windows.image_runs(len(x), ELEMENTS_A_RUN // y[0].size):
        padded = windows.pad(x[images], window, shape, -np.inf if largest else np.inf)
        taps, best = windows.taps(padded, window, shape), y[images]
        best[...] = next(taps)
        for number, tap in enumerate(taps, 1):
            if argmax is not None:
                tap = np.ascontiguousarray(tap)  # read twice, and quicker so
                claims = beats(tap, best).view(np.uint8) * argmax.dtype.type(number)
                np.maximum(argmax[images], claims, out=argmax[images])
            choose(best, tap, out=best)
    return y


def unpool(dy: np.ndarray, pooling: Pooling, shape: Shape, argmax: np.ndarray | None) -> np.ndarray:
    window = pooling.window
    overlapping = any(np.greater(window.span, window.stride))
    if pooling.mode == "average":
        dy = dy / _counts(pooling, shape, dy.shape, dy.dtype)
    padded = windows.canvas(shape, window, dy.shape, dy.dtype)
    for images in windows.image_runs(len(dy), ELEMENTS_A_RUN // dy[0].size):
        for number, tap in enumerate(windows.taps(padded[images], window, dy.shape)):
            share = dy[images] if argmax is None else dy[images] * (argmax[images] == number)
            if overlapping:
                tap += share
            else:
                tap[...] = share
    return np.ascontiguousarray(windows.interior(padded, shape, window))


def _counts(pooling: Pooling, inputs: Shape, outputs: Shape, dtype: np.dtype) -> np.ndarray | int:
    if pooling.mode == "sum":
        return 1
    inside = windows.pad(np.ones((1, *inputs[1:4], 1), dtype), pooling.window, outputs)
    return windows.patches(inside, pooling.window, outputs).sum((4, 5, 6))
