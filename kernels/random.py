"""A counter-based RNG: each number is a hash of a key and counters, so there is no state to save.

random.cuh computes the same bits.
"""

import numpy as np
from numpy.typing import ArrayLike

GOLDEN = np.uint32(0x9E3779B9)


def derive(key: ArrayLike, *counters: ArrayLike) -> np.ndarray:
    """Hashes a 32-bit key with each counter in turn into a new key. The arguments broadcast."""
    bits = np.atleast_1d(np.asarray(key, np.uint32))
    for counter in counters:
        bits = bits ^ (np.atleast_1d(np.asarray(counter, np.uint32)) + np.uint32(1)) * GOLDEN
        bits ^= bits >> 16
        bits *= np.uint32(0x7FEB352D)
        bits ^= bits >> 15
        bits *= np.uint32(0x846CA68B)
        bits ^= bits >> 16
    return bits


def uniform(key: ArrayLike, *counters: ArrayLike) -> np.ndarray:
    """Uniform numbers in [0, 1), with 24 bits so that they are exact in float32."""
    return (derive(key, *counters) >> 8).view(np.int32).astype(np.float32) * np.float32(2**-24)
