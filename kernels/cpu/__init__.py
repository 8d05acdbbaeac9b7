"""The CPU back end: it trains where there is no GPU, and is the CUDA kernels' reference."""

# Importing a module registers its operations.
from cudacnn.kernels.cpu import attention  # noqa: F401
from cudacnn.kernels.cpu.backend import CpuBackend
from cudacnn.kernels.cpu.conv import fourier, mix_weights, passes  # noqa: F401
from cudacnn.kernels.cpu.elementwise import broadcast, merge, pointwise, squeeze_excite  # noqa: F401
from cudacnn.kernels.cpu.input import augment, movement  # noqa: F401
from cudacnn.kernels.cpu.norm import batch_norm, layer_norm, response_norm  # noqa: F401
from cudacnn.kernels.cpu.optim import learning, loss, muon, update  # noqa: F401

__all__ = ["CpuBackend"]
