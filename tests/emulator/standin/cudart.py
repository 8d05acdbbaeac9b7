"""The functions of the CUDA runtime API that CuPy calls for us, under their C names."""

import ctypes
import struct
import time
from ctypes import c_int
from dataclasses import dataclass

from tests.emulator.standin import gpu as status
from tests.emulator.standin.gpu import check, store
from tests.emulator.streams import Graph, Node, Stream, finish

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
DISABLE_TIMING = 2
DEVICE_PROPERTIES_BYTES = 700  # the part of cudaDeviceProp that every version has


@dataclass
class Event:
    flags: int
    node: Node | None = None
    seconds: float | None = None

    def stamp(self):
        self.seconds = time.perf_counter()


class Cudart:
    def __init__(self, gpu, on_open):
        self._gpu, self._on_open, self._current = gpu, on_open, 0
        self._queued_at_last_poll = None

    def cudaGetLastError(self):
        pass

    def cudaDriverGetVersion(self, out):
        store(out, self._gpu.settings.cuda, c_int)

    def cudaRuntimeGetVersion(self, out):
        store(out, self._gpu.settings.cuda, c_int)

    def cudaGetDeviceCount(self, out):
        store(out, self._gpu.settings.gpus, c_int)

    def cudaSetDevice(self, index: c_int):
        check(0 <= index < self._gpu.settings.gpus, status.INVALID_DEVICE)
        self._on_open()
        self._current = index

    def cudaGetDevice(self, out):
        store(out, self._current, c_int)

    def cudaDeviceSynchronize(self):
        self._gpu.synchronize()

    def cudaDeviceGetAttribute(self, out, attribute: c_int):
        card, bus_bits = self._gpu.card, 256
        answers = {
            13: card.clock_hertz / 1e3,  # cudaDevAttrClockRate
            16: card.multiprocessors,  # cudaDevAttrMultiProcessorCount
            36: card.bytes_per_second / (2e3 * bus_bits / 8),  # cudaDevAttrMemoryClockRate
            37: bus_bits,  # cudaDevAttrGlobalMemoryBusWidth
            75: card.capability // 10,  # cudaDevAttrComputeCapabilityMajor
            76: card.capability % 10,  # cudaDevAttrComputeCapabilityMinor
            97: card.shared_bytes,  # cudaDevAttrMaxSharedMemoryPerBlockOptin
        }
        store(out, round(answers.get(attribute, 0)), c_int)

    def cudaGetDeviceProperties(self, out):
        name = f"stand-in {self._gpu.card.name}".encode()
        ctypes.memmove(out, name.ljust(DEVICE_PROPERTIES_BYTES, b"\0"), DEVICE_PROPERTIES_BYTES)

    def cudaMemGetInfo(self, free, total):
        store(free, self._gpu.total_bytes - self._gpu.device.used)
        store(total, self._gpu.total_bytes)

    def cudaMalloc(self, out, size):
        check(self._gpu.device.used + size <= self._gpu.total_bytes, status.OUT_OF_MEMORY)
        store(out, self._gpu.device.allocate(size))

    def cudaHostAlloc(self, out, size):
        store(out, self._gpu.pinned.allocate(size))

    def cudaFree(self, address):
        self._free(self._gpu.device, address)

    def cudaFreeHost(self, address):
        self._free(self._gpu.pinned, address)

    def _free(self, heap, address):
        if address:
            self._gpu.synchronize()
            heap.free(address)

    def cudaPointerGetAttributes(self, out, address):
        kind = 2 if self._gpu.device.find(address) else 0  # cudaMemoryTypeDevice
        ctypes.memmove(out, struct.pack("iiQQ", kind, self._current, address, 0), 24)

    def cudaMemsetAsync(self, address, byte: c_int, size, stream):
        check(not size or self._gpu.device.find(address, size), status.INVALID_VALUE, "bad range")

        def work():
            ctypes.memset(address, byte, size)

        self._gpu[stream].add("memset", None if self._gpu.settings.dry else work)

    def cudaMemcpyAsync(self, to, source, size, kind: c_int, stream):
        gpu = self._gpu
        host, device = {HOST_TO_DEVICE: (source, to), DEVICE_TO_HOST: (to, source)}[kind]
        is_valid = gpu.device.find(device, size) and gpu.pinned.find(host, size)
        reason = "the ranges are not device and pinned memory, in that direction"
        check(not size or is_valid, status.INVALID_VALUE, reason)
        check(not gpu[stream].graph, status.CAPTURE_UNSUPPORTED, "a host copy during a capture")

        def work():
            ctypes.memmove(to, source, size)

        gpu[stream].add("copy", work)

    def cudaStreamCreateWithPriority(self, out):
        self._gpu.streams.append(Stream())  # its work outlives its handle
        self._gpu.create(out, self._gpu.streams[-1])

    def cudaStreamDestroy(self, stream):
        self._gpu.destroy(stream)

    def cudaStreamWaitEvent(self, stream, event):
        self._gpu[stream].add("wait", after=self._gpu[event].node)

    def cudaEventCreateWithFlags(self, out, flags: c_int):
        self._gpu.create(out, Event(flags))

    def cudaEventDestroy(self, event):
        self._gpu.destroy(event)

    def cudaEventRecord(self, event, stream):
        self._gpu[event].node = self._gpu[stream].add("event")

    def cudaEventQuery(self, event):
        """Work runs as late as it can: only when the host polls twice without queueing more."""
        node = self._gpu[event].node
        check(not node.graph, status.CAPTURED_EVENT, "a query of a captured event")
        queued = [stream.tail for stream in self._gpu.streams]
        if queued == self._queued_at_last_poll:
            finish(node)
        self._queued_at_last_poll = queued
        check(node.done, status.NOT_READY)

    def cudaEventSynchronize(self, event):
        finish(self._gpu[event].node)

    def cudaEventElapsedTime(self, out, start, end):
        start, end = self._gpu[start], self._gpu[end]
        is_timed = not (start.flags | end.flags) & DISABLE_TIMING
        check(is_timed, status.INVALID_HANDLE, "an event was created without timing")
        check(start.seconds and end.seconds, status.NOT_READY, "an event has not been timed")
        store(out, 1e3 * (end.seconds - start.seconds), ctypes.c_float)

    def cudaStreamIsCapturing(self, stream, out):
        store(out, bool(stream and self._gpu[stream].graph), c_int)

    def cudaStreamBeginCapture(self, stream):
        check(not self._gpu[stream].graph, status.ILLEGAL_STATE, "it is already capturing")
        Graph(self._gpu[stream], checks_races=False)  # we know allocations here, not tensors

    def cudaStreamEndCapture(self, stream, out):
        graph = self._gpu[stream].graph
        graph.close()
        self._gpu.create(out, graph)

    def cudaGraphInstantiate(self, out, graph):
        self._gpu.create(out, self._gpu[graph])

    def cudaGraphLaunch(self, graph, stream):
        gpu, graph = self._gpu, self._gpu[graph]
        gpu.note_launch(graph.names)
        node = gpu[stream].add("graph", graph.run)
        if gpu.communicates:  # other ranks wait for this one, whether or not its host does
            finish(node)

    def cudaGraphDestroy(self, graph):
        self._gpu.destroy(graph)

    def cudaGraphExecDestroy(self, graph):
        self._gpu.destroy(graph)
