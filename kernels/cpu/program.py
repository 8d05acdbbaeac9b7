"""Turns a program's operations into calls: lowers and plans them, then binds them to memory."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from cudacnn.kernels.buffers import plan_buffers
from cudacnn.kernels.cpu.blas import single_threaded_blas
from cudacnn.kernels.cpu.fusion import fused
from cudacnn.kernels.cpu.jit.kernel import Launch
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.threads import LaunchList
from cudacnn.kernels.cpu.lowering import Context, Prepacking, Step, lower
from cudacnn.kernels.cpu.memory import Memory
from cudacnn.kernels.ops import Excite, Op, Program
from cudacnn.kernels.tensor import Tensor

NUMPY_TEMPORARIES = 3  # arrays as large as its largest output that NumPy code may hold at once
BYTES_PER_CALL = 1 << 29  # of tensors. Python sees signals only between calls.


class LoweredProgram:
    """Each operation's steps, and the memory that they need."""

    def __init__(self, program: Program, target: CpuTarget, memory: Memory) -> None:
        self.target = target
        self.ops = fused(program)
        self.written = {tensor for op in self.ops for tensor in op.writes()}
        self.steps = [lower(op, Context(target, self.written)) for op in self.ops]
        self.thread_bytes = self.numpy_bytes = 0
        named = []
        for op, steps in zip(self.ops, self.steps, strict=True):
            # Launches name the scratch tensors that they use, which may be fewer than the op's.
            in_numpy = any(map(callable, steps))
            named.append([t for t in op.reads() + op.writes() if in_numpy or t.persistent])
            for launch in _launches(steps):
                named[-1] += launch.tensors()
                self.thread_bytes = max(self.thread_bytes, launch.scratch_bytes(target))
            if in_numpy:
                sizes = [memory.nbytes(tensor) for tensor in op.writes() if not tensor.persistent]
                self.numpy_bytes = max(self.numpy_bytes, NUMPY_TEMPORARIES * max(sizes, default=0))
        shared = _in_place(self.ops, named)
        buffers = plan_buffers(([shared.get(t, t) for t in each] for each in named), memory.nbytes)
        self.pool_bytes = buffers.pool_bytes
        self.offsets = buffers.offsets | {y: buffers.offsets[x] for y, x in shared.items()}
        self.persistent = {tensor for tensors in named for tensor in tensors if tensor.persistent}


class LoadedProgram:
    def __init__(
        self,
        lowered: LoweredProgram,
        memory: Memory,
        pool: np.ndarray,
        scratches: Sequence[np.ndarray],
    ) -> None:
        self._lowered, self._scratches = lowered, scratches
        self._memory = memory.with_scratch(pool, lowered.offsets)
        self._written = [memory.version(tensor) for tensor in lowered.written & lowered.persistent]
        steps = list(itertools.chain(*lowered.steps))
        self._calls = self._bind(steps)
        prepackings = [step for step in steps if isinstance(step, Prepacking)]
        self._sources = [memory.version(step.source) for step in prepackings]
        self._packers = [self._launch_list(step.launches) for step in prepackings]
        self._packed = [-1] * len(prepackings)  # the versions that were packed

    def __call__(self) -> None:
        self._prepare()
        for call in self._calls:
            call()

    def time_each(self) -> list[tuple[Op, float]]:
        """Runs the program, and returns each operation with its seconds."""
        operations = [self._bind(steps) for steps in self._lowered.steps]
        self._prepare()
        times = [time.perf_counter()]
        for calls in operations:
            for call in calls:
                call()
            times.append(time.perf_counter())
        seconds = (end - start for start, end in itertools.pairwise(times))
        return list(zip(self._lowered.ops, seconds, strict=True))

    def _prepare(self) -> None:
        if (current := [version.number for version in self._sources]) != self._packed:
            for pack, packed, number in zip(self._packers, self._packed, current, strict=True):
                if packed != number:
                    pack()
            self._packed = current
        for version in self._written:
            version.number += 1

    def _bind(self, steps: Iterable[Step]) -> list[Callable[[], None]]:
        calls: list[Callable[[], None]] = []
        steps = (step for step in steps if not isinstance(step, Prepacking))
        for in_numpy, neighbours in itertools.groupby(steps, callable):
            if in_numpy:
                functions = [step for step in neighbours if callable(step)]
                calls.append(functools.partial(_run_numpy, functions, self._memory))
            else:
                calls += map(self._launch_list, self._calls_of(_launches(neighbours)))
        return calls

    def _calls_of(self, launches: Iterable[Launch]) -> Iterator[list[Launch]]:
        """Each call wakes the threads again, so many small launches share one."""
        call, size = [], 0
        for launch in launches:
            call.append(launch)
            size += sum(map(self._memory.nbytes, launch.tensors()))
            if size >= BYTES_PER_CALL:
                yield call
                call, size = [], 0
        if call:
            yield call

    def _launch_list(self, launches: Sequence[Launch]) -> LaunchList:
        memory = self._memory
        return LaunchList(launches, memory.address, self._lowered.target, self._scratches, memory)


def _in_place(ops: Sequence[Op], named: Sequence[list[Tensor]]) -> dict[Tensor, Tensor]:
    """Maps each gated map that can overwrite its input, which is in the cache, to that input."""
    last_user = {tensor: op for op, tensors in zip(ops, named, strict=True) for tensor in tensors}
    shared: dict[Tensor, Tensor] = {}
    for op in ops:
        if not isinstance(op, Excite) or op.y.persistent:
            continue
        if last_user[x := op.source.x] is op and not x.persistent:
            shared[op.y] = shared.get(x, x)
    return shared


def _run_numpy(functions: Sequence[Callable[[Memory], None]], memory: Memory) -> None:
    with single_threaded_blas(), np.errstate(all="ignore"):  # the trainer reports a NaN, once
        for function in functions:
            function(memory)


def _launches(steps: Iterable[Step]) -> list[Launch]:
    launches = []
    for step in steps:
        if isinstance(step, Launch):
            launches.append(step)
        elif isinstance(step, Prepacking):
            launches += step.launches
    return launches
