"""The `Driver` of a real GPU, and the only module that imports CuPy."""

import contextlib
import ctypes
import functools
import gc
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

import cupy
import numpy as np
from cuda.bindings import driver as cu
from cupy.cuda import Event, Stream, nvtx, runtime
from cupy.cuda.function import Module

from cudacnn.kernels import stopping
from cudacnn.kernels.backend import Communicator, DeviceError
from cudacnn.kernels.cuda.runtime import compiler, graphs, libcuda, sass, tensor_maps
from cudacnn.kernels.cuda.runtime.device import Axes, Card, Enqueue, KernelArgument, Span
from cudacnn.kernels.cuda.runtime.schedule import Node

Class = TypeVar("Class", bound=type)
LONGEST_POLL_SECONDS = 0.001
NOT_READY = 600  # cudaErrorNotReady


def _leak(value: object) -> None:
    """Keeps an object's destructor from ever running, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


# Freeing memory or unloading a module waits for the GPU, so after a hung kernel the process would
# never exit. The driver reclaims all of them when it does.
_modules: dict[tuple[int, bytes], Module] = {}  # by GPU and cubin
_cubins: dict[Module, bytes] = {}
_modules_lock = threading.Lock()
_leak((_modules, cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()))


@contextlib.contextmanager
def _on_gpu(index: int) -> Iterator[None]:
    """Makes this GPU current on the calling thread, and translates CUDA's errors into ours."""
    try:
        runtime.setDevice(index)
        yield
    except RuntimeError as error:  # as CuPy reports CUDA's errors, and its libraries'
        if re.search("out of memory|OUT_OF_MEMORY", str(error)):
            raise MemoryError(f"cuda:{index} answered {error}.") from error
        failure = DeviceError(
            f"cuda:{index} failed with {error}. `cudacnn doctor` checks each kernel on this GPU, "
            "and --device cpu does without it."
        )
        # After a fault, every CuPy destructor would print an error. Leaking the traceback keeps
        # their objects alive.
        _leak(failure)
        raise failure from error


