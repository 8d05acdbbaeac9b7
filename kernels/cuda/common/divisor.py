"""Division by multiplication and a shift, for divisors that are arguments rather than defines."""

import numpy as np

from cudacnn.kernels.tensor import ceil_div


def divisor(value: int) -> np.uint64:
    """The bits of divisor.cuh's Divisor."""
    shift = 31 + (value - 1).bit_length()
    return np.uint64(ceil_div(1 << shift, value) << 32 | value)
