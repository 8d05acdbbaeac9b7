"""The state that the stand-in libraries share: handles, memory, streams and faults."""

import ctypes
import functools
import itertools
import mmap
from collections import Counter

import numpy as np

from tests.emulator.streams import finish

# The statuses that the runtime and driver APIs have in common.
INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_DEVICE, INVALID_IMAGE = 1, 2, 100, 101, 200
INVALID_HANDLE, ILLEGAL_STATE, NOT_FOUND, NOT_READY = 400, 401, 500, 600
ILLEGAL_ADDRESS, CAPTURE_UNSUPPORTED, CAPTURED_EVENT, UNKNOWN = 700, 900, 907, 999
MAP_NORESERVE = 0x4000


class Status(Exception):
    """Ends a C call with a status other than success. A reason is printed for the reader."""

    def __init__(self, code, reason=""):
        self.code, self.reason = code, reason


def check(condition, code, reason=""):
    if not condition:
        raise Status(code, reason)


def store(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


class Heap:
    def __init__(self, poison):
        self._blocks, self._poison = {}, poison

    @property
    def used(self):
        return sum(block.size for block in list(self._blocks.values()))

    def allocate(self, size):
        """Pages cost nothing until they are touched, so a dry run can be as large as the card."""
        from cudacnn.kernels.cuda.runtime.device import Span

        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        block = np.frombuffer(pages, np.uint8)
        if self._poison:
            block.fill(0xFF)  # NaN in every floating-point type
        self._blocks[block.ctypes.data] = Span(block.ctypes.data, size, block)
        return block.ctypes.data

    def free(self, address):
        del self._blocks[address]

    def find(self, address, size=1):
        """The allocation that holds these bytes, or None."""
        for block in list(self._blocks.values()):
            if block.address <= address and address + size <= block.address + block.size:
                return block
        return None


class Gpu:
    """Several GPUs differ only in their UUIDs: a process is expected to use one of them."""

    def __init__(self, settings):
        self.settings = settings
        self.total_bytes = int(settings.gib * 2**30)
        self.device, self.pinned = Heap(not settings.dry), Heap(not settings.dry)
        self.streams = []
        self.calls = Counter()  # by C function
        self.sticky_error = 0  # after a kernel faults, every call returns this
        self.hung = ctypes.c_int()  # read by the C side; see library.py
        self.communicates = False
        self.last_executable = None  # of the graphs that were instantiated through the driver API
        self._objects, self._handles = {}, itertools.count(0x1000, 16)

    @functools.cached_property
    def card(self):
        from benchmarks.counts.cards import CARDS

        return CARDS[self.settings.card]

    def create(self, out, value, kind=ctypes.c_uint64):
        """Stores a new handle for `value` at the address `out`."""
        store(out, self.new_handle(value), kind)

    def new_handle(self, value):
        handle = next(self._handles)
        self._objects[handle] = value
        return handle

    def __getitem__(self, handle):
        check(handle in self._objects, INVALID_HANDLE, f"the handle {handle:#x} is not live")
        return self._objects[handle]

    def destroy(self, handle):
        del self._objects[handle]

    def synchronize(self):
        for stream in self.streams:
            if stream.tail and not stream.graph:
                finish(stream.tail)

    def note_launch(self, kernels):
        if self.settings.hang in kernels:
            self.hung.value = 1
