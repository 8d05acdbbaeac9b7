"""A `Driver` that runs kernels on the CPU, in host memory."""

import ctypes
import time
import weakref
from dataclasses import dataclass

import numpy as np

from cudacnn.kernels.cuda.runtime.compiler import in_parallel
from cudacnn.kernels.cuda.runtime.device import Card, Driver, Span
from tests.emulator import build
from tests.emulator.streams import Graph, Stream, finish, require

CARD = Card("emulator", 90, 3, 227 * 1024, clock_hertz=1e9, bytes_per_second=1e11)
MEMORY_BYTES = 4 << 30
READ, WRITTEN = 1, 2


@dataclass
class TensorMap:
    span: Span
    words: np.ndarray  # the `Map` of instructions.hpp


def _bytes(span):
    return np.frombuffer((ctypes.c_char * span.size).from_address(span.address), np.uint8)


class EmulatedDriver(Driver):
    def __init__(self, index, card=CARD, reverse=False):
        self.index, self.card, self.reverse = index, card, reverse
        self.bank_conflicts = None  # set it to a Counter to have them counted, by kernel
        self._capturing = False
        self._allocations = weakref.WeakValueDictionary()
        self._communicates = False

    def _outside_capture(self, what):
        require(not self._capturing, f"{what} during a capture")

    def free_bytes(self):
        return MEMORY_BYTES - sum(raw.size for raw in self._allocations.values())

    def allocate(self, size):
        """Every bit is set, which is NaN in each floating-point type."""
        self._outside_capture("an allocation")
        if size > self.free_bytes():
            raise MemoryError
        raw = np.full(size + 1024, 0xFF, np.uint8)
        self._allocations[id(raw)] = raw
        return Span(raw.ctypes.data + 256 + -raw.ctypes.data % 256, size, raw)

    def pinned(self, size):
        self._outside_capture("an allocation")
        return np.full(size, 0xFF, np.uint8)

    def zero(self, span, stream):
        stream.add("zero", lambda: _bytes(span).fill(0))

    def upload(self, span, pinned, stream):
        self._copy(pinned, stream, lambda host: np.copyto(_bytes(span), host))

    def download(self, pinned, span, stream):
        self._copy(pinned, stream, lambda host: np.copyto(host, _bytes(span)))

    def _copy(self, pinned, stream, copy):
        self._outside_capture("a host copy")
        host = weakref.ref(pinned)

        def work():
            require(host() is not None, "a pinned buffer was released before its copy")
            copy(host())

        stream.add("copy", work)

    def stream(self):
        return Stream()

    def record(self, stream):
        return stream.add("event")

    def wait(self, stream, event):
        stream.add("wait", after=event)

    def is_done(self, event):
        return event.done

    def synchronize(self, event):
        finish(event)

    def timestamp(self, stream):
        require(stream.graph, "a timestamp outside a capture")
        times = []
        stream.add("timestamp", lambda: times.append(time.perf_counter()))
        return times

    def seconds(self, start, end):
        return end[-1] - start[-1]

    def capture(self, stream, queue):
        graph, self._capturing = Graph(stream), True
        try:
            queue()
        finally:
            self._capturing = False
            graph.close()

        def replay():
            node = stream.add("graph", graph.run)
            if self._communicates:  # other ranks wait for this one, whether or not its host does
                finish(node)

        return replay

    def load(self, variants):
        self._outside_capture("loading code")
        build.runtime()
        return in_parallel(build.kernel_library, variants)

    def kernel(self, module, name, grid, block, arguments, shared_bytes):
        self._outside_capture("preparing a kernel")
        entry = getattr(module, f"{name}_entry")
        sizes = np.array([(*grid, 1, 1)[:3], (*block, 1, 1)[:3]])
        limits = [[2**31 - 1, 65535, 65535], [1024, 1024, 64]]
        require(((sizes >= 1) & (sizes <= limits)).all(), f"bad grid {grid} or block {block}")
        values, spans = [], []
        for argument in arguments:
            if isinstance(argument, Span):
                spans.append(argument)
                argument = np.uint64(argument.address)
            elif isinstance(argument, TensorMap):
                spans.append(argument.span)
                argument = argument.words
            require(isinstance(argument, np.generic | np.ndarray), f"{argument!r} has no C type")
            values.append(np.array(argument))
        require(sum(value.nbytes for value in values) <= 4096, "over 4 KB of arguments")

        def work():
            rows = [(v.ctypes.data, v.nbytes, 0) for v in values]
            regions = np.array(rows + [(s.address, s.size, 0) for s in spans], np.uint64)
            conflicts = None if self.bank_conflicts is None else (ctypes.c_uint64 * 1)()
            problem = build.runtime().run_grid(
                entry, sizes.astype(np.uint32).ctypes, shared_bytes, self.card.shared_bytes,
                self.reverse, regions.ctypes, len(values), len(regions), conflicts,
            )  # fmt: skip
            require(not problem, f"{name}: {problem and problem.decode()}")
            if conflicts:
                self.bank_conflicts[name] += conflicts[0]
            uses = list(zip(spans, regions.reshape(-1, 3)[len(values) :, 2].tolist(), strict=True))
            return [[span for span, use in uses if use & kind] for kind in (READ, WRITTEN)]

        return lambda stream: stream.add(name, work)

    def tiled_map(self, span, sizes, strides, box):
        require(all(1 <= n <= 256 for n in box), f"bad box {box}")
        return _tensor_map(span, sizes, strides, box, [0] * 6)

    def window_map(self, span, sizes, strides, lower, upper, steps, pixels):
        require(1 <= pixels <= 1024, f"bad number of pixels {pixels}")
        require(all(1 <= step <= 8 for step in steps), f"bad stride {steps}")
        require(all(-128 <= corner < 128 for corner in (*lower, *upper)), "bad corners")
        require((np.add(sizes[1:3], upper) > lower).all(), "the bounding box is empty")
        return _tensor_map(span, sizes, strides, (64, pixels, 1, 1), [*lower, *upper, *steps])

    def fft(self, shape, planes, spectrum, inverse):
        self._outside_capture("planning a transform")
        real = _bytes(planes).view(np.float32).reshape(shape)
        waves = _bytes(spectrum).view(np.complex64).reshape(*shape[:-1], shape[-1] // 2 + 1)
        axes = range(1, len(shape))

        def forward():
            waves[:] = np.fft.rfftn(real, axes=axes)
            return [planes], [spectrum]

        def backward():
            real[:] = np.fft.irfftn(waves, shape[1:], axes, norm="forward")
            waves[:] = np.nan  # cuFFT may overwrite it
            return [], [planes, spectrum]

        return lambda stream: stream.add("cuFFT", backward if inverse else forward)

    def all_reduce(self, world, floats):
        self._outside_capture("joining a team")
        self._communicates = True

        def work():
            world.sum_in_place(_bytes(floats).view(np.float32))
            return [], [floats, order]

        order = Span(0, 1, None)  # all collectives write it, so any two out of order are a race
        return lambda stream: stream.add("NCCL", work)


def _tensor_map(span, sizes, strides, box, walk):
    require(len(sizes) == len(box) == len(strides) + 1 <= 4, "a tensor map needs 1 to 4 axes")
    require(min(sizes) >= 1, f"bad sizes {sizes}")
    require(span.address % 16 == 0, "a tensor map's data is misaligned")
    require(all(0 <= n < 2**40 and n % 16 == 0 for n in strides), f"bad strides {strides}")
    require(box[0] == 64, "a box's rows must fill the 128-byte swizzle")
    reach = 2 * sizes[0] + sum((n - 1) * step for n, step in zip(sizes[1:], strides, strict=True))
    require(reach <= span.size, "a tensor map reaches past its tensor")
    ones = [1] * (4 - len(sizes))
    words = np.array([span.address, len(sizes), *sizes, *ones, *strides, *ones, *box, *ones])
    return TensorMap(span, np.append(words, np.array(walk, np.int32).view(np.int64)))
