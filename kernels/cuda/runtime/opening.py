"""Finding a GPU and opening it. CuPy is imported only then."""

import ctypes
import os
import sys
import tempfile
from typing import TYPE_CHECKING

from cudacnn.kernels.backend import Communicator, DeviceError, Precision

if TYPE_CHECKING:
    from cudacnn.kernels.cuda.launch import Tier
    from cudacnn.kernels.cuda.runtime.backend import CudaBackend
    from cudacnn.kernels.cuda.runtime.driver import Driver

TURING, AMPERE, HOPPER = 75, 80, 90


def nvidia_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _ask_driver(function: str) -> int | None:
    """The number that a call of NVIDIA's driver gives, or 0 if it fails; None with no driver."""
    try:
        library = nvidia_driver()
    except OSError:
        return None
    answer = ctypes.c_int(0)
    library.cuInit(0)
    getattr(library, function)(ctypes.byref(answer))
    return answer.value


def has_nvidia_driver() -> bool:
    return _ask_driver("cuDriverGetVersion") is not None


def device_count() -> int:
    return _ask_driver("cuDeviceGetCount") or 0


def driver_major() -> int:
    """The newest major version of CUDA that the driver runs."""
    return (_ask_driver("cuDriverGetVersion") or 0) // 1000


def install_hint(extra: str, major: int) -> str:
    return f'run `pip install ".[{extra}{min(major, 13)}]"` in the cudacnn checkout'


def _open_driver(index: int) -> "Driver":
    try:
        # Importing CuPy creates its cache folder, or fails. We put nothing there, so any will do.
        os.environ["CUPY_CACHE_DIR"] = tempfile.gettempdir()
        from cudacnn.kernels.cuda.runtime.driver import Driver

        return Driver(index)
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"CUDA does not start: {str(error).strip()}\n"
            f"Unless another program holds the GPU, {install_hint('cuda', driver_major())}, after "
            "uninstalling any CuPy for another version of CUDA. Or use --device cpu."
        ) from error


def choose_tier(capability: int, precision: Precision, hopper: bool) -> "Tier":
    if precision == "fp32" or capability < AMPERE:
        return "plain"
    return "wgmma" if hopper and capability == HOPPER else "mma"


def open_cuda(
    index: int, precision: Precision, hopper: bool = False, world: Communicator | None = None
) -> "CudaBackend":
    """`hopper` allows the wgmma kernels. Turing has no bf16, so it always works in fp32."""
    from cudacnn.kernels.cuda.runtime.backend import CudaBackend

    if precision == "fp64":
        raise DeviceError("The CUDA kernels work in bf16 or fp32. For fp64, use --device cpu.")
    if not has_nvidia_driver():
        raise DeviceError("No NVIDIA driver was found. Install one, or use --device cpu.")
    if not 0 <= index < (count := device_count()):
        raise DeviceError(
            f"There is no cuda:{index}: the NVIDIA driver sees {count} GPU(s). "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if driver_major() < 12:
        raise DeviceError("The NVIDIA driver predates CUDA 12. Update it, or use --device cpu.")
    driver = _open_driver(index)
    if driver.card.capability < TURING:
        raise DeviceError(
            f"{driver.card.name} has compute capability {driver.card.capability / 10}, and the "
            f"kernels need {TURING / 10} or later. Use another GPU, or --device cpu."
        )
    return CudaBackend(driver, choose_tier(driver.card.capability, precision, hopper), world)
