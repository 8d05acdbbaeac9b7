"""Imports every launcher module, so that each registers its operations with `calls`."""

from cudacnn.kernels.cuda import (  # noqa: F401
    augment,
    conv,
    fourier,
    gather,
    gradients,
    loss,
    merge,
    mix_weights,
    muon,
    next_batch,
    pointwise,
    response_norm,
    sparsity,
    statistics,
    update,
    wgrad,
)
