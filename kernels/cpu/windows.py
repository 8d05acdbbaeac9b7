"""Sliding windows over N x D x H x W x C arrays, as views."""

from collections.abc import Iterator
from operator import mul

import numpy as np

from cudacnn.kernels.ops import Window

Shape = tuple[int, ...]


def canvas(shape: Shape, window: Window, outputs: Shape, dtype: np.dtype) -> np.ndarray:
    """Zeros with room for an input of `shape` and all its padding."""
    after = window.padding_after(shape[1:4], outputs[1:4])
    grid = np.add(shape[1:4], window.padding) + after
    return np.zeros((shape[0], *grid, shape[4]), dtype)


def interior(padded: np.ndarray, shape: Shape, window: Window) -> np.ndarray:
    return padded[:, *(slice(p, p + n) for p, n in zip(window.padding, shape[1:4], strict=True))]


def pad(x: np.ndarray, window: Window, outputs: Shape, fill: float = 0.0) -> np.ndarray:
    if not any(window.padding + window.padding_after(x.shape[1:4], outputs[1:4])):
        return x
    padded = canvas(x.shape, window, outputs, x.dtype)
    if fill:
        padded.fill(fill)
    interior(padded, x.shape, window)[...] = x
    return padded


def patches(padded: np.ndarray, window: Window, outputs: Shape) -> np.ndarray:
    """N x output grid x window size x C."""
    image, *grid, channel = padded.strides
    return np.lib.stride_tricks.as_strided(
        padded,
        (len(padded), *outputs[1:4], *window.size, padded.shape[4]),
        (image, *map(mul, grid, window.stride), *map(mul, grid, window.dilation), channel),
    )


def taps(padded: np.ndarray, window: Window, outputs: Shape) -> Iterator[np.ndarray]:
    """What each tap reads, in turn: N x output grid x C."""
    view = patches(padded, window, outputs)
    return (view[:, :, :, :, *tap] for tap in np.ndindex(window.size))


def at_argmax(x: np.ndarray, window: Window, argmax: np.ndarray) -> np.ndarray:
    """The element of each window that its argmax index selects."""
    view = patches(pad(x, window, argmax.shape), window, argmax.shape)
    by_tap = view.reshape(*argmax.shape[:4], window.taps, -1)
    return np.take_along_axis(by_tap, argmax[..., None, :], axis=4)[..., 0, :]
