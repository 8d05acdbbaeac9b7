"""Assigns a program's tasks to streams, and its scratch tensors to offsets in one pool.

Reusing memory is a dependency just as sharing a tensor is, so both become waits on events.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from cudacnn.kernels.buffers import plan_buffers
from cudacnn.kernels.cuda.launch import Call, GpuTarget, Launch
from cudacnn.kernels.cuda.runtime.tasks import Task, lower, tensors_of
from cudacnn.kernels.ops import Program, Update
from cudacnn.kernels.tensor import Tensor

COMPUTE_STREAMS = 4
# Every rank must run its collectives in the same order.
# Updates share this stream, so that no other work queues behind them.
COLLECTIVE_STREAM = COMPUTE_STREAMS
STREAMS = COMPUTE_STREAMS + 1
# A task's memory is reused only this many tasks later, unless one of those depends on it anyway.
# That lets wgrad overlap with the next layer's work; a larger number would only grow the pool.
OVERLAP = 3


class Schedule(Struct, frozen=True):
    tasks: list[Task]
    streams: list[int]
    waits: list[list[int]]  # for each task, the earlier ones on other streams that it waits for
    offsets: dict[Tensor, int]
    scratch_bytes: int


class Node(Struct, frozen=True):
    """A call's place in a CUDA graph."""

    needs: list[int]  # the earlier calls that it waits for, less those that another of them implies
    priority: int  # lower numbers go first, and 0 is the default


def schedule(program: Program, target: GpuTarget) -> Schedule:
    tasks = [part for task in lower(program, target) for part in _reductions_apart(task)]
    needs = _dependencies(tasks)
    streams = _choose_streams(tasks, needs)
    buffers = plan_buffers(
        (task.tensors for task in tasks), target.bytes, _memory_release_points(needs)
    )

    # A tensor's first writer waits for the last users, on each stream, of the bytes that it takes.
    last_users = {t: {streams[i]: i for i in used}.values() for t, used in buffers.users.items()}
    for tensor, occupants in buffers.previous_occupants().items():
        needs[buffers.users[tensor][0]].update(*map(last_users.__getitem__, occupants))

    waits = _fewest_waits(needs, streams)
    return Schedule(tasks, streams, waits, buffers.offsets, buffers.pool_bytes)


def graph_nodes(plan: Schedule) -> list[Node]:
    """A node for each call, ordered as the schedule's streams and waits order them."""
    nodes: list[Node] = []
    ancestors: list[int] = []  # for each node, a bit set
    last_nodes: list[int] = []  # by task
    tails: dict[int, int] = {}  # the last node of each stream
    for task, stream, waits in zip(plan.tasks, plan.streams, plan.waits, strict=True):
        awaited, priority = [last_nodes[wait] for wait in waits], _priority(task)
        for _ in task.calls:
            needs = [*awaited, tails[stream]] if stream in tails else awaited
            implied = functools.reduce(operator.or_, (ancestors[need] for need in needs), 0)
            ancestors.append(implied | sum(1 << need for need in needs))
            tails[stream], awaited = len(nodes), []
            nodes.append(Node(sorted(n for n in needs if not implied >> n & 1), priority))
        last_nodes.append(tails[stream])
    return nodes


def _reductions_apart(task: Task) -> list[Task]:
    """Where one kernel takes both gradients, wgrad's reductions become a task of their own.

    The readers of dx then need not wait for them.
    """
    calls, reductions = task.calls.copy(), list[Call]()
    while isinstance(calls[-1], Launch) and calls[-1].reduces_wgrad:
        reductions.insert(0, calls.pop())
    reduced = {tensor for call in reductions for tensor in tensors_of(call)}
    if not reduced or all(each.persistent or each in reduced for each in task.op.writes()):
        return [task]
    writes = [tensor for tensor in task.writes if tensor in reduced]
    return [Task(task.op, calls, task.reads, task.writes), Task(task.op, reductions, [], writes)]


def _priority(task: Task) -> int:
    """The longest chain goes first, then what only the update needs, such as wgrad."""
    if isinstance(task.op, Update):
        return 0
    results = set(task.op.writes()).intersection(task.writes)  # without its workspaces
    return -1 if all(tensor.persistent for tensor in results) else -2


def _dependencies(tasks: Sequence[Task]) -> list[set[int]]:
    """For each task, the earlier ones with which it has a RAW, WAW or WAR hazard."""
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
    """Queues a task behind its latest ancestor, or else on the least recently used stream."""
    streams: list[int] = []
    tails = [-1] * STREAMS
    ancestors: list[int] = []  # for each task, a bit set
    for index, task in enumerate(tasks):
        before = 0
        for need in needs[index]:
            before |= ancestors[need] | 1 << need
        free = [s for s in range(COMPUTE_STREAMS) if tails[s] >= 0 and before >> tails[s] & 1]
        if task.communicates or isinstance(task.op, Update):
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


def _memory_release_points(needs: list[set[int]]) -> list[int]:
    """For each task, the index of the first task that may reuse its memory."""
    ends = [index + 1 + OVERLAP for index in range(len(needs))]
    for index, earlier in enumerate(needs):
        for need in earlier:
            ends[need] = min(ends[need], index)
    return ends


def _fewest_waits(needs: list[set[int]], streams: list[int]) -> list[list[int]]:
    """Drops each dependency that stream order or another wait already implies."""
    # Vector clocks: for each stream, the last of its tasks that is known to have finished.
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
