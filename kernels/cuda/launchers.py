"""Imports every launcher module, so that each registers its operations with `calls`."""

from cudacnn.kernels.cuda import (  # noqa: F401
    augment,
    conv,
    gather,
    loss,
    merge,
    next_batch,
    pointwise,
    statistics,
    update,
    wgrad,
)
