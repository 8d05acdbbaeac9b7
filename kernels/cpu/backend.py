"""Runs programs on the CPU, in planned buffers and on all the cores that the process may use."""

import functools
import timeit
import weakref
from collections.abc import Callable, MutableMapping, Sequence

import numpy as np

from cudacnn.kernels import host
from cudacnn.kernels.backend import Ceilings, Communicator, Precision, PrecisionChoice, Timing
from cudacnn.kernels.copying import copy_into
from cudacnn.kernels.cpu.jit.kernel import allocate
from cudacnn.kernels.cpu.jit.target import CpuTarget, host_target, processor
from cudacnn.kernels.cpu.memory import Memory
from cudacnn.kernels.cpu.program import LoadedProgram, LoweredProgram
from cudacnn.kernels.ops import Conv, Merge, Op, Program, Window, multiply_flops
from cudacnn.kernels.tensor import Tensor


class CpuBackend:
    is_cpu = True

    def __init__(
        self,
        precision: PrecisionChoice = "fp32",
        world: Communicator | None = None,
        threads: int | None = None,
    ) -> None:
        self.precision: Precision = "fp64" if precision == "fp64" else "fp32"
        self._may_round = precision not in ("fp32", "fp64")
        self.threads = threads or host.thread_count()
        self.description = (
            f"cpu, {self.threads} thread{'s' * (self.threads > 1)} in {self.precision}"
        )
        self.memory = Memory(np.dtype(np.float64 if precision == "fp64" else np.float32), world)
        self._loaded: MutableMapping[tuple[Op, ...], LoadedProgram] = weakref.WeakValueDictionary()

    @functools.cached_property
    def target(self) -> CpuTarget:
        return host_target(self.memory.real, self._may_round)

    def free_bytes(self) -> int:
        processor()  # loads LLVM first, so that its memory is not counted as free
        return host.free_bytes()

    def ceilings(self) -> Ceilings:
        """Measured on all the threads: a copy far larger than the cache, and a large product."""
        source, copy = (Tensor("probe", (1 << 25,), persistent=True) for _ in range(2))
        x, y = (Tensor("probe", (8192, 1, 1, 1, 512), persistent=True) for _ in range(2))
        weights = Tensor("probe", (1, 1, 512, 512), persistent=True)
        for tensor in source, x, weights:
            self.memory[tensor].fill(1 / 3)
        product = Conv(x, weights, y, Window())
        copying, multiplying = (
            min(timeit.repeat(run, number=1))
            for run in self.load([[Merge(source, None, copy)], [product]])
        )
        moved = 2 * self.memory.nbytes(source)
        return Ceilings(moved / copying, multiply_flops(product) / multiplying)

    def footprint(self, programs: Sequence[Program]) -> int:
        lowered = [LoweredProgram(program, self.target, self.memory) for program in programs]
        persistent = {tensor for program in lowered for tensor in program.persistent}
        return (
            sum(map(self.memory.nbytes, persistent))
            + max(program.pool_bytes + program.numpy_bytes for program in lowered)
            + max(program.thread_bytes for program in lowered) * self.threads
        )

    def load(
        self, programs: Sequence[Program], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Callable[[], None]]:
        meanwhile()
        lowered = [LoweredProgram(program, self.target, self.memory) for program in programs]
        pool = allocate(max(program.pool_bytes for program in lowered))
        thread_bytes = max(program.thread_bytes for program in lowered)
        scratches = [allocate(thread_bytes) for _ in range(self.threads)]
        loaded = [LoadedProgram(program, self.memory, pool, scratches) for program in lowered]
        self._loaded.update(zip(map(tuple, programs), loaded, strict=True))
        return list(loaded)

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

    def write(self, tensor: Tensor, array: np.ndarray, first_row: int = 0) -> None:
        rows = self.memory[tensor][first_row : first_row + len(array)]
        copy_into(rows, np.asarray(array))
        self.memory.version(tensor).number += 1

    write_ahead = write

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> Callable[[], np.ndarray]:
        copy = self.memory[tensor][rows].copy()
        return lambda: copy

    def profile(self, program: Program) -> list[Timing]:
        timings = []
        for op, seconds in self._loaded[tuple(program)].time_each():
            named = (t for t in op.reads() + op.writes() if t is not getattr(op, "images", None))
            name, moved = op.writes()[0].name, sum(map(self.memory.nbytes, named))
            flops = sum(map(multiply_flops, op.unfused()))
            timings.append(Timing(type(op).__name__, name, seconds, flops, moved))
        return timings
