"""What the back end needs of a driver, and the plain data that passes between them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NewType, Protocol

import numpy as np
from msgspec import Struct

from cudacnn.kernels.backend import Ceilings, Communicator
from cudacnn.kernels.cuda.launch import GpuTarget, Tier
from cudacnn.kernels.cuda.peaks import peaks
from cudacnn.kernels.cuda.runtime.compiler import Variant
from cudacnn.kernels.cuda.runtime.schedule import Node

# Opaque handles: only the driver that made one looks inside it.
Stream = NewType("Stream", object)
Event = NewType("Event", object)
Module = NewType("Module", object)

Axes = Sequence[int]  # innermost first, as CUDA counts them
Enqueue = Callable[[Stream], object]  # queues one prepared call on a stream


class Card(Struct, frozen=True):
    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    clock_hertz: float
    bytes_per_second: float

    def target(self, tier: Tier) -> GpuTarget:
        return GpuTarget(self.capability, self.multiprocessors, self.shared_bytes, tier)

    def ceilings(self, tier: Tier) -> Ceilings:
        """Data-sheet peaks, at the boost clock."""
        rates = peaks(self.capability)
        tensor_cores = rates.tensor_cores // (2 if "GeForce" in self.name else 1)
        flops = rates.fp32 if tier == "plain" else tensor_cores
        return Ceilings(self.bytes_per_second, flops * self.multiprocessors * self.clock_hertz)


@dataclass(frozen=True)
class Span:
    """A range of device memory, which stays allocated for as long as `owner` lives."""

    address: int
    size: int
    owner: object = field(compare=False, repr=False)

    def part(self, offset: int, size: int) -> "Span":
        if not 0 <= offset <= offset + size <= self.size:
            raise IndexError(f"bytes {offset} to {offset + size} are not among {self.size}")
        return Span(self.address + offset, size, self.owner)


KernelArgument = Span | np.generic | np.ndarray  # a pointer, a scalar or a tensor map


class Driver(Protocol):
    """One GPU. driver.py implements this over CuPy, and tests/emulator on the CPU.

    Methods that return an `Enqueue` do the set-up that stream capture forbids, and leave only the
    launch. A lack of memory raises MemoryError, and any other failure DeviceError.
    """

    index: int
    card: Card
    cuda_major: int  # the newest version of CUDA that it runs

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> Span: ...

    def pinned(self, size: int) -> np.ndarray:
        """Page-locked host bytes. Keep the array alive until every copy of it has finished."""

    def zero(self, span: Span, stream: Stream) -> None: ...

    def upload(self, span: Span, pinned: np.ndarray, stream: Stream) -> None: ...

    def download(self, pinned: np.ndarray, span: Span, stream: Stream) -> None: ...

    def stream(self) -> Stream: ...

    def record(self, stream: Stream) -> Event: ...

    def wait(self, stream: Stream, event: Event) -> None:
        """Makes the stream, not the host, wait."""

    def is_done(self, event: Event) -> bool: ...

    def synchronize(self, event: Event) -> None:
        """Makes the host wait, without keeping Python's signal handlers from running."""

    def timestamp(self, stream: Stream) -> Event:
        """During a capture, adds a timing event to the graph."""

    def seconds(self, start: Event, end: Event) -> float: ...

    def capture(self, stream: Stream, queue: Callable[[], None]) -> Callable[[], None]:
        """Captures what `queue` queues as a CUDA graph, and returns a function that launches it."""

    def graph(
        self, stream: Stream, kernels: Sequence[Enqueue], nodes: Sequence[Node]
    ) -> Callable[[], None]:
        """Like `capture`, for two or more kernels, with priorities and programmatic edges."""

    def nvtx_range(self, name: str) -> AbstractContextManager[None]:
        """Names the launches made inside it, for Nsight."""

    def load(self, variant: Variant) -> Module:
        """Compiles it if need be. Several threads may call this at once."""

    def kernel(
        self,
        module: Module,
        name: str,
        grid: Axes,
        block: Axes,
        arguments: Sequence[KernelArgument],
        shared_bytes: int,
    ) -> Enqueue: ...

    def tiled_map(self, span: Span, sizes: Axes, strides: Axes, box: Axes) -> np.ndarray:
        """A TMA tensor map, as a kernel argument."""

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
        """A TMA tensor map in im2col mode."""

    def fft(
        self, shape: tuple[int, ...], planes: Span, spectrum: Span, inverse: bool
    ) -> Enqueue: ...

    def all_reduce(self, world: Communicator, floats: Span) -> Enqueue: ...
