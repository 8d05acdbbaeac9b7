"""Perceptual hashes, by which a photo is recognised after it is resized or saved again."""

import numpy as np

from cudacnn.data.splits.thumbnails import SIDE

FREQUENCIES = 16  # along each side; a bit is the sign of one DCT coefficient
BYTES = FREQUENCIES**2 // 8
RADIUS = 32  # saving a photo again flips about 10 bits, and two photos differ in 90 or more
WINDOW = 4  # hashes compared on each side of a query's place in a sorted list


def perceptual_hashes(thumbnails: np.ndarray) -> np.ndarray:
    """Hashes each thumbnail by the signs of its lowest frequencies: images x BYTES."""
    waves = np.cos(np.pi * np.arange(FREQUENCIES)[:, None] * (np.arange(SIDE) + 0.5) / SIDE)
    coefficients = waves @ thumbnails @ waves.T
    # The margin keeps rounding from setting the bits of a flat or symmetric image.
    return np.packbits(coefficients.reshape(len(thumbnails), -1) > 1e-3, axis=1)


def match(queries: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The position of each query's nearest known hash, or -1 if none is within RADIUS.

    Near hashes share some run of bits, so they are close in a list sorted from that run on. Sorting
    from each byte in turn finds them without comparing all pairs.
    """
    nearest, distances = np.full(len(queries), -1), np.full(len(queries), RADIUS + 1)
    if not (len(known) and len(queries)):
        return nearest
    for start in range(BYTES):
        keys = _sort_keys(known, start)
        order = np.argsort(keys)
        places = np.searchsorted(keys[order], _sort_keys(queries, start))
        for offset in range(-WINDOW, WINDOW):
            candidates = order[(places + offset) % len(order)]
            found = np.bitwise_count((queries ^ known[candidates]).view(np.uint64)).sum(1)
            closer = found < distances
            nearest[closer], distances[closer] = candidates[closer], found[closer]
    return nearest


def _sort_keys(hashes: np.ndarray, start: int) -> np.ndarray:
    eight_bytes = np.take(hashes, np.arange(start, start + 8), axis=1, mode="wrap")
    return np.ascontiguousarray(eight_bytes).view(">u8")[:, 0].astype(np.uint64)
