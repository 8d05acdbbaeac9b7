"""Asks NVIDIA's driver library about itself through ctypes, without importing CuPy."""

import ctypes
import sys


def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _query(function: str) -> int | None:
    """The integer that a driver function returns, or 0 if it fails; None with no driver."""
    try:
        cuda = library()
    except OSError:
        return None
    answer = ctypes.c_int(0)
    cuda.cuInit(0)
    getattr(cuda, function)(ctypes.byref(answer))
    return answer.value


def has_nvidia_driver() -> bool:
    return _query("cuDriverGetVersion") is not None


def device_count() -> int:
    return _query("cuDeviceGetCount") or 0


def driver_major() -> int:
    """The newest major version of CUDA that the driver runs."""
    return (_query("cuDriverGetVersion") or 0) // 1000


def install_hint(extra: str) -> str:
    """How to install the build of an optional extra that suits the driver."""
    return f'run `pip install ".[{extra}{min(driver_major(), 13)}]"` in the cudacnn checkout'
