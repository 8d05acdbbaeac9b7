"""Sliding windows over N x D x H x W x C arrays, in NumPy."""

import numpy as np

from cudacnn.kernels.ops import Window


def at_argmax(x: np.ndarray, window: Window, argmax: np.ndarray) -> np.ndarray:
    """The element of each window that its argmax index selects."""
    indices: tuple[np.ndarray, ...] = np.indices(argmax.shape, sparse=True)
    image, *position, channel = indices
    taps = np.unravel_index(argmax, window.size)
    axes = zip(position, taps, window.stride, window.padding, window.dilation, strict=True)
    at = (o * stride - padding + tap * dilation for o, tap, stride, padding, dilation in axes)
    return x.take(np.ravel_multi_index((image, *at, channel), x.shape, mode="clip"))
