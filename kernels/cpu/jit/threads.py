"""Runs a list of launches on a pool of threads, without returning to Python between them.

Each thread takes runs of consecutive tasks from an atomic counter, so a task may prefetch for the
next. When a launch has none left, the thread spins until all are finished, and goes on to the next
launch. Threads wait for tasks and never for each other, so one that starts late holds nothing up.
"""

import contextlib
import ctypes
import functools
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cudacnn.kernels.cpu.jit import compiler
from cudacnn.kernels.cpu.jit.control import leave, loop, loop_while, when
from cudacnn.kernels.cpu.jit.kernel import Launch, allocate, entry_point
from cudacnn.kernels.cpu.jit.pointers import CACHE_LINE, Pointer
from cudacnn.kernels.cpu.jit.target import CpuTarget, processor
from cudacnn.kernels.cpu.jit.values import (
    Value,
    Variable,
    call,
    instruction,
    maximum,
    minimum,
    statement,
)
from cudacnn.kernels.tensor import Tensor

SPINS = 1 << 14  # under a millisecond; then a thread sleeps, in case it keeps another off its core
SLEEP_SECONDS = 2e-5
RUNS_PER_THREAD = 4
MOST_THREADS = 1024

# A row of the queue. It fills a cache line, so threads contend only for the current launch's.
ROW = np.dtype(
    {
        "names": ["function", "words", "tasks", "threads", "taken", "finished"],
        "formats": [np.int64] * 6,
        "itemsize": CACHE_LINE,
    }
)


class LaunchList:
    """`scratches` has a buffer for each thread. `owners` hold the memory that the launches use."""

    def __init__(
        self,
        launches: Sequence[Launch],
        address_of: Callable[[Tensor], int],
        target: CpuTarget,
        scratches: Sequence[np.ndarray],
        owners: object,
    ) -> None:
        self._words = [np.array(launch.words(address_of, target), np.int64) for launch in launches]
        self._rows = np.zeros(len(launches) + 1, ROW)  # the last, with no function, ends the list
        for index, (launch, words) in enumerate(zip(launches, self._words, strict=True)):
            function = entry_point(launch.variant(target))
            self._rows[index] = function, words.ctypes.data, launch.tasks, len(scratches), 0, 0
        threads = max(1, *(launch.tasks for launch in launches))
        self._scratches = [scratch.ctypes.data for scratch in scratches[:threads]]
        self._worker, self._owners = _worker(target), (launches, scratches, owners)

    def __call__(self) -> None:
        # Each run has its own counters, because a thread may arrive after the run has ended.
        queue = allocate(self._rows.nbytes, zeroed=False)
        queue[:] = self._rows.view(np.uint8)
        self._start(queue, 1)
        try:
            self._work(queue, self._scratches[0])
        except BaseException:  # such as Ctrl-C: no thread may still be writing when it is handled
            self._work(queue, self._scratches[0])
            raise

    def _start(self, queue: np.ndarray, number: int) -> None:
        # Where no more threads may start, as when the interpreter exits, fewer do the same work.
        if number < len(self._scratches):
            with contextlib.suppress(RuntimeError):
                pool().submit(self._help, queue, number)

    def _help(self, queue: np.ndarray, number: int) -> None:
        """Each thread wakes two more, so that the caller is not kept from its tasks."""
        self._start(queue, 2 * number)
        self._start(queue, 2 * number + 1)
        self._work(queue, self._scratches[number])

    def _work(self, queue: np.ndarray, scratch: int) -> None:
        address, position = queue.ctypes.data, 0
        while (position := self._worker(address, position, scratch)) >= 0:
            time.sleep(SLEEP_SECONDS)


@functools.cache
def pool() -> ThreadPoolExecutor:
    """Starts threads only as they are needed."""
    return ThreadPoolExecutor(MOST_THREADS, "cudacnn")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)


@functools.cache
def _worker(target: CpuTarget) -> Callable[[int, int, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    return prototype(compiler.compile_function(_work, target))


def _work(queue: Pointer, start: Value, scratch: Pointer) -> None:
    """Returns -1 at the end of the queue, or its position in it after SPINS idle spins."""
    for position in loop(start, 1 << 62):
        row = queue.viewed_as(ROW) + position
        function, words, tasks = (row.field(name)[0] for name in ("function", "words", "tasks"))
        with when(function == 0):
            leave(-1)
        first, count = Variable(0), Variable(0)
        first.value, count.value = _take(row)
        for _ in loop_while(first, below=tasks):
            for task in loop(first.value, minimum(first.value + count.value, tasks)):
                operands = ", ".join(
                    map(str, (words.cast("inttoptr", "ptr"), task, scratch.address))
                )
                statement(f"call i64 {function.cast('inttoptr', 'ptr').name}({operands})")
            _add(row.field("finished"), minimum(count.value, tasks - first.value))
            first.value, count.value = _take(row)
        finished, spins = Variable(_acquire(row.field("finished"))), Variable(0)
        for _ in loop_while(finished, below=tasks):
            with when(spins.value > SPINS):
                leave(position)
            if processor()[0].startswith("x86"):
                call("llvm.x86.sse2.pause", None)
            spins += 1
            finished.value = _acquire(row.field("finished"))


def _take(row: Pointer) -> tuple[Value, Value]:
    """The first of a run of tasks, and its length. Runs shrink as the launch nears its end."""
    left = maximum(row.field("tasks")[0] - _acquire(row.field("taken")), 0)
    count = left // (RUNS_PER_THREAD * row.field("threads")[0]) + 1
    return _add(row.field("taken"), count), count


def _add(counter: Pointer, count: Value) -> Value:
    """Returns its old value."""
    return Value(instruction(f"atomicrmw add {counter.address}, {count} acq_rel"), "i64")


def _acquire(counter: Pointer) -> Value:
    return Value(instruction(f"load atomic i64, {counter.address} acquire, align 8"), "i64")
