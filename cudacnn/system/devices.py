"""Turns `--device` into a back end."""

import re
from typing import Protocol

from cudacnn.errors import InputError
from cudacnn.kernels import cuda
from cudacnn.kernels.backend import Backend, Precision
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.system.distributed import SINGLE_PROCESS, ProcessGroup

USABLE = 0.9  # of a device's free memory


class DeviceOptions(Protocol):
    """The keys of a config's `train` section that choose kernels."""

    @property
    def precision(self) -> Precision: ...

    @property
    def hopper(self) -> bool: ...


def open_device(name: str, options: DeviceOptions, world: ProcessGroup = SINGLE_PROCESS) -> Backend:
    """Where there is a GPU, `auto` means it: a broken CuPy is an error, not a day on the CPU."""
    if not (found := re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", name)):
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not `{name}`")
    if name == "cpu" or (name == "auto" and not cuda.device_count()):
        return CpuBackend("fp32", world)
    index = int(found[1]) if found[1] else world.local_rank % max(cuda.device_count(), 1)
    return cuda.open_cuda(index, options.precision, options.hopper, world)
