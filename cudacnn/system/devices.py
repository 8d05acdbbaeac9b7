"""Turns `--device` into a back end."""

import re
from typing import TYPE_CHECKING, Protocol, cast

from cudacnn.errors import InputError
from cudacnn.kernels import cuda
from cudacnn.kernels.backend import Backend, PrecisionChoice
from cudacnn.kernels.cuda.runtime import libcuda, opening
from cudacnn.system.process_group import SINGLE_PROCESS, ProcessGroup

if TYPE_CHECKING:
    from cudacnn.kernels.cpu import CpuBackend

USABLE = 0.9  # of a device's free memory
NAME = re.compile(r"auto|cpu|cuda(?::(\d{1,4}))?")


class DeviceOptions(Protocol):
    """The keys of a config's `train` section that choose kernels."""

    @property
    def precision(self) -> PrecisionChoice: ...

    @property
    def hopper(self) -> bool: ...


def open_device(name: str, options: DeviceOptions, world: ProcessGroup = SINGLE_PROCESS) -> Backend:
    """Opens a back end. `auto` takes any GPU, and a broken CUDA install is then an error."""
    if not (found := NAME.fullmatch(name)):
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not `{name}`")
    if name == "cpu" or (name == "auto" and not cuda.device_count()):
        from cudacnn.kernels.cpu import CpuBackend  # slow to import

        return CpuBackend(options.precision, world)
    index = int(found[1]) if found[1] else world.local_rank % max(cuda.device_count(), 1)
    backend = cuda.open_cuda(index, options.precision, options.hopper, world)
    if world.size > 1:
        _require_own_gpus(world.all_gather(libcuda.device_uuid(index)))
    return backend


def has_int16_gradients(backend: Backend) -> bool:
    return backend.is_cpu and cast("CpuBackend", backend).target.int16_gradients


def describe_for_training(backend: Backend) -> str:
    """Its description, which on a CPU does not otherwise say how gradients are computed."""
    rounds = has_int16_gradients(backend)
    return backend.description + (", with large gradients in int16" if rounds else "")


def start_device(name: str) -> None:
    """Begins the slow part of `open_device` for a single rank, and leaves any error to that."""
    if name != "cpu" and (found := NAME.fullmatch(name)):
        opening.start_cuda(int(found[1] or 0))


def in_fp32(gpu: Backend) -> Backend:
    """A second back end on the same GPU."""
    from cudacnn.kernels.cuda.runtime.backend import CudaBackend

    assert isinstance(gpu, CudaBackend)
    return CudaBackend(gpu.driver, "plain")


def _require_own_gpus(uuids: list[bytes]) -> None:
    """Refuses ranks that share a GPU, since NCCL cannot sum across them."""
    for rank, uuid in enumerate(uuids):
        if (first := uuids.index(uuid)) != rank:
            raise InputError(
                f"ranks {first} and {rank} would share one GPU. Start at most one rank for each "
                "GPU of a machine, and use --device cuda rather than cuda:N"
            )
