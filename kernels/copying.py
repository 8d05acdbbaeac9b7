"""Copies arrays on the host."""

import numpy as np

STRIP = 16  # values: a cache line of floats
LEAST_STRIPPED = 1 << 15  # a smaller array is in the cache anyway


def copy_into(destination: np.ndarray, source: np.ndarray) -> None:
    """As `destination[...] = source`, but twice as fast for a large transposed array.

    Weights are transposed on their way from a checkpoint. NumPy would fill whole rows of the
    destination, and fetch a cache line for each value. A strip of columns reuses those lines.
    """
    is_transposed = source.size >= LEAST_STRIPPED and source.strides[-1] > STRIP * source.itemsize
    is_plain = source.dtype.kind == "f" and source.shape == destination.shape
    if not (is_transposed and is_plain) or source.shape[-1] % STRIP:
        destination[...] = source
        return
    source, destination = (
        np.moveaxis(each.reshape(*each.shape[:-1], -1, STRIP), -2, 0)
        for each in (source, destination)
    )
    # Unlike a copy, a ufunc keeps to the order that it is given.
    np.positive(source, out=destination, order="C", casting="unsafe")
