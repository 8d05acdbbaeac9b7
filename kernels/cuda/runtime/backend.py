"""Runs each program as one CUDA graph."""

import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakValueDictionary

import numpy as np
from msgspec import Struct

from cudacnn.kernels.backend import Ceilings, Communicator, Precision, Timing
from cudacnn.kernels.cuda.launch import (
    Argument,
    Call,
    Collective,
    Fft,
    Launch,
    Tier,
    TiledMap,
    WindowMap,
)
from cudacnn.kernels.cuda.runtime import compiler, survey
from cudacnn.kernels.cuda.runtime.compiler import Variant
from cudacnn.kernels.cuda.runtime.device import (
    Driver,
    Enqueue,
    Event,
    KernelArgument,
    Module,
    Span,
    Stream,
)
from cudacnn.kernels.cuda.runtime.memory import Memory, allocation_bytes
from cudacnn.kernels.cuda.runtime.schedule import STREAMS, Schedule, graph_nodes, schedule
from cudacnn.kernels.cuda.runtime.tasks import Task, lower
from cudacnn.kernels.ops import Op, Program
from cudacnn.kernels.tensor import Arena, Tensor

ARITHMETIC = {
    "plain": "fp32",
    "mma": "bf16 on mma.sync",
    "mma-fp16": "fp16 on mma.sync",
    "wgmma": "bf16 on wgmma",
}
BF16_BYTES = 2
Place = Callable[[Tensor | Arena], Span]


class Loaded(Struct, frozen=True, eq=False, weakref=True):
    """A captured program. `calls` keeps alive the memory that the graph points to."""

    plan: Schedule
    pool: Span  # of the scratch tensors
    calls: list[list[Enqueue]]
    replay: Callable[[], None]

    def __call__(self) -> None:
        self.replay()


