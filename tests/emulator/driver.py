"""A `Driver` that runs kernels on the CPU, in host memory."""

import contextlib
import math
import time
import weakref
from dataclasses import dataclass

import numpy as np

from cudacnn.kernels.cuda.runtime.device import Card, Driver, Span
from tests.emulator import build, rules
from tests.emulator.streams import Graph, Stream, finish, require

CARD = Card("emulator", 90, 3, 227 * 1024, clock_hertz=1e9, bytes_per_second=1e11)
MEMORY_BYTES = 4 << 30


@dataclass
class TensorMap:
    span: Span
    words: np.ndarray  # the `Map` of instructions.hpp


def _bytes(span):
    return rules.array_at(span.address, span.size)


class EmulatedDriver(Driver):
    def __init__(self, index, card=CARD, reverse=False):
        self.index, self.card, self.reverse = index, card, reverse
        self.cuda_major = 13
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

    def graph(self, stream, kernels, nodes):
        graph = Graph(stream)
        added = [enqueue(stream) for enqueue in kernels]
        graph.close()
        for each, node in zip(added, nodes, strict=True):
            each.needs = [added[need] for need in node.needs]
        graph.sort()
        return lambda: stream.add("graph", graph.run)

    def nvtx_range(self, name):
        return contextlib.nullcontext()

    def load(self, variant):
        self._outside_capture("loading code")
        return build.kernel_library(variant)

    def kernel(self, module, name, grid, block, arguments, shared_bytes):
        self._outside_capture("preparing a kernel")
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
        dimensions = rules.launch_dimensions(grid, block, values)

        def work():
            return rules.run_kernel(
                module, name, dimensions, shared_bytes, self.card, values, spans,
                self.reverse, self.bank_conflicts,
            )  # fmt: skip

        return lambda stream: stream.add(name, work)

    def tiled_map(self, span, sizes, strides, box):
        return TensorMap(span, rules.encode_tiled(span, sizes, strides, box))

    def window_map(self, span, sizes, strides, lower, upper, steps, pixels):
        words = rules.encode_im2col(span, sizes, strides, lower, upper, steps, 64, pixels)
        return TensorMap(span, words)

    def fft(self, shape, planes, spectrum, inverse):
        self._outside_capture("planning a transform")
        require(planes.size == 4 * math.prod(shape), "the planes do not have this shape")
        frequencies = math.prod(shape[:-1]) * (shape[-1] // 2 + 1)
        require(spectrum.size == 8 * frequencies, "the spectrum does not have this shape")

        def work():
            rules.run_fft(shape, planes.address, spectrum.address, inverse)
            return ([], [planes, spectrum]) if inverse else ([planes], [spectrum])

        return lambda stream: stream.add("cuFFT", work)

    def all_reduce(self, world, floats):
        self._outside_capture("creating a communicator")
        self._communicates = True

        def work():
            world.sum_in_place(_bytes(floats).view(np.float32))
            return [], [floats, order]

        order = Span(0, 1, None)  # all collectives write it, so any two out of order are a race
        return lambda stream: stream.add("NCCL", work)
