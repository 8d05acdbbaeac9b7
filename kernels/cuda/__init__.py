"""The CUDA back end: .cu files, each beside the launcher that plans it."""

from cudacnn.kernels.cuda.runtime.libcuda import device_count, has_nvidia_driver
from cudacnn.kernels.cuda.runtime.opening import choose_tier, open_cuda

__all__ = ["choose_tier", "device_count", "has_nvidia_driver", "open_cuda"]
