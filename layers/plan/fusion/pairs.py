"""What fusion rules share: ways to find and replace operations, and a Pointwise's stages."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor

# The order in which both Pointwise and Conv apply their optional stages.
STAGES = ("scale", "shift", "addend", "pooling", "function", "dropout")

# Given a producer, a consumer and the tensor that links them, returns their replacement, or [].
Rule = Callable[[ops.Op, ops.Op, Tensor], list[ops.Op]]
# The operations that take each one's place. An empty list removes it.
Replacements = dict[ops.Op, list[ops.Op]]


class Dataflow:
    """The operation that writes each tensor, and those that read it."""

    def __init__(self, program: ops.Program) -> None:
        self.writers = {tensor: op for op in program for tensor in op.writes()}
        self.readers: dict[Tensor, list[ops.Op]] = defaultdict(list)
        for op in program:
            for tensor in op.reads():
                self.readers[tensor].append(op)


def count_readers(program: Iterable[ops.Op]) -> Counter[Tensor]:
    return Counter([tensor for op in program for tensor in op.reads()])


def rewritten(program: ops.Program, replacements: Replacements) -> list[ops.Op]:
    return [new for op in program for new in replacements.get(op, [op])]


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


def run_together(program: list[ops.Op], group: ops.Group) -> list[ops.Op]:
    """Puts a group in the place of its first part, after whatever its other parts depend on.

    If one of those operations depends on a part in turn, the program is returned as it was.
    """
    start, *_, end = sorted(map(program.index, group.parts))
    before: list[ops.Op] = []
    after, later_parts = program[end + 1 :], []
    for op in reversed(program[start : end + 1]):
        is_needed = any(_depends(later, op) for later in before)
        if op in group.parts:
            if is_needed:
                return program
            later_parts.append(op)
        elif is_needed or any(_depends(part, op) for part in later_parts):
            before.insert(0, op)
        else:
            after.insert(0, op)
    return [*program[:start], *before, group, *after]


def _depends(later: ops.Op, earlier: ops.Op) -> bool:
    """Whether either writes a tensor that the other reads or writes."""
    written, overwritten = set(earlier.writes()), set(later.writes())
    return bool(written.intersection(later.reads()) or overwritten & {*written, *earlier.reads()})


def is_1x1(op: ops.ConvPass) -> bool:
    """Whether the pass is a plain GEMM over WORKING maps."""
    x, y, _ = ops.conv_tensors(op)
    is_plain = ops.is_dense(op) and op.window == ops.Window()
    return is_plain and x.shape[:4] == y.shape[:4] and are_working(x, y)


def are_working(*maps: Tensor | None) -> bool:
    return all(each.dtype is Real.WORKING for each in maps if each)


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
