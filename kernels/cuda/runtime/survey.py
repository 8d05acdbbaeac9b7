"""Counts the launches, bytes, FLOPs and memory of programs on a GPU, without needing one."""

from collections.abc import Sequence

from msgspec import Struct

from cudacnn.kernels.cuda.launch import Call, Collective, Fft, GpuTarget, Launch
from cudacnn.kernels.cuda.runtime.memory import allocation_bytes
from cudacnn.kernels.cuda.runtime.schedule import Schedule, schedule
from cudacnn.kernels.cuda.runtime.tasks import Task, tensors_of
from cudacnn.kernels.ops import (
    Augment,
    DualStep,
    LoadFeatures,
    Loss,
    NextBatch,
    Op,
    Program,
    SmallHead,
    SparsityPenalty,
    Update,
)
from cudacnn.kernels.tensor import Arena, Tensor

H100 = GpuTarget(capability=90, multiprocessors=132, shared_bytes=227 * 1024, tier="mma")


class Cost(Struct, frozen=True):
    launches: int
    bytes_moved: int
    flops: int


class Survey(Struct, frozen=True):
    programs: list[Cost]
    persistent_bytes: int
    scratch_bytes: int

    @property
    def footprint(self) -> int:
        return self.persistent_bytes + self.scratch_bytes


def survey(programs: Sequence[Program], target: GpuTarget) -> Survey:
    schedules = [schedule(program, target) for program in programs]
    costs = []
    for plan in schedules:
        steps = [(task, call) for task in plan.tasks for call in task.calls]
        moved = sum(bytes_moved(task, call, target) for task, call in steps)
        costs.append(Cost(len(steps), moved, sum(flops(call) for _, call in steps)))
    persistent = sum(allocation_bytes(each, target) for each in persistent_allocations(schedules))
    return Survey(costs, persistent, scratch_bytes(schedules))


def persistent_allocations(schedules: Sequence[Schedule]) -> list[Tensor | Arena]:
    tensors = (tensor for plan in schedules for task in plan.tasks for tensor in task.tensors)
    return list(dict.fromkeys(tensor.arena or tensor for tensor in tensors if tensor.persistent))


def scratch_bytes(schedules: Sequence[Schedule]) -> int:
    return max((plan.scratch_bytes for plan in schedules), default=0)


def kernel_name(call: Call) -> str:
    return call.kernel if isinstance(call, Launch) else "cuFFT" if isinstance(call, Fft) else "NCCL"


def flops(call: Call) -> int:
    return call.flops if isinstance(call, Launch) else 0


def bytes_moved(task: Task, call: Call, target: GpuTarget) -> int:
    """Counts each tensor argument once. Of a data set, queue or log, only the rows in use count."""
    if isinstance(call, Collective):
        return 4 * call.count
    sizes = {tensor: target.bytes(tensor) for tensor in tensors_of(call)}
    rows = _rows_visited(task.op)
    return sum(size // t.shape[0] * rows[t] if t in rows else size for t, size in sizes.items())


def _rows_visited(op: Op) -> dict[Tensor, int]:
    match op:
        case Augment():
            return {op.images: op.views.size}
        case LoadFeatures():
            return {op.table: op.views.size}
        case NextBatch():
            return dict.fromkeys(op.queues, 1)
        case Loss(target_table=Tensor() as table):
            return {op.log: 1, table: 2 * op.targets.size}
        case Loss() | SparsityPenalty():
            return {op.log: 1}
        case SmallHead():
            return _rows_visited(op.loss)
        case Update(average=None):
            idle = [index for index, rule in enumerate(op.rules) if rule.kind == "none"]
            arenas = op.gradients, op.values, op.working, op.momentum, op.second_moment
            return {arena.parts[index]: 0 for arena in arenas if arena for index in idle}
        case DualStep():
            return {op.duals: 1}
    return {}
