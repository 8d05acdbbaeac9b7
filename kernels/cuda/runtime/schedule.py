"""Spreads a program over streams, and packs its scratch tensors into one pool.

Sharing memory orders tasks just as sharing a tensor does, so both come out as the same waits.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cudacnn.kernels.cuda.launch import GpuTarget, ceil_div
from cudacnn.kernels.cuda.runtime.tasks import Task, lower
from cudacnn.kernels.ops import Program
from cudacnn.kernels.tensor import Tensor

COMPUTE_STREAMS = 4
COLLECTIVE_STREAM = COMPUTE_STREAMS  # every rank must run its collectives in the same order
STREAMS = COMPUTE_STREAMS + 1
ALIGNMENT = 256
# How many tasks may start while an earlier one, which none of them needs, still holds its memory.
# A weight gradient then runs beside the next layer's work; more would only grow the pool.
OVERLAP = 3


@dataclass(frozen=True)
class Schedule:
    tasks: list[Task]
    streams: list[int]
    waits: list[list[int]]  # for each task, the earlier ones on other streams that it waits for
    offsets: dict[Tensor, int]
    scratch_bytes: int


def schedule(program: Program, target: GpuTarget) -> Schedule:
    tasks = lower(program, target)
    needs = _dependencies(tasks)
    streams = _choose_streams(tasks, needs)
    users: dict[Tensor, list[int]] = defaultdict(list)
    for index, task in enumerate(tasks):
        for tensor in task.tensors:
            if not tensor.persistent:
                users[tensor].append(index)

    # Tensors are rectangles: tasks [born, dead) by bytes [start, end).
    finished = _expected_ends(needs)
    born = np.array([indices[0] for indices in users.values()], int)
    dead = np.array([max(finished[i] for i in indices) for indices in users.values()], int)
    sizes = np.array([ceil_div(target.bytes(t), ALIGNMENT) * ALIGNMENT for t in users], np.int64)
    start = _pack(born, dead, sizes)
    end = start + sizes

    last_users = np.full((len(users), STREAMS), -1)
    for row, indices in enumerate(users.values()):
        for index in indices:
            last_users[row, streams[index]] = index
    for row, first in enumerate(born):
        evicted = (dead <= first) & (start < end[row]) & (end > start[row])
        needs[first].update(i for i in last_users[evicted].max(0, initial=-1).tolist() if i >= 0)

    offsets = dict(zip(users, start.tolist(), strict=True))
    return Schedule(tasks, streams, _fewest_waits(needs, streams), offsets, int(end.max(initial=0)))


def _dependencies(tasks: Sequence[Task]) -> list[set[int]]:
    """A task follows the last writer of all it touches, and the readers of what it writes."""
    writer: dict[Tensor, int] = {}
    readers: dict[Tensor, list[int]] = defaultdict(list)
    needs = []
    for index, task in enumerate(tasks):
        needs.append({writer[tensor] for tensor in task.tensors if tensor in writer})
        for tensor in task.reads:
            readers[tensor].append(index)
        for tensor in task.writes:
            needs[index].update(readers.pop(tensor, ()))
            writer[tensor] = index
    return needs


def _choose_streams(tasks: Sequence[Task], needs: list[set[int]]) -> list[int]:
    """Follows the latest task that it must follow anyway, or else joins the stalest stream."""
    streams: list[int] = []
    tails = [-1] * STREAMS
    ancestors: list[int] = []  # sets of tasks, as bits
    for index, task in enumerate(tasks):
        before = 0
        for need in needs[index]:
            before |= ancestors[need] | 1 << need
        free = [s for s in range(COMPUTE_STREAMS) if tails[s] >= 0 and before >> tails[s] & 1]
        if task.communicates:
            stream = COLLECTIVE_STREAM
        elif free:
            stream = max(free, key=tails.__getitem__)
        else:
            stream = min(range(COMPUTE_STREAMS), key=tails.__getitem__)
        if (tail := tails[stream]) >= 0:
            before |= ancestors[tail] | 1 << tail
        ancestors.append(before)
        streams.append(stream)
        tails[stream] = index
    return streams


def _expected_ends(needs: list[set[int]]) -> list[int]:
    """For each task, the first later one that may take its memory."""
    ends = [index + 1 + OVERLAP for index in range(len(needs))]
    for index, earlier in enumerate(needs):
        for need in earlier:
            ends[need] = min(ends[need], index)
    return ends


def _pack(born: np.ndarray, dead: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Largest first, each at the lowest offset that is free throughout its life."""
    start = np.full(len(sizes), -1, np.int64)
    for row in np.argsort(-sizes, kind="stable"):
        rivals = np.flatnonzero((start >= 0) & (born < dead[row]) & (dead > born[row]))
        rivals = rivals[np.argsort(start[rivals])]
        floors = np.maximum.accumulate(np.append(0, start[rivals] + sizes[rivals]))
        fits = np.append(start[rivals] - floors[:-1] >= sizes[row], True)
        start[row] = floors[fits.argmax()]
    return start


def _fewest_waits(needs: list[set[int]], streams: list[int]) -> list[list[int]]:
    """Drops each need that the order of a stream, or another wait, already meets."""
    # A clock holds, for each stream, the last of its tasks that is known to be over.
    stream_clocks = [[-1] * STREAMS for _ in range(STREAMS)]
    task_clocks: list[list[int]] = []
    waits: list[list[int]] = [[] for _ in needs]
    for index, stream in enumerate(streams):
        clock = stream_clocks[stream]
        for need in sorted(needs[index], reverse=True):
            if clock[streams[need]] < need:
                waits[index].append(need)
                clock[:] = map(max, clock, task_clocks[need])
        clock[stream] = index
        task_clocks.append(clock.copy())
    return waits
