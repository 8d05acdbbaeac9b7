"""Rewrite rules that merge neighbouring operations, so that fewer bytes move."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor

# The order in which both Pointwise and Conv apply their optional stages.
STAGES = ("scale", "shift", "addend", "pooling", "function", "dropout")


def fuse(program: ops.Program, needs_gradient: Collection[Tensor]) -> list[ops.Op]:
    # Chains first: an activation is cheaper after the pooling than in the convolution before it.
    fused = list(program)
    for rule in _chain, _into_product:
        readers = Counter(tensor for op in fused for tensor in op.reads())
        slots: list[list[ops.Op]] = []
        written_in: dict[Tensor, int] = {}
        for op in fused:
            slot = [op]
            for link in op.reads():
                if readers[link] == 1 and link in written_in and not link.persistent:
                    earlier = slots[written_in[link]]
                    if merged := rule(earlier[-1], op, link, needs_gradient):
                        earlier.pop()
                        slot = merged
                        break
            written_in.update(dict.fromkeys(slot[-1].writes(), len(slots)))
            slots.append(slot)
        fused = [op for slot in slots for op in slot]
    return _with_moments(fused)


def _stages(op: ops.Op) -> dict[str, Any]:
    values = {stage: getattr(op, stage, None) for stage in STAGES}
    if isinstance(op, ops.Conv):
        values["shift"] = op.bias
    return {stage: value for stage, value in values.items() if value not in (None, ops.IDENTITY)}


def _reading(op: ops.Op, link: Tensor) -> ops.Pointwise | None:
    """`op` as a Pointwise whose x, and nothing else, is `link`."""
    if not isinstance(op, ops.Pointwise) or op.x is op.addend:
        return None
    if op.addend is link and not (op.scale or op.shift):
        return replace(op, x=link, addend=op.x)
    return op if op.x is link else None


def _in_order(first: Iterable[str], second: Iterable[str]) -> bool:
    return max(map(STAGES.index, first), default=-1) < min(map(STAGES.index, second))


def _chain(
    first: ops.Op, consumer: ops.Op, link: Tensor, needs_gradient: Collection[Tensor]
) -> list[ops.Op]:
    second = _reading(consumer, link)
    if not (second and isinstance(first, ops.Pointwise)):
        return []
    earlier, later = _stages(first), _stages(second)
    commutes = (
        list(later) == ["pooling"] and second.pooling and second.pooling.mode in ("max", "min")
    )
    if not _in_order(earlier.keys() - ({"function"} if commutes else set()), later):
        return []
    merged = replace(first, y=second.y, argmax=first.argmax or second.argmax, **later)
    return [merged] if merged.function.backward_from_output or not merged.pooling else []


def _into_product(
    first: ops.Op, consumer: ops.Op, link: Tensor, needs_gradient: Collection[Tensor]
) -> list[ops.Op]:
    second = _reading(consumer, link)
    match first, consumer:
        case ops.Conv(), _ if second and not second.pooling:
            return _into_conv(first, second, second.y in needs_gradient)
        case ops.ConvInputGradient(addend=None, activation=ops.NO_ACTIVATION), ops.Pointwise() if (
            second
        ):
            return [replace(first, dx=second.y, addend=second.addend)]
        case ops.Gather(addend=None), ops.Pointwise() if second and type(first) is ops.Gather:
            return [replace(first, y=second.y, addend=second.addend)]
        case (
            ops.ConvInputGradient(activation=ops.NO_ACTIVATION),
            ops.PointwiseGradient(
                dx=Tensor() as dx, x=None, scale=None, pooling=None, d_addend=None, d_shift=None
            ),
        ):
            return [replace(first, dx=dx, activation=consumer.activation)]
    return []


def _into_conv(conv: ops.Conv, second: ops.Pointwise, needs_gradient: bool) -> list[ops.Op]:
    # A gradient would need the product itself, which fusing never stores.
    if needs_gradient and (
        second.scale or second.shift or not second.function.backward_from_output
    ):
        return []
    earlier, later, before = _stages(conv), _stages(second), []
    if conv.bias and second.scale and second.shift and list(earlier) == ["shift"]:
        if conv.bias.shape != second.scale.shape:
            return []
        scaled, later["shift"] = conv.bias.like(conv.bias.name), conv.bias.like(conv.bias.name)
        before = [
            ops.Merge(conv.bias, second.scale, scaled, "product"),
            ops.Merge(scaled, second.shift, later["shift"]),
        ]
    elif not _in_order(earlier, later):
        return []
    later["bias"] = later.pop("shift", conv.bias)
    return [*before, replace(conv, y=second.y, **later)]


def _with_moments(program: list[ops.Op]) -> list[ops.Op]:
    """Has each batch norm's moments summed by whatever writes its input."""
    fused: list[ops.Op] = []
    written_in: dict[Tensor, tuple[int, ops.Conv | ops.Pointwise]] = {}
    for op in program:
        if isinstance(op, ops.Statistics) and op.x in written_in:
            index, writer = written_in.pop(op.x)
            fused[index] = replace(writer, statistics=op)
            continue
        if isinstance(op, ops.Conv | ops.Pointwise):
            written_in[op.y] = len(fused), op
        fused.append(op)
    return fused


def hoist(program: ops.Program, fixed: Iterable[Tensor]) -> tuple[list[ops.Op], list[ops.Op]]:
    """Splits off the operations that read only `fixed` tensors, which need to run just once."""
    known, once, always = set(fixed), [], []
    for op in program:
        if all(tensor in known or tensor.initial is not None for tensor in op.reads()):
            for tensor in op.writes():
                tensor.persistent = True
                known.add(tensor)
            once.append(op)
        else:
            always.append(op)
    return once, always
