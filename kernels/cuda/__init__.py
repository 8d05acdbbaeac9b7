"""The CUDA back end: .cu files, each beside the launcher that plans it."""

from cudacnn.kernels.cuda.runtime.opening import device_count, has_nvidia_driver, open_cuda

__all__ = ["device_count", "has_nvidia_driver", "open_cuda"]
