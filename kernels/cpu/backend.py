"""Runs programs one operation after another, dropping each array after its last use."""

import functools
import time
import timeit
from collections.abc import Callable, Sequence

import numpy as np

from cudacnn.kernels.backend import Ceilings, Communicator, Precision, Timing
from cudacnn.kernels.cpu import host
from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.ops import Op, Program, multiply_flops
from cudacnn.kernels.tensor import Tensor

TEMPORARIES = 3  # arrays as large as its largest tensor that an operation may hold at once


class CpuBackend:
    def __init__(self, precision: Precision = "fp32", world: Communicator | None = None) -> None:
        self.precision: Precision = "fp64" if precision == "fp64" else "fp32"
        self.description = f"cpu, NumPy in {self.precision}"
        self.memory = Memory(np.float64 if precision == "fp64" else np.float32, world)

    def free_bytes(self) -> int:
        return host.free_bytes()

    def ceilings(self) -> Ceilings:
        """Measured: a copy far larger than the cache, and a large product."""
        source, copy = np.ones((2, 1 << 25), self.memory.real)
        square = np.random.default_rng(0).random((1024, 1024)).astype(self.memory.real)
        copying = min(timeit.repeat(lambda: np.copyto(copy, source), number=1))
        multiplying = min(timeit.repeat(lambda: square @ square, number=1))
        return Ceilings(2 * source.nbytes / copying, 2 * len(square) ** 3 / multiplying)

    def footprint(self, programs: Sequence[Program]) -> int:
        kept = {t for program in programs for op in program for t in _named(op) if t.persistent}
        return sum(map(self._bytes, kept)) + max(map(self._peak_scratch, programs))

    def load(self, programs: Sequence[Program]) -> list[Callable[[], None]]:
        return [functools.partial(self._run, _with_last_uses(program)) for program in programs]

    def write(self, tensor: Tensor, array: np.ndarray, first_row: int = 0) -> None:
        self.memory[tensor][first_row : first_row + len(array)] = array

    write_ahead = write

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> Callable[[], np.ndarray]:
        copy = self.memory[tensor][rows].copy()
        return lambda: copy

    def profile(self, program: Program) -> list[Timing]:
        timings = []
        for op, dead in _with_last_uses(program):
            started = time.perf_counter()
            self._run([(op, dead)])
            seconds = time.perf_counter() - started
            moved = sum(self._bytes(t) for t in _named(op) if t is not getattr(op, "images", None))
            name = op.writes()[0].name
            timings.append(Timing(type(op).__name__, name, seconds, multiply_flops(op), moved))
        return timings

    def _run(self, steps: list[tuple[Op, list[Tensor]]]) -> None:
        with np.errstate(all="ignore"):  # the trainer reports a NaN, once
            for op, dead in steps:
                run(op, self.memory)
                for tensor in dead:
                    self.memory.arrays.pop(tensor, None)

    def _bytes(self, tensor: Tensor) -> int:
        return tensor.size * self.memory.dtype(tensor).itemsize

    def _peak_scratch(self, program: Program) -> int:
        live = peak = 0
        for op, dead in _with_last_uses(program):
            sizes = [self._bytes(tensor) for tensor in op.writes() if not tensor.persistent]
            live += sum(sizes)
            peak = max(peak, live + TEMPORARIES * max(sizes, default=0))
            live -= sum(map(self._bytes, dead))
        return peak


def _named(op: Op) -> list[Tensor]:
    return op.reads() + op.writes()


def _with_last_uses(program: Program) -> list[tuple[Op, list[Tensor]]]:
    last_use = {
        t: index for index, op in enumerate(program) for t in _named(op) if not t.persistent
    }
    steps: list[tuple[Op, list[Tensor]]] = [(op, []) for op in program]
    for tensor, index in last_use.items():
        steps[index][1].append(tensor)
    return steps
