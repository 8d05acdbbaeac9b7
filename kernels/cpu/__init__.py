"""The CPU back end: a product where there is no GPU, and the reference for the CUDA kernels."""

# Importing a module registers its operations.
from cudacnn.kernels.cpu import (  # noqa: F401
    augment,
    batch_norm,
    broadcast,
    layer_norm,
    learning,
    loss,
    merge,
    movement,
    muon,
    pointwise,
    response_norm,
    update,
)
from cudacnn.kernels.cpu.backend import CpuBackend
from cudacnn.kernels.cpu.conv import fourier, mix_weights, passes  # noqa: F401

__all__ = ["CpuBackend"]