def _methods_on_own_gpu(driver: Class) -> Class:
    """Runs each public method under `_on_gpu`."""

    def guarded(method: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(method)
        def call(self: "CupyDriver", *arguments: object) -> object:
            with _on_gpu(self.index):
                return method(self, *arguments)

        return call

    for name, method in vars(driver).items():
        if not name.startswith("_"):
            setattr(driver, name, guarded(method))
    return driver


@_methods_on_own_gpu
class CupyDriver:
    def __init__(self, index: int) -> None:
        runtime.setDevice(index)
        # An earlier back end may still be using memory that it has given back to CuPy's pools.
        runtime.deviceSynchronize()  # a busy GPU fails here

        def attribute(name: str) -> int:
            return runtime.deviceGetAttribute(getattr(runtime, f"cudaDevAttr{name}"), index)

        transfers_per_second = 2 * 1e3 * attribute("MemoryClockRate")  # double data rate; in kHz
        self.index, self.cuda_major = index, libcuda.driver_major()
        self.card = Card(
            runtime.getDeviceProperties(index)["name"].decode(),
            int(cupy.cuda.Device(index).compute_capability),
            attribute("MultiProcessorCount"),
            attribute("MaxSharedMemoryPerBlockOptin"),
            clock_hertz=1e3 * attribute("ClockRate"),
            bytes_per_second=transfers_per_second * attribute("GlobalMemoryBusWidth") / 8,
        )
        self._communicator: cupy.cuda.nccl.NcclCommunicator = None
        self._cubins_and_names: WeakKeyDictionary[Enqueue, tuple[bytes, str]] = WeakKeyDictionary()

    def free_bytes(self) -> int:
        pool = cupy.get_default_memory_pool()
        if pool.used_bytes():
            gc.collect()  # reference cycles may still hold the memory of a finished run
        pool.free_all_blocks()  # or small allocations would split the large blocks
        return runtime.memGetInfo()[0] + pool.free_bytes()

    def allocate(self, size: int) -> Span:
        """From CuPy's pool: a free calls no CUDA function, so it cannot break a capture."""
        pointer = cupy.cuda.alloc(max(size, 1))
        return Span(pointer.ptr, size, pointer)

    def pinned(self, size: int) -> np.ndarray:
        """CuPy's pool reuses the memory as soon as the array is dropped."""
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
        return stream.record(Event(disable_timing=True))

    def wait(self, stream: Stream, event: Event) -> None:
        stream.wait_event(event)

    def is_done(self, event: Event) -> bool:
        return _is_done(event)

    def synchronize(self, event: Event) -> None:
        """Polls, because Python cannot run a signal handler during cudaEventSynchronize."""
        started = time.monotonic()
        while not _is_done(event):
            if stopping.is_overdue(started):
                raise DeviceError(
                    f"cuda:{self.index} was still busy {stopping.GRACE_SECONDS} s after the signal "
                    "to stop, so the run ends without saving again. A kernel has probably hung: "
                    "`cudacnn doctor` checks each one on this GPU."
                )
            time.sleep(min((time.monotonic() - started) / 16, LONGEST_POLL_SECONDS))

    def timestamp(self, stream: Stream) -> Event:
        """A captured event becomes a node of the graph only with the external flag."""
        event, external = Event(), cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        libcuda.check(*cu.cuEventRecordWithFlags(event.ptr, stream.ptr, int(external)))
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

    def graph(
        self, stream: Stream, kernels: Sequence[Enqueue], nodes: Sequence[Node]
    ) -> Callable[[], None]:
        def queue() -> None:
            for enqueue in kernels:
                enqueue(stream)

        waits_first = [sass.waits_first(*self._cubins_and_names[each]) for each in kernels]
        return _on_gpu(self.index)(graphs.Graph(stream.ptr, queue, nodes, waits_first).launch)

    def nvtx_range(self, name: str) -> contextlib.AbstractContextManager[None]:
        return _nvtx_range(name)

    def load(self, variant: compiler.Variant) -> Module:
        cubin = compiler.cubin(variant, self.card.capability)
        with _modules_lock:
            if (self.index, cubin) not in _modules:
                module = Module()
                module.load(cubin)
                _modules[self.index, cubin], _cubins[module] = module, cubin
            return _modules[self.index, cubin]

    def kernel(
        self,
        module: Module,
        name: str,
        grid: Axes,
        block: Axes,
        arguments: Sequence[KernelArgument],
        shared_bytes: int,
    ) -> Enqueue:
        function, api = module.get_function(name), cupy.cuda.driver
        limit = api.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if shared_bytes > api.funcGetAttribute(limit, function.ptr):  # 48 KB without opting in
            api.funcSetAttribute(function.ptr, limit, shared_bytes)

        def enqueue(stream: Stream) -> None:
            values = tuple(np.uint64(a.address) if isinstance(a, Span) else a for a in arguments)
            function(tuple(grid), tuple(block), values, shared_mem=shared_bytes, stream=stream)

        self._cubins_and_names[enqueue] = _cubins[module], name
        return enqueue

    def tiled_map(self, span: Span, sizes: Axes, strides: Axes, box: Axes) -> np.ndarray:
        return tensor_maps.tiled(span, sizes, strides, box)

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
        return tensor_maps.im2col(span, sizes, strides, lower, upper, steps, pixels)

    def fft(self, shape: tuple[int, ...], planes: Span, spectrum: Span, inverse: bool) -> Enqueue:
        """Each call gets its own plan and work area, because two may run at once."""
        try:
            from cupy.cuda import cufft
        except ImportError as error:
            raise _missing("cuFFT", "fft") from error
        axes = (*(length for length in shape[1:-1] if length > 1), shape[-1])
        real, complex_ = np.dtype(np.float32), np.dtype(np.complex64)
        source_type, result_type = (complex_, real) if inverse else (real, complex_)
        dense = None, 1, 0  # cuFFT's embed, stride and distance
        plan = cufft.XtPlanNd(
            axes, *dense, source_type, *dense, result_type, shape[0], complex_,
            order="C", last_axis=-1, last_size=None,
        )  # fmt: skip
        direction = cufft.CUFFT_INVERSE if inverse else cufft.CUFFT_FORWARD
        source, result = map(_array, (spectrum, planes) if inverse else (planes, spectrum))

        def enqueue(stream: Stream) -> None:
            with stream:
                plan.fft(source, result, direction)

        return enqueue

    def all_reduce(self, world: Communicator, floats: Span) -> Enqueue:
        from cupy.cuda import nccl

        if not nccl.available:
            raise _missing("NCCL", "nccl")
        if self._communicator is None:
            name = world.broadcast(nccl.get_unique_id() if world.rank == 0 else None)
            self._communicator = nccl.NcclCommunicator(world.size, name, world.rank)
            # Never destroyed: that blocks while a graph still uses it, or if a rank has died.
            _leak(self._communicator)
        buffers = floats.address, floats.address, floats.size // 4

        def enqueue(stream: Stream) -> None:
            self._communicator.allReduce(*buffers, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)

        return enqueue


def _is_done(event: Event) -> bool:
    """CuPy's `event.done` would report a faulted GPU as one that is still working."""
    if (status := runtime.eventQuery(event.ptr)) not in (0, NOT_READY):
        raise runtime.CUDARuntimeError(status)
    return not status


def _missing(library: str, extra: str) -> DeviceError:
    return DeviceError(f"This run needs {library}: {libcuda.install_hint(extra)}.")


@contextlib.contextmanager
def _nvtx_range(name: str) -> Iterator[None]:
    nvtx.RangePush(name)
    try:
        yield
    finally:
        nvtx.RangePop()


def _array(span: Span) -> cupy.ndarray:
    memory = cupy.cuda.UnownedMemory(span.address, span.size, span.owner)
    return cupy.ndarray((span.size,), np.uint8, cupy.cuda.MemoryPointer(memory, 0))
