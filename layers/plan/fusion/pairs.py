"""What fusion rules share: the walk over producers and consumers, and a Pointwise's stages."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor

# The order in which both Pointwise and Conv apply their optional stages.
STAGES = ("scale", "shift", "addend", "pooling", "function", "dropout")

# Given a producer, a consumer and the tensor that links them, returns their replacement, or [].
Rule = Callable[[ops.Op, ops.Op, Tensor], list[ops.Op]]


def count_readers(program: Iterable[ops.Op]) -> Counter[Tensor]:
    return Counter([tensor for op in program for tensor in op.reads()])


def fuse_pairs(program: ops.Program, rule: Rule, early: bool = False) -> list[ops.Op]:
    """Offers `rule` each scratch tensor with one reader. Its result runs in the reader's place.

    With `early` it runs in the writer's place, so the reader's other inputs must be ready by then.
    """
    readers = count_readers(program)
    slots: list[list[ops.Op]] = []
    written_in: dict[Tensor, int] = {}
    for op in program:
        slot, place = [op], len(slots)
        for link in op.reads():
            if readers[link] == 1 and link in written_in and not link.persistent:
                earlier = slots[written_in[link]]
                if fused := rule(earlier[-1], op, link):
                    earlier.pop()
                    slot, place = fused, written_in[link] if early else place
                    break
        written_in.update(dict.fromkeys(slot[-1].writes(), place))
        slots.append([])
        slots[place] += slot
    return [op for slot in slots for op in slot]


def run_together(program: list[ops.Op], group: ops.Op) -> list[ops.Op]:
    """Puts a group in place of its parts. Operations between them that depend on one move after it.

    If another part depends on such an operation in turn, the program is returned as it was.
    """
    parts = group.unfused()
    start, *_, end = sorted(map(program.index, parts))
    before, after = program[:start], [group]
    read: set[Tensor] = set()  # by the parts so far and by what has moved after them
    written: set[Tensor] = set()
    for op in program[start : end + 1]:
        if op in parts:
            if any(_depends(op, set(moved.reads()), set(moved.writes())) for moved in after[1:]):
                return program
        elif _depends(op, read, written):
            after.append(op)
        else:
            before.append(op)
            continue
        read.update(op.reads())
        written.update(op.writes())
    return before + after + program[end + 1 :]


def _depends(op: ops.Op, read: set[Tensor], written: set[Tensor]) -> bool:
    """Whether it must follow operations that read and write those tensors."""
    return not (written.isdisjoint(op.reads() + op.writes()) and read.isdisjoint(op.writes()))


def stages(op: ops.Pointwise | ops.Conv) -> dict[str, Any]:
    """The stages that are in use, by field. A convolution's bias is its shift."""
    values = {stage: getattr(op, stage, None) for stage in STAGES}
    if isinstance(op, ops.Conv):
        values["shift"] = op.bias
    return {stage: value for stage, value in values.items() if value not in (None, ops.IDENTITY)}


def in_order(first: Iterable[str], second: Iterable[str]) -> bool:
    return max(map(STAGES.index, first), default=-1) < min(map(STAGES.index, second))


def pointwise_of(op: ops.Op, link: Tensor) -> ops.Pointwise | None:
    """`op` as a Pointwise that reads `link` as its x and in no other way, if it can be one."""
    if not isinstance(op, ops.Pointwise) or op.x is op.addend or link in (op.scale, op.shift):
        return None
    if op.addend is link and not (op.scale or op.shift):
        return replace(op, x=link, addend=op.x)
    return op if op.x is link else None
