"""Runs a list of launches on a pool of threads, without returning to Python between them.

Each thread has its own range of a launch's tasks, so it mostly reads what it wrote in the launch
before, and a task may prefetch for the next. Then it steals from the other ranges, and spins until
all are finished. Threads wait for tasks and never for each other, so a late one holds nothing up.

After a run, the pool's threads spin a little longer for the next. Waking one can take as long as a
small network does, because the scheduler may first put it on the caller's core.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cudacnn.kernels.cpu.jit.compiler import Native, python_function
from cudacnn.kernels.cpu.jit.control import leave, loop, loop_while, when
from cudacnn.kernels.cpu.jit.kernel import INDEX, Launch, entry_point
from cudacnn.kernels.cpu.jit.pointers import CACHE_LINE, Pointer
from cudacnn.kernels.cpu.jit.target import CpuTarget, processor
from cudacnn.kernels.cpu.jit.values import (
    Int,
    Value,
    Variable,
    call,
    constant,
    instruction,
    statement,
)
from cudacnn.kernels.tensor import Tensor

SPINS = 1 << 14  # under a millisecond; then a thread sleeps, in case it keeps another off its core
SPINS_BETWEEN_RUNS = 4 * SPINS
SPINS_PER_YIELD = 1 << 10
SLEEP = ("usleep", 20) if os.name == "posix" else ("Sleep", 0)  # a C function, and its argument
MOST_RUNS = 64  # that a thread follows before it returns to Python, which can then free them
MOST_THREADS = 1024

ROW = np.dtype([("function", INDEX), ("words", INDEX), ("tasks", INDEX)])
HEADER = np.dtype([(name, INDEX) for name in ("next", "rows", "launches", "scratches", "threads")])
COUNTER = CACHE_LINE // INDEX.itemsize  # each has a cache line to itself


class Run:
    """One call of a launch list, with counters of its own, since a thread may arrive after its end.

    After the header, each launch counts its finished tasks, and those taken from each range.
    """

    def __init__(self, rows: ctypes.Array, scratches: ctypes.Array) -> None:
        launches, self.threads = len(rows), len(scratches)
        header = 0, ctypes.addressof(rows), launches, ctypes.addressof(scratches), self.threads
        memory = (ctypes.c_int64 * ((1 + launches * (1 + self.threads)) * COUNTER))(*header)
        self.address = ctypes.addressof(memory)
        self.keeps_alive: list[object] = [memory, rows, scratches]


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
        words = [np.array(launch.words(address_of, target), INDEX) for launch in launches]
        rows = [
            (entry_point(launch.variant(target)), own.ctypes.data, launch.tasks)
            for launch, own in zip(launches, words, strict=True)
        ]
        threads = max(1, *(launch.tasks for launch in launches))
        addresses = [scratch.ctypes.data for scratch in scratches[:threads]]
        self._rows, self._scratches = (
            np.ctypeslib.as_ctypes(np.array(table, INDEX)) for table in (rows, addresses)
        )
        self._worker = python_function(_work, target)
        self._owners = launches, words, scratches, owners

    def __call__(self) -> None:
        run, before = Run(self._rows, self._scratches), None
        try:
            if run.threads > 1:
                before = pool().join(run, self._worker)
        finally:
            # Even after Ctrl-C, since the pool may have begun. No signal handler can run until this
            # call returns, and by then no thread is writing.
            self._worker(run.address, 0, before.address if before else None)


class Pool:
    """The threads that help callers, numbered from 1. They follow a linked list of runs."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(MOST_THREADS, "cudacnn")
        self._lock, self._awake = threading.Lock(), set[int]()
        self._latest = Run(*[(ctypes.c_int64 * 0)()] * 2)

    def join(self, run: Run, worker: Native) -> Run:
        """Returns the run before, which the caller's worker will link to this one."""
        with self._lock:
            before, self._latest = self._latest, run
            before.keeps_alive.append(run)
            asleep = [number for number in range(1, run.threads) if number not in self._awake]
        self._wake(asleep, worker)
        return before

    def _wake(self, numbers: list[int], worker: Native) -> None:
        # Where no more threads may start, as when the interpreter exits, fewer do the same work.
        if numbers:
            with contextlib.suppress(RuntimeError):
                self.executor.submit(self._help, numbers[0], numbers[1:], worker)

    def _help(self, number: int, others: list[int], worker: Native) -> None:
        """Each thread wakes two more, so that the caller is not kept from its tasks."""
        self._wake(others[::2], worker)
        self._wake(others[1::2], worker)
        with self._lock:
            if number in self._awake:
                return
            self._awake.add(number)
        run = self._latest  # this keeps it alive, and all that follow it
        ended = worker(run.address, number, None)
        with self._lock:
            self._awake.remove(number)
            is_idle = ended == self._latest.address or number >= self._latest.threads
        # Not a loop: Python waits for this call as it exits, and a daemon's runs may never stop.
        self._wake([] if is_idle else [number], worker)