class CudaBackend:
    is_cpu = False

    def __init__(self, driver: Driver, tier: Tier, world: Communicator | None = None) -> None:
        self.driver, self.target = driver, driver.card.target(tier)
        self.precision: Precision = self.target.precision
        self.description = f"cuda:{driver.index}, {driver.card.name}, {ARITHMETIC[tier]}"
        # CUDA has had it since 12.3, but it has run only on Hopper with a CUDA 13 driver.
        self.programmatic_launch = tier == "wgmma" and driver.cuda_major >= 13
        self._world = world
        self.stream = driver.stream()
        self._side_streams = [driver.stream() for _ in range(STREAMS)]
        self.memory = Memory(driver, self.target, self.stream)
        self._modules: dict[Variant, Module] = {}
        self._planned: dict[tuple[Op, ...], Schedule] = {}  # by `footprint`, for the next `load`
        self._loaded: WeakValueDictionary[tuple[Op, ...], Loaded] = WeakValueDictionary()

    def free_bytes(self) -> int:
        return self.driver.free_bytes()

    def ceilings(self) -> Ceilings:
        return self.driver.card.ceilings(self.target.tier)

    def footprint(self, programs: Sequence[Program]) -> int:
        plans = [schedule(program, self.target) for program in programs]
        self._planned = dict(zip(map(tuple, programs), plans, strict=True))
        new = (a for a in survey.persistent_allocations(plans) if not self.memory.holds(a))
        return survey.scratch_bytes(plans) + sum(allocation_bytes(a, self.target) for a in new)

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self.memory.host_array(shape, dtype)

    def write(self, tensor: Tensor, array: np.ndarray, first_row: int = 0) -> None:
        self.memory.write(tensor, array, first_row)

    def write_ahead(self, tensor: Tensor, array: np.ndarray, first_row: int) -> None:
        self.memory.write_ahead(tensor, array, first_row)

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> Callable[[], np.ndarray]:
        return self.memory.read(tensor, rows)

    def load(
        self, programs: Sequence[Program], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Callable[[], None]]:
        return list(self._load(programs, meanwhile))

    def _load(
        self, programs: Sequence[Program], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Loaded]:
        planned, self._planned = self._planned, {}
        plans = [planned.get(tuple(p)) or schedule(p, self.target) for p in programs]
        pool = self.memory.allocate(survey.scratch_bytes(plans), "the activations")
        modules = self._compile(plans, meanwhile)
        loaded = []
        for program, plan in zip(programs, plans, strict=True):
            place = functools.partial(self._place, plan, pool)
            calls = [[self._bind(c, modules, place) for c in task.calls] for task in plan.tasks]
            if compiler.nsight_folder():
                # Nsight ties NVTX ranges to launches, and a graph's kernels have none of their own.
                named = zip(plan.tasks, calls, strict=True)
                ranges: list[list[Enqueue]] = [[self._in_nvtx_range(*each)] for each in named]
                replay: Callable[[], None] = functools.partial(self._queue, plan, ranges)
            else:
                replay = self._capture(plan, calls)
            loaded.append(Loaded(plan, pool, calls, replay))
            self._loaded[tuple(program)] = loaded[-1]
        return loaded

    def _capture(self, plan: Schedule, calls: list[list[Enqueue]]) -> Callable[[], None]:
        """cuFFT and NCCL add nodes of their own, so a program that calls them is left as it is."""
        kernels = [enqueue for task in calls for enqueue in task]
        only_ours = all(isinstance(call, Launch) for task in plan.tasks for call in task.calls)
        if self.programmatic_launch and only_ours and len(kernels) > 1:
            return self.driver.graph(self.stream, kernels, graph_nodes(plan))
        return self.driver.capture(self.stream, functools.partial(self._queue, plan, calls))

    def _in_nvtx_range(self, task: Task, calls: list[Enqueue]) -> Enqueue:
        def enqueue(stream: Stream) -> None:
            with self.driver.nvtx_range(f"{type(task.op).__name__} {task.writes[0].name}"):
                for call in calls:
                    call(stream)

        return enqueue

    def precompile(self, programs: Sequence[Program], stop: threading.Event) -> None:
        """Compiles kernels that a later `load` is likely to need, until `stop` is set."""

        def compile_unless_stopped(variant: Variant) -> None:
            if not stop.is_set():
                self._compile_variant(variant)

        tasks = (task for program in programs for task in lower(program, self.target))
        compiler.in_parallel(compile_unless_stopped, self._new(_variants(tasks)))

    def _compile(
        self, plans: list[Schedule], meanwhile: Callable[[], None]
    ) -> dict[Launch, Module]:
        variants = _variants(task for plan in plans for task in plan.tasks)
        compiler.in_parallel(self._compile_variant, self._new(variants), meanwhile)
        return {launch: self._modules[variant] for launch, variant in variants.items()}

    def _compile_variant(self, variant: Variant) -> None:
        self._modules[variant] = self.driver.load(variant)

    def _new(self, variants: dict[Launch, Variant]) -> list[Variant]:
        return [each for each in dict.fromkeys(variants.values()) if each not in self._modules]

    def _place(self, plan: Schedule, pool: Span, tensor: Tensor | Arena) -> Span:
        if isinstance(tensor, Arena) or tensor.persistent:
            return self.memory.span(tensor)
        return pool.part(plan.offsets[tensor], self.target.bytes(tensor))

    def _bind(self, call: Call, modules: dict[Launch, Module], place: Place) -> Enqueue:
        """Does the set-up that a capture forbids, and returns the launch itself."""
        if isinstance(call, Fft):
            planes, spectrum = place(call.planes), place(call.spectrum)
            return self.driver.fft(call.planes.shape, planes, spectrum, call.inverse)
        if isinstance(call, Collective):
            if self._world is None:
                return lambda stream: None  # the sum over one rank
            allocation = place(call.first.arena or call.first)
            floats = allocation.part(place(call.first).address - allocation.address, 4 * call.count)
            return self.driver.all_reduce(self._world, floats)
        arguments = [self._argument(argument, place) for argument in call.arguments]
        return self.driver.kernel(
            modules[call], call.kernel, call.grid, call.block, arguments, call.shared_bytes
        )

    def _argument(self, argument: Argument, place: Place) -> KernelArgument:
        if argument is None:
            return np.uint64(0)
        if isinstance(argument, Tensor | Arena):
            return place(argument)
        if not isinstance(argument, TiledMap | WindowMap):
            return argument
        # TMA lists axes from the innermost, and takes no stride for that one.
        span, sizes = place(argument.tensor), argument.shape[::-1]
        strides = [BF16_BYTES * math.prod(sizes[:axis]) for axis in range(1, len(sizes))]
        if isinstance(argument, WindowMap):
            traversal = argument.lower[::-1], argument.upper[::-1], argument.stride[::-1]
            return self.driver.window_map(span, sizes, strides, *traversal, argument.pixels)
        return self.driver.tiled_map(span, sizes, strides, argument.box[::-1])

    def _queue(self, plan: Schedule, calls: list[list[Enqueue]]) -> None:
        """Forks the side streams from the main one, queues each task, and joins them again."""
        driver = self.driver
        side_streams = [self._side_streams[s] for s in sorted(set(plan.streams))]
        awaited = {index for waits in plan.waits for index in waits}
        finished: dict[int, Event] = {}  # events, by task
        forked = driver.record(self.stream)
        for side in side_streams:
            driver.wait(side, forked)
        for index, stream in enumerate(self._side_streams[s] for s in plan.streams):
            for earlier in plan.waits[index]:
                driver.wait(stream, finished[earlier])
            for enqueue in calls[index]:
                enqueue(stream)
            if index in awaited:
                finished[index] = driver.record(stream)
        for side in side_streams:
            driver.wait(self.stream, driver.record(side))

    def profile(self, program: Program) -> list[Timing]:
        """Runs the program once on one stream, as a graph so that launch overhead is left out."""
        loaded = self._loaded.get(tuple(program)) or self._load([program])[0]
        stamps = []

        def queue() -> None:
            stamps.append(self.driver.timestamp(self.stream))
            for enqueue in (enqueue for task in loaded.calls for enqueue in task):
                enqueue(self.stream)
                stamps.append(self.driver.timestamp(self.stream))

        replay = self.driver.capture(self.stream, queue)
        replay()
        self.driver.synchronize(self.driver.record(self.stream))
        steps = [(task, call) for task in loaded.plan.tasks for call in task.calls]
        return [
            Timing(
                survey.kernel_name(call),
                task.writes[0].name,
                self.driver.seconds(start, end),
                survey.flops(call),
                survey.bytes_moved(task, call, self.target),
            )
            for (task, call), start, end in zip(steps, stamps, stamps[1:], strict=False)
        ]


def _variants(tasks: Iterable[Task]) -> dict[Launch, Variant]:
    """GEMMs take longest to compile, so they come first and the small kernels fill the gaps."""
    launches = (call for task in tasks for call in task.calls if isinstance(call, Launch))
    return {each: Variant.of(each) for each in sorted(launches, key=lambda each: not each.flops)}
