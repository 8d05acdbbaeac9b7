"""Allocates persistent tensors on the device, and copies arrays to and from them."""

import math
from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from cudacnn.kernels.backend import TooLarge
from cudacnn.kernels.copying import copy_into
from cudacnn.kernels.cuda.launch import GpuTarget, arena_offsets, stored_shape
from cudacnn.kernels.cuda.runtime import bf16
from cudacnn.kernels.cuda.runtime.device import Driver, Event, Span, Stream
from cudacnn.kernels.tensor import Arena, ArenaPart, Real, Tensor

PIECE_BYTES = 8 << 20  # pinning memory is slow, so a large upload reuses a few small buffers
PINNED_BYTES = 256 << 20  # with more than this in flight, the host waits for the device


def allocation_bytes(allocation: Tensor | Arena, target: GpuTarget) -> int:
    if isinstance(allocation, Tensor):
        return target.bytes(allocation)
    parts = allocation.parts
    return arena_offsets(allocation)[-1] * target.itemsize(parts[0]) if parts else 0


def corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The slices that select an array of this shape from its padded form."""
    return tuple(slice(length) for length in shape)


class Memory:
    """Copies go through pinned buffers, so that the host need not wait for them."""

    def __init__(self, driver: Driver, target: GpuTarget, stream: Stream) -> None:
        self._driver, self._target = driver, target
        self._stream, self._copy_stream = stream, driver.stream()
        self._spans: WeakKeyDictionary[Tensor | Arena, Span] = WeakKeyDictionary()
        self._initialised: WeakKeyDictionary[Tensor, Event] = WeakKeyDictionary()
        self._host_arrays: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()  # by id
        self._in_flight: deque[tuple[Event, np.ndarray]] = deque()
        self._in_flight_bytes = 0

    def holds(self, allocation: Tensor | Arena) -> bool:
        return allocation in self._spans

    def allocate(self, size: int, purpose: str) -> Span:
        try:
            return self._driver.allocate(size)
        except MemoryError as error:
            raise TooLarge(
                f"The GPU has {self._driver.free_bytes() / 2**30:.1f} GiB free, too little for "
                f"{purpose} ({size / 2**30:.1f} GiB). Use a smaller batch, image or network, "
                "or stop other programs that use the GPU."
            ) from error

    def span(self, persistent: Tensor | Arena) -> Span:
        """Allocates and initialises on first use."""
        if isinstance(persistent, ArenaPart):
            part = self.span(persistent.parts[0])
            return Span(part.address, allocation_bytes(persistent, self._target), part.owner)
        if persistent not in self._spans:
            in_arena = isinstance(persistent, Tensor) and persistent.arena
            self._create(in_arena or persistent)
        return self._spans[persistent]

    def _create(self, allocation: Tensor | Arena) -> None:
        parts = allocation.parts if isinstance(allocation, Arena) else (allocation,)
        if not all(part.persistent for part in parts):
            raise ValueError(f"{parts[0].name} is scratch: only its program can reach it")
        purpose = parts[0].name if parts else "an empty arena"
        self._spans[allocation] = span = self.allocate(
            allocation_bytes(allocation, self._target), purpose
        )
        self._driver.zero(span, self._stream)
        if isinstance(allocation, Arena):
            for part, offset in zip(parts, arena_offsets(allocation), strict=False):
                itemsize = self._target.itemsize(part)
                self._spans[part] = span.part(offset * itemsize, self._target.bytes(part))
        for part in parts:
            if part.initial is not None:
                self.write(part, part.initial, 0)
        self._initialised.update(dict.fromkeys(parts, self._driver.record(self._stream)))

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if (size := math.prod(shape) * dtype.itemsize) > PINNED_BYTES // 2:
            return np.empty(shape, dtype)  # a caller holds several, and pinned memory is scarce
        pinned = self._driver.pinned(size)
        self._host_arrays[id(pinned)] = pinned  # which is the `base` of every view
        return pinned.view(dtype).reshape(shape)

    def write(self, tensor: Tensor, array: np.ndarray, first_row: int) -> None:
        self._upload(tensor, array, first_row, self._stream)

    def write_ahead(self, tensor: Tensor, array: np.ndarray, first_row: int) -> None:
        self.span(tensor)
        self._driver.wait(self._copy_stream, self._initialised[tensor])
        self._upload(tensor, array, first_row, self._copy_stream)
        self._driver.wait(self._stream, self._driver.record(self._copy_stream))

    def _upload(self, tensor: Tensor, array: np.ndarray, first_row: int, stream: Stream) -> None:
        array = np.atleast_1d(array)
        if array.shape[1:] != tensor.shape[1:] or first_row + len(array) > _rows(tensor):
            raise ValueError(f"{array.shape} from row {first_row} does not fit {tensor}")
        span, storage = self.span(tensor), self._target.storage(tensor)
        row_bytes = math.prod(stored_shape(tensor)[1:]) * storage.itemsize
        step = max(1, PIECE_BYTES // max(1, row_bytes))
        if id(array.base) in self._host_arrays:
            step = max(1, len(array))
        for row in range(0, len(array) if row_bytes else 0, step):
            pinned = self._pinned(tensor, array[row : row + step])
            destination = span.part((first_row + row) * row_bytes, pinned.size)
            self._driver.upload(destination, pinned, stream)
            self._hold(pinned, stream)

    def _pinned(self, tensor: Tensor, rows: np.ndarray) -> np.ndarray:
        """The bytes of some rows, as the device holds them."""
        row_shape, storage = stored_shape(tensor)[1:], self._target.storage(tensor)
        if self._target.is_bf16(tensor):
            rows = bf16.encode(rows)
        is_as_stored = (rows.dtype, rows.shape[1:]) == (storage, row_shape)
        if is_as_stored and rows.flags.c_contiguous:
            raw = rows.reshape(-1).view(np.uint8)  # NumPy copies records field by field
            if id(raw.base) in self._host_arrays:
                return raw
            copy_into(pinned := self._driver.pinned(raw.size), raw)
            return pinned
        pinned = self._driver.pinned(len(rows) * math.prod(row_shape) * storage.itemsize)
        if row_shape != tensor.shape[1:]:
            pinned.fill(0)
        copy_into(pinned.view(storage).reshape(len(rows), *row_shape)[corner(rows.shape)], rows)
        return pinned

    def read(self, tensor: Tensor, rows: slice) -> Callable[[], np.ndarray]:
        wanted = range(_rows(tensor))[rows]
        first, last = (
            (min(wanted[0], wanted[-1]), max(wanted[0], wanted[-1])) if wanted else (0, -1)
        )
        stored = self.read_stored(tensor, first, last + 1 - first)

        def result() -> np.ndarray:
            values = stored()[(slice(None, None, wanted.step), *corner(tensor.shape[1:]))]
            if self._target.is_bf16(tensor):
                values = bf16.decode(values)
            else:
                values = values.astype(
                    np.float32 if isinstance(tensor.dtype, Real) else tensor.dtype
                )
            return values if tensor.shape else values.reshape(())

        return result

    def read_stored(self, tensor: Tensor, first_row: int, count: int) -> Callable[[], np.ndarray]:
        """Rows as the device holds them: padded, and in their storage type."""
        row_shape, storage = stored_shape(tensor)[1:], self._target.storage(tensor)
        row_bytes = math.prod(row_shape) * storage.itemsize
        source = self.span(tensor).part(first_row * row_bytes, count * row_bytes)
        pinned = self._driver.pinned(source.size)
        self._driver.download(pinned, source, self._stream)
        copied = self._hold(pinned, self._stream)

        def result() -> np.ndarray:
            self._driver.synchronize(copied)
            return pinned.view(storage).reshape(count, *row_shape)

        return result

    def _hold(self, pinned: np.ndarray, stream: Stream) -> Event:
        """Keeps `pinned` alive until the copy just queued ends, and returns that copy's event."""
        while self._in_flight:
            event, oldest = self._in_flight[0]
            if self._in_flight_bytes > PINNED_BYTES:
                self._driver.synchronize(event)
            elif not self._driver.is_done(event):
                break
            self._in_flight.popleft()
            self._in_flight_bytes -= oldest.size
        copied = self._driver.record(stream)
        self._in_flight.append((copied, pinned))
        self._in_flight_bytes += pinned.size
        return copied


def _rows(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.shape else 1
