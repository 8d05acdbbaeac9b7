"""The `Driver` of a real GPU, and the only module that imports CuPy."""

import contextlib
import ctypes
import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cupy
import numpy as np
from cuda.bindings import driver as cu
from cupy.cuda import Event, Stream, runtime

from cudacnn.kernels.backend import Communicator, DeviceError
from cudacnn.kernels.cuda.runtime import compiler, libcuda
from cudacnn.kernels.cuda.runtime.device import Axes, Card, Enqueue, KernelArgument, Span

Class = TypeVar("Class", bound=type)


@contextlib.contextmanager
def _on_gpu(index: int) -> Iterator[None]:
    """Another thread, or another back end, may have a different GPU current."""
    try:
        runtime.setDevice(index)
        yield
    except RuntimeError as error:  # as CuPy reports CUDA's errors, and its libraries'
        if "out of memory" in str(error):
            raise MemoryError(f"cuda:{index} answered {error}.") from error
        failure = DeviceError(
            f"cuda:{index} failed with {error}. `cudacnn doctor` checks each kernel on this GPU, "
            "and --device cpu does without it."
        )
        # After a fault, every destructor would fail aloud. The traceback keeps them from running.
        _keep_for_ever(failure)
        raise failure from error


def _all_on_its_gpu(driver: Class) -> Class:
    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: "CupyDriver", *arguments: Any) -> Any:
            with _on_gpu(self.index):
                return method(self, *arguments)

        return call

    for name, method in vars(driver).items():
        if not name.startswith("_"):
            setattr(driver, name, guarded(method))
    return driver


