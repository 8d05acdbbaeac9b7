"""Asks NVIDIA's driver library about itself through ctypes, without importing CuPy."""

import ctypes
import functools
import sys

from cudacnn.kernels.backend import DeviceError

NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int) -> None:
    if status:
        raise DeviceError(f"The NVIDIA driver answered {error_name(status)}.")


def error_name(status: int) -> str:
    name = ctypes.c_char_p()
    library().cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {status}"


def _query(function: str) -> int | None:
    """The integer that a driver function returns; None if no driver is installed."""
    try:
        cuda = library()
    except OSError:
        return None
    if function != "cuDriverGetVersion" and (status := cuda.cuInit(0)):
        if status == NO_DEVICE:
            return 0
        raise DeviceError(
            f"The NVIDIA driver is installed but does not start: {error_name(status)}. Check that "
            "nvidia-smi works; after a driver update or a suspend, reboot. Or use --device cpu."
        )
    answer = ctypes.c_int(0)
    check(getattr(cuda, function)(ctypes.byref(answer)))
    return answer.value


def has_nvidia_driver() -> bool:
    return _query("cuDriverGetVersion") is not None


def device_count() -> int:
    """Zero means that there is no driver or no GPU. A driver that fails raises DeviceError."""
    return _query("cuDeviceGetCount") or 0


def device_uuid(index: int) -> bytes:
    """Identifies a GPU across processes, which may each see it under a different index."""
    cuda, device, uuid = library(), ctypes.c_int(), ctypes.create_string_buffer(16)
    check(cuda.cuDeviceGet(ctypes.byref(device), index))
    check(cuda.cuDeviceGetUuid_v2(uuid, device))
    return uuid.raw


def create_context(index: int) -> None:
    """Creates the primary context, which CuPy then shares. It lasts as long as the process."""
    if index < device_count():
        cuda, device, context = library(), ctypes.c_int(), ctypes.c_void_p()
        check(cuda.cuDeviceGet(ctypes.byref(device), index))
        check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))


def driver_major() -> int:
    """The newest major version of CUDA that the driver runs."""
    return (_query("cuDriverGetVersion") or 0) // 1000


def install_hint(extra: str) -> str:
    """How to install the build of an optional extra that suits the driver."""
    return f'run `pip install ".[{extra}{min(driver_major(), 13)}]"` in the cudacnn checkout'
