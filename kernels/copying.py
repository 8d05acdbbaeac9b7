"""Copies arrays on the host."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cudacnn.kernels.host import thread_count

STRIP = 16  # values: a cache line of floats
MIN_SIZE_FOR_STRIPS = 1 << 15  # values; a smaller array is in the cache anyway
MIN_SIZE_FOR_OPENCV = 1 << 19  # values; a network with no larger matrix would not repay the import
BYTES_PER_THREAD, MAX_THREADS = 1 << 20, 4

_thread_count = functools.cache(thread_count)


def copy_into(destination: np.ndarray, source: np.ndarray) -> None:
    """As `destination[...] = source`, but several times as fast for a large array.

    Weights are transposed on their way from a checkpoint. NumPy would fill whole rows of the
    destination, and fetch a cache line for each value. A strip of columns reuses those lines,
    and OpenCV, which takes only matrices, also transposes blocks in registers. A few threads share
    a large matrix or vector.
    """
    is_transposed = (
        source.size >= MIN_SIZE_FOR_STRIPS and source.strides[-1] > STRIP * source.itemsize
    )
    is_plain = source.dtype.kind == "f" and source.shape == destination.shape
    if is_transposed and is_plain and _is_large_matrix(destination.squeeze(), source.squeeze().T):
        import cv2

        _on_threads(lambda to, of: cv2.transpose(of.T, to), destination.squeeze(), source.squeeze())
    elif is_transposed and is_plain and not source.shape[-1] % STRIP:
        _copy_in_strips(destination, source)
    elif source.shape == destination.shape == (source.size,) and source.dtype == destination.dtype:
        _on_threads(np.copyto, destination, source)
    else:
        destination[...] = source


def _on_threads(
    copy: Callable[[np.ndarray, np.ndarray], object], destination: np.ndarray, source: np.ndarray
) -> None:
    """Gives each thread some of the rows."""
    count = min(destination.nbytes // BYTES_PER_THREAD, MAX_THREADS, _thread_count())
    if count < 2:
        copy(destination, source)
        return
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(copy, np.array_split(destination, count), np.array_split(source, count)))


def _is_large_matrix(*arrays: np.ndarray) -> bool:
    """Whether each is one that OpenCV can use in place: float32, with contiguous rows."""
    return all(
        each.ndim == 2
        and each.size >= MIN_SIZE_FOR_OPENCV
        and each.dtype == np.float32
        and each.strides[0] > each.strides[1] == each.itemsize
        for each in arrays
    )


def _copy_in_strips(destination: np.ndarray, source: np.ndarray) -> None:
    source, destination = (
        np.moveaxis(each.reshape(*each.shape[:-1], -1, STRIP), -2, 0)
        for each in (source, destination)
    )
    # Unlike a copy, a ufunc keeps to the order that it is given.
    np.positive(source, out=destination, order="C", casting="unsafe")
