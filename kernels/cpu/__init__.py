"""The NumPy back end: a product where there is no GPU, and the reference for the CUDA kernels."""

from cudacnn.kernels.cpu import augment, convolution, fourier, learning, movement, pointwise
from cudacnn.kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend", "augment", "convolution", "fourier", "learning", "movement", "pointwise"]
