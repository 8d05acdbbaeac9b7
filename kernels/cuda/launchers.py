"""Imports every launcher module, so that each registers its operations with `calls`."""

from cudacnn.kernels.cuda import conv, wgrad  # noqa: F401

from cudacnn.kernels.cuda import (  # noqa: F401
    augment,
    gather,
    loss,
    merge,
    next_batch,
    pointwise,
    statistics,
    update,
)