@_all_on_its_gpu
class CupyDriver:
    def __init__(self, index: int) -> None:
        runtime.setDevice(index)
        # An earlier back end may still be using memory that it has given back to CuPy's pools.
        runtime.deviceSynchronize()  # a busy GPU fails here
        compiler.nvrtc_version()  # and so does a missing NVRTC

        def attribute(name: str) -> int:
            return runtime.deviceGetAttribute(getattr(runtime, f"cudaDevAttr{name}"), index)

        transfers_per_second = 2 * 1e3 * attribute("MemoryClockRate")  # two a cycle; in kHz
        self.index = index
        self.card = Card(
            runtime.getDeviceProperties(index)["name"].decode(),
            int(cupy.cuda.Device(index).compute_capability),
            attribute("MultiProcessorCount"),
            attribute("MaxSharedMemoryPerBlockOptin"),
            clock_hertz=1e3 * attribute("ClockRate"),
            bytes_per_second=transfers_per_second * attribute("GlobalMemoryBusWidth") / 8,
        )
        self._cubins = tempfile.TemporaryDirectory()
        self._communicator: Any = None

    def free_bytes(self) -> int:
        return runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()

    def allocate(self, size: int) -> Span:
        """From CuPy's pool, whose frees call no CUDA function, so cannot spoil a capture."""
        pointer = cupy.cuda.alloc(max(size, 1))
        return Span(pointer.ptr, size, pointer)

    def pinned(self, size: int) -> np.ndarray:
        """Goes back to a pool as soon as the array is dropped."""
        return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(size, 1)), np.uint8, size)

    def zero(self, span: Span, stream: Stream) -> None:
        runtime.memsetAsync(span.address, 0, span.size, stream.ptr)

    def upload(self, span: Span, pinned: np.ndarray, stream: Stream) -> None:
        kind = runtime.memcpyHostToDevice
        runtime.memcpyAsync(span.address, pinned.ctypes.data, span.size, kind, stream.ptr)

    def download(self, pinned: np.ndarray, span: Span, stream: Stream) -> None:
        kind = runtime.memcpyDeviceToHost
        runtime.memcpyAsync(pinned.ctypes.data, span.address, span.size, kind, stream.ptr)

    def stream(self) -> Stream:
        return Stream(non_blocking=True)

    def record(self, stream: Stream) -> Event:
        return stream.record(Event(block=True, disable_timing=True))

    def wait(self, stream: Stream, event: Event) -> None:
        stream.wait_event(event)

    def is_done(self, event: Event) -> bool:
        return event.done

    def synchronize(self, event: Event) -> None:
        event.synchronize()

    def timestamp(self, stream: Stream) -> Event:
        """In a capture, an event only becomes a node of the graph if it is called external."""
        event, external = Event(), cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        _check(*cu.cuEventRecordWithFlags(event.ptr, stream.ptr, int(external)))
        return event

    def seconds(self, start: Event, end: Event) -> float:
        return cupy.cuda.get_elapsed_time(start, end) / 1e3

    def capture(self, stream: Stream, queue: Callable[[], None]) -> Callable[[], None]:
        """Relaxed mode lets other threads go on waiting for their reads."""
        stream.begin_capture(runtime.streamCaptureModeRelaxed)
        try:
            queue()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it would hide the cause
                stream.end_capture()
            raise
        graph = stream.end_capture()
        return _on_gpu(self.index)(lambda: graph.launch(stream))

    def load(self, variants: Sequence[compiler.Variant]) -> list[cupy.RawModule]:
        """RawModule takes a cubin only by its path, and remembers modules by that path."""
        modules = []
        for code in compiler.in_parallel(
            lambda v: compiler.cubin(v, self.card.capability), variants
        ):
            path = Path(self._cubins.name, f"{hashlib.sha256(code).hexdigest()}.cubin")
            path.write_bytes(code)
            modules.append(cupy.RawModule(path=str(path)))
        return modules

    def kernel(
        self,
        module: cupy.RawModule,
        name: str,
        grid: Axes,
        block: Axes,
        arguments: Sequence[KernelArgument],
        shared_bytes: int,
    ) -> Enqueue:
        kernel: cupy.RawKernel = module.get_function(name)
        if shared_bytes > kernel.max_dynamic_shared_size_bytes:  # 48 KB, unless asked
            kernel.max_dynamic_shared_size_bytes = shared_bytes

        def enqueue(stream: Stream) -> None:
            values = tuple(np.uint64(a.address) if isinstance(a, Span) else a for a in arguments)
            with stream:
                kernel(tuple(grid), tuple(block), values, shared_mem=shared_bytes)

        return enqueue

    def tiled_map(self, span: Span, sizes: Axes, strides: Axes, box: Axes) -> np.ndarray:
        steps = [1] * len(sizes)
        return _encode("Tiled", span, sizes, strides, _ints(box), _ints(steps))

    def window_map(
        self,
        span: Span,
        sizes: Axes,
        strides: Axes,
        lower: Axes,
        upper: Axes,
        steps: Axes,
        pixels: int,
    ) -> np.ndarray:
        walk = _ints(lower), _ints(upper), 64, int(pixels), _ints([1, *steps, 1])
        return _encode("Im2col", span, sizes, strides, *walk)

    def fft(self, shape: tuple[int, ...], planes: Span, spectrum: Span, inverse: bool) -> Enqueue:
        """Each call has its own plan, and so its own work area: two may run at once."""
        try:
            from cupy.cuda import cufft
        except ImportError as error:
            raise _missing("cuFFT", "fft") from error
        axes = (*(length for length in shape[1:-1] if length > 1), shape[-1])
        kind = cufft.CUFFT_C2R if inverse else cufft.CUFFT_R2C
        plan = cufft.PlanNd(axes, None, 1, 0, None, 1, 0, kind, shape[0], "C", -1, None)
        source, result = map(_array, (spectrum, planes) if inverse else (planes, spectrum))

        def enqueue(stream: Stream) -> None:
            with stream:
                plan.fft(source, result, None)  # real transforms take no direction

        return enqueue

    def all_reduce(self, world: Communicator, floats: Span) -> Enqueue:
        from cupy.cuda import nccl

        if not nccl.available:
            raise _missing("NCCL", "nccl")
        if self._communicator is None:
            name = world.broadcast(nccl.get_unique_id() if world.rank == 0 else None)
            self._communicator = nccl.NcclCommunicator(world.size, name, world.rank)
            # Never destroyed: that blocks while a graph still uses it, or if a rank has died.
            _keep_for_ever(self._communicator)
        buffers = floats.address, floats.address, floats.size // 4
        return lambda stream: self._communicator.allReduce(
            *buffers, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr
        )


def _keep_for_ever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _missing(library: str, extra: str) -> DeviceError:
    return DeviceError(f"This run needs {library}: {libcuda.install_hint(extra)}.")


def _check(status: int) -> None:
    if status:
        raise DeviceError(f"The NVIDIA driver answered {cu.CUresult(status).name}.")


def _array(span: Span) -> cupy.ndarray:
    memory = cupy.cuda.UnownedMemory(span.address, span.size, span.owner)
    return cupy.ndarray((span.size,), np.uint8, cupy.cuda.MemoryPointer(memory, 0))


def _ints(values: Axes, kind: type = np.int32) -> Any:
    return np.ctypeslib.as_ctypes(np.array(values, kind))


def _encode(kind: str, span: Span, sizes: Axes, strides: Axes, *shape: Any) -> np.ndarray:
    """Calls the driver itself, as cuda-bindings does not give a map the alignment it needs."""
    raw = np.zeros(256, np.uint8)
    encoded = raw[-raw.ctypes.data % 128 :][:128]
    status = getattr(libcuda.library(), f"cuTensorMapEncode{kind}")(
        ctypes.c_void_p(encoded.ctypes.data),
        int(cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16),
        len(sizes),
        ctypes.c_void_p(span.address),
        _ints(sizes, np.uint64),
        _ints(strides, np.uint64),
        *shape,
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # that is, zeros
    )
    _check(status)
    return encoded.view("V128")  # CuPy passes an array of one element by value
