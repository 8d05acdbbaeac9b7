"""Lowers operations to calls, and lists the tensors that those calls may read and write."""

from collections.abc import Iterator

from msgspec import Struct

from cudacnn.kernels.backend import TooLarge
from cudacnn.kernels.cuda.launch import (
    Call,
    Collective,
    Fft,
    GpuTarget,
    TiledMap,
    WindowMap,
    arena_offsets,
    calls,
    stored_size,
)
from cudacnn.kernels.cuda.runtime import launchers  # noqa: F401  (fills `calls`)
from cudacnn.kernels.ops import Augment, LoadFeatures, Op, Program
from cudacnn.kernels.tensor import Arena, Tensor

INDEX_LIMIT = 2**31


class Task(Struct, frozen=True, eq=False):
    """One operation's calls, which run in order on one stream."""

    op: Op
    calls: list[Call]
    reads: list[Tensor]
    writes: list[Tensor]

    @property
    def tensors(self) -> list[Tensor]:
        return self.reads + self.writes

    @property
    def communicates(self) -> bool:
        return any(isinstance(call, Collective) for call in self.calls)


def tensors_of(call: Call) -> Iterator[Tensor]:
    if isinstance(call, Fft):
        yield from (call.planes, call.spectrum)
    elif isinstance(call, Collective):
        yield call.first
    else:
        for argument in call.arguments:
            if isinstance(argument, Tensor):
                yield argument
            elif isinstance(argument, Arena):
                yield from argument.parts
            elif isinstance(argument, TiledMap | WindowMap):
                yield argument.tensor


def _require_indexable(op: Op, tensors: list[Tensor]) -> None:
    """Kernels index in 32 bits, except into the stored images and cached features."""
    exempt = op.images if isinstance(op, Augment) else None
    exempt = op.table if isinstance(op, LoadFeatures) else exempt
    sizes = {tensor.name: stored_size(tensor) for tensor in tensors if tensor is not exempt}
    for arena in {tensor.arena for tensor in tensors if tensor.arena}:
        if len(arena.parts) <= len(tensors):  # the operation may cover the whole arena
            sizes[f"The arena of {arena.parts[0].name}"] = arena_offsets(arena)[-1]
    for name, size in sizes.items():
        if size >= INDEX_LIMIT:
            raise TooLarge(
                f"{name} has {size:,} elements, and the CUDA kernels index fewer than "
                f"{INDEX_LIMIT:,}. Use a smaller batch, image or layer."
            )


def lower(program: Program, target: GpuTarget) -> list[Task]:
    tasks = []
    for op in program:
        reads, writes = op.reads(), op.writes()
        _require_indexable(op, reads + writes)
        lowered, named = calls(op, target), {*reads, *writes}
        # Workspaces, counters and tables that the launcher added. Assume that all are written.
        workspace = list(dict.fromkeys(t for c in lowered for t in tensors_of(c) if t not in named))
        _require_indexable(op, workspace)
        if lowered:
            tasks.append(Task(op, lowered, reads, writes + workspace))
    return tasks