pool = functools.cache(Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)


def _work(first: Pointer, thread: Value, before: Pointer) -> None:
    """Follows runs until none comes, and returns the address of the last, or 0 after MOST_RUNS."""
    with when(before.as_integer() != 0):  # released, so that a thread sees all that came before
        link = before.viewed_as(HEADER).field("next").address
        statement(f"store atomic {first.as_integer()}, {link} release, align 8")
    address = Variable(first.as_integer())
    for _run in loop(MOST_RUNS):
        run = Pointer(address.value.cast("inttoptr", "ptr").name, INDEX)
        field = run.viewed_as(HEADER).field
        rows, threads = field("rows").pointer_at(0, ROW), field("threads")[0]
        with when(thread < threads):
            scratch = field("scratches").pointer_at(0, INDEX).pointer_at(thread, INDEX)
            for launch in loop(field("launches")[0]):
                counters = run + (1 + launch * (1 + threads)) * COUNTER
                _launch(rows + launch, counters, thread, threads, scratch)
        with when(thread == 0):
            leave(address.value)
        for spins in _spin_until(field("next"), 1):
            with when(spins > SPINS_BETWEEN_RUNS):
                leave(address.value)
        address.value = _acquire(field("next"))


def _launch(
    row: Pointer, finished: Pointer, thread: Value, threads: Value, scratch: Pointer
) -> None:
    function, words = (row.field(name).pointer_at(0, INDEX) for name in ("function", "words"))
    tasks, previous = row.field("tasks")[0], Variable(-1)
    for turn in loop(threads):
        owner = (thread + turn) % threads
        first, last = ((tasks * edge + threads - 1) // threads for edge in (owner, owner + 1))
        taken = finished + (1 + owner) * COUNTER
        with when(first + _acquire(taken) < last):
            task, done = Variable(first + _add(taken, 1)), Variable(0)
            for number in loop_while(task, below=last):
                operands = f"{words.address}, {number}, {scratch.address}, {previous.value}"
                statement(f"call i64 {function.address.name}({operands})")
                done += 1
                previous.value = number
                task.value = first + _add(taken, 1)
            _add(finished, done.value)
    for spins in _spin_until(finished, tasks):
        with when(spins > SPINS):
            call(SLEEP[0], None, constant(SLEEP[1], "i32"))


def _spin_until(counter: Pointer, least: Int) -> Iterator[Value]:
    """Loops until the counter reaches `least`, yielding the number of spins so far."""
    count, spins = Variable(_acquire(counter)), Variable(0)
    for _ in loop_while(count, below=least):
        yield spins.value
        if processor()[0].startswith("x86"):
            call("llvm.x86.sse2.pause", None)
        spins += 1
        if hasattr(os, "sched_yield"):
            with when(spins.value % SPINS_PER_YIELD == 0):
                call("sched_yield", constant(0, "i32"))
        count.value = _acquire(counter)


def _add(counter: Pointer, count: Int) -> Value:
    """Returns its old value."""
    return Value(instruction(f"atomicrmw add {counter.address}, {constant(count)} acq_rel"), "i64")


def _acquire(counter: Pointer) -> Value:
    return Value(instruction(f"load atomic i64, {counter.address} acquire, align 8"), "i64")
