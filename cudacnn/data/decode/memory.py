"""Keeps threads from decoding more large photos at once than the memory holds."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from cudacnn.data.decode.opencv import Undecodable
from cudacnn.data.parallel import BYTES_PER_THREAD
from cudacnn.data.workers import require_room
from cudacnn.errors import Failure
from cudacnn.kernels.host import free_bytes

UNBUDGETED_BYTES = BYTES_PER_THREAD // 16  # each thread has this much to itself
ALL_MEMORY = 2**62

Result = TypeVar("Result")


class OutOfMemory(Failure):
    """A sound photo does not fit in memory. It is no InputError, so the photo is never skipped."""


class _MemoryBudget:
    """A semaphore over half of the free memory. One reservation alone is always granted."""

    def __init__(self) -> None:
        self._released = threading.Condition()
        self._reserved = self._capacity = 0

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        with self._released:
            self._released.wait_for(
                lambda: not self._reserved or self._reserved + size <= self._capacity
            )
            if not self._reserved:
                self._capacity = free_bytes() // 2
            self._reserved += size
        try:
            yield
        finally:
            with self._released:
                self._reserved -= size
                self._released.notify_all()


_budget = _MemoryBudget()
if hasattr(os, "register_at_fork"):  # the threads that hold reservations are not in the child
    os.register_at_fork(after_in_child=lambda: _MemoryBudget.__init__(_budget))


def within_memory(work: Callable[[], Result], size: int) -> Result:
    """Runs work that needs about `size` bytes, and retries it alone if memory may have run out."""
    import cv2

    with suppress(MemoryError, Undecodable, cv2.error):
        if size < UNBUDGETED_BYTES:
            return work()
        require_room(size)
        with _budget.reserve(size):
            return work()
    with _budget.reserve(ALL_MEMORY):
        try:
            return work()
        except cv2.error as error:
            if error.code == cv2.Error.StsNoMem:
                raise MemoryError from None
            raise
