"""Plans scratch memory by lifetime: tensors that are never live together share bytes of one pool.

Both back ends use it. A step is whatever they run in order: an operation, or a list of launches.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from msgspec import Struct

from cudacnn.kernels.tensor import Tensor, ceil_div

ALIGNMENT = 256  # bytes
FOREVER = 2**62  # past every step and every offset


class BufferPlan(Struct, frozen=True):
    users: dict[Tensor, list[int]]  # the steps that touch each scratch tensor, by first use
    offsets: dict[Tensor, int]
    sizes: dict[Tensor, int]  # in bytes, rounded up to the alignment

    @property
    def pool_bytes(self) -> int:
        return max((offset + self.sizes[t] for t, offset in self.offsets.items()), default=0)

    def previous_occupants(self) -> dict[Tensor, list[Tensor]]:
        """For each tensor, those that were the last to hold some of its bytes."""
        starts = [0]  # of the pool's ranges of bytes
        holders: list[Tensor | None] = [None]  # the latest, of each range
        previous = {}
        for tensor, start in self.offsets.items():
            end = start + self.sizes[tensor]
            first, last = bisect_right(starts, start) - 1, bisect_left(starts, end)
            previous[tensor] = [holder for holder in holders[first:last] if holder]
            inside = slice(bisect_left(starts, start), bisect_right(starts, end))
            starts[inside], holders[inside] = (start, end), (tensor, holders[inside.stop - 1])
        return previous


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
    born = [used[0] for used in users.values()]
    dead = [
        max(map(released_at.__getitem__, used)) if released_at else used[-1] + 1
        for used in users.values()
    ]
    sizes = {tensor: ceil_div(size_of(tensor), ALIGNMENT) * ALIGNMENT for tensor in users}
    offsets = _first_fit(born, dead, list(sizes.values()))
    return BufferPlan(dict(users), dict(zip(users, offsets, strict=True)), sizes)


def _first_fit(born: list[int], dead: list[int], sizes: list[int]) -> list[int]:
    """Places the largest tensor first, each at the lowest offset that is free all its life."""
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    # A sentinel comes first. It is always live, ends at offset 0 and starts past all the others.
    births, deaths = np.array(
        [[-1, *(born[i] for i in order)], [FOREVER, *(dead[i] for i in order)]]
    )
    starts, ends = np.full(len(births), FOREVER), np.zeros(len(births), np.int64)
    offsets = [0] * len(sizes)
    for count, index in enumerate(order, 1):
        live = (births[:count] < dead[index]) & (deaths[:count] > born[index])
        gap_starts, gap_ends = ends[:count][live], starts[:count][live]
        # Once both are sorted, the n-th end and the n-th start bound a gap, or else they cross.
        gap_starts.sort()
        gap_ends.sort()
        offsets[index] = offset = int(gap_starts[(gap_ends - gap_starts >= sizes[index]).argmax()])
        starts[count], ends[count] = offset, offset + sizes[index]
    return offsets
