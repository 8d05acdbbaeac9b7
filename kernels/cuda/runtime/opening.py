"""Opens a GPU, or explains why it cannot.

Its imports come late, so that `start_cuda` can run before NumPy, let alone CuPy, is imported.
"""

import contextlib
import os
import sys
import tempfile
import threading
from typing import TYPE_CHECKING

from cudacnn.kernels.backend import Communicator, DeviceError, PrecisionChoice
from cudacnn.kernels.cuda.runtime import libcuda

if TYPE_CHECKING:
    from cudacnn.kernels.cuda.launch import Tier
    from cudacnn.kernels.cuda.runtime.backend import CudaBackend
    from cudacnn.kernels.cuda.runtime.device import Driver

TURING, HOPPER = 75, 90
# Installing for CUDA 12 does not replace these builds for CUDA 13, or the reverse. The two CuPys
# overwrite each other's files, and of two NVRTCs the newer is loaded, so all have to go first.
CUDA_BUILDS = "cupy-cuda12x cupy-cuda13x nvidia-cuda-nvrtc-cu12 nvidia-cuda-nvrtc"


class _HiddenModules:
    """Within a `with` block, importing one of `names` fails as if it were not installed."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *error: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in self.names:
            raise ModuleNotFoundError(name=name)


_hidden_from_cupy = _HiddenModules()


def start_cuda(index: int) -> None:
    """Starts the driver and creates a GPU's context on a thread, while Python goes on importing.

    Only for a process that runs nothing but cudacnn, because its CuPy will lack bfloat16 arrays.
    We use none, and CuPy would import ml_dtypes for them, which takes half a second in 0.7.
    """

    def create_context() -> None:
        with contextlib.suppress(DeviceError, OSError):  # `open_cuda` will meet it, and explain
            libcuda.create_context(index)

    _hidden_from_cupy.names.add("ml_dtypes")
    # Not a daemon: a process that exits while the driver is starting may crash.
    threading.Thread(target=create_context).start()


def _reinstall_hint() -> str:
    return f"run `pip uninstall {CUDA_BUILDS}`, then {libcuda.install_hint('cuda')}"


def _open_driver(index: int) -> "Driver":
    from cudacnn.kernels.cuda.runtime import compiler

    try:
        nvrtc_major, _ = compiler.nvrtc_version()
        # Importing CuPy creates its cache folder, or fails. We do not use it, so any will do.
        os.environ["CUPY_CACHE_DIR"] = tempfile.gettempdir()
        with _hidden_from_cupy:
            from cudacnn.kernels.cuda.runtime.driver import CupyDriver

        driver = CupyDriver(index)
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"CUDA does not start: {str(error).strip()}\n"
            f"Unless another program holds the GPU, {_reinstall_hint()}. Or use --device cpu."
        ) from error
    if nvrtc_major > (driver_major := libcuda.driver_major()):
        raise DeviceError(
            f"NVRTC {nvrtc_major} is installed, and a CUDA {driver_major} driver cannot load its "
            f"kernels. Update the driver, or {_reinstall_hint()}."
        )
    return driver


def choose_tier(capability: int, precision: PrecisionChoice, hopper: bool) -> "Tier":
    """Turing has no bf16. Where that is asked for by name, fp32 gives its range, as fp16 cannot."""
    from cudacnn.kernels.cuda.launch import AMPERE

    if precision == "fp16" or (precision == "auto" and capability < AMPERE):
        return "mma-fp16"
    if precision == "fp32" or capability < AMPERE:
        return "plain"
    return "wgmma" if hopper and capability == HOPPER else "mma"


def open_cuda(
    index: int, precision: PrecisionChoice, hopper: bool = False, world: Communicator | None = None
) -> "CudaBackend":
    """`hopper` allows the wgmma kernels."""
    from cudacnn.kernels.cuda.runtime.backend import CudaBackend

    if precision == "fp64":
        raise DeviceError("The CUDA kernels work in bf16, fp16 or fp32. For fp64, use the CPU.")
    if not libcuda.has_nvidia_driver():
        raise DeviceError("No NVIDIA driver was found. Install one, or use --device cpu.")
    if not 0 <= index < (count := libcuda.device_count()):
        raise DeviceError(
            f"There is no cuda:{index}: the NVIDIA driver sees {count} GPU(s). "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    if libcuda.driver_major() < 12:
        raise DeviceError("The NVIDIA driver predates CUDA 12. Update it, or use --device cpu.")
    driver = _open_driver(index)
    if driver.card.capability < TURING:
        raise DeviceError(
            f"{driver.card.name} has compute capability {driver.card.capability / 10}, and the "
            f"kernels need {TURING / 10} or later. Use another GPU, or --device cpu."
        )
    return CudaBackend(driver, choose_tier(driver.card.capability, precision, hopper), world)
