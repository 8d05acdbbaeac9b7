"""Plans scratch memory by lifetime: tensors that are never live together share bytes of one pool.

Both back ends use it. A step is whatever they run in order: an operation, or a list of launches.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cudacnn.kernels.tensor import Tensor

ALIGNMENT = 256  # bytes


@dataclass(frozen=True)
class BufferPlan:
    """Each array has one entry for each scratch tensor, in the order of `users`."""

    users: dict[Tensor, list[int]]  # the steps that touch each scratch tensor
    born: np.ndarray  # it is live during steps [born, dead)
    dead: np.ndarray
    start: np.ndarray  # and occupies bytes [start, end) of the pool
    end: np.ndarray

    @property
    def offsets(self) -> dict[Tensor, int]:
        return dict(zip(self.users, self.start.tolist(), strict=True))

    @property
    def pool_bytes(self) -> int:
        return int(self.end.max(initial=0))

    def previous_occupants(self, index: int) -> np.ndarray:
        """A mask of the tensors that held some of tensor `index`'s bytes before it did."""
        overlaps = (self.start < self.end[index]) & (self.end > self.start[index])
        return overlaps & (self.dead <= self.born[index])


def plan_buffers(
    steps: Iterable[Iterable[Tensor]],
    size_of: Callable[[Tensor], int],
    released_at: Sequence[int] | None = None,
) -> BufferPlan:
    """`steps` lists the tensors that each step reads or writes, and `size_of` gives their bytes.

    Persistent tensors are left out. A step's memory can be reused from the next step on, or,
    where steps overlap in time, from step `released_at[step]` on.
    """
    users: dict[Tensor, list[int]] = defaultdict(list)
    for index, tensors in enumerate(steps):
        for tensor in tensors:
            if not tensor.persistent:
                users[tensor].append(index)
    born = np.array([indices[0] for indices in users.values()], int)
    dead = np.array(
        [max(released_at[i] if released_at else i + 1 for i in used) for used in users.values()],
        int,
    )
    sizes = np.array([-(-size_of(tensor) // ALIGNMENT) * ALIGNMENT for tensor in users], np.int64)
    start = _first_fit(born, dead, sizes)
    return BufferPlan(dict(users), born, dead, start, start + sizes)


def _first_fit(born: np.ndarray, dead: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Places the largest tensor first, each at the lowest offset that is free all its life."""
    start = np.full(len(sizes), -1, np.int64)
    for row in np.argsort(-sizes, kind="stable"):
        conflicts = np.flatnonzero((start >= 0) & (born < dead[row]) & (dead > born[row]))
        conflicts = conflicts[np.argsort(start[conflicts])]
        gap_starts = np.maximum.accumulate(np.append(0, start[conflicts] + sizes[conflicts]))
        fits = np.append(start[conflicts] - gap_starts[:-1] >= sizes[row], True)
        start[row] = gap_starts[fits.argmax()]
    return start
