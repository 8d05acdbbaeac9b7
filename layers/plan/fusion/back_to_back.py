"""Fuses the 1 x 1 convolutions on either side of a wide map; see kernels/ops/back_to_back.py.

Such a map lies between two bottleneck blocks, and inside a ConvNeXt block. Fusing saves one read
of it in each direction.
"""

from collections import defaultdict
from collections.abc import Iterator

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.plan.fusion.pairs import are_working, is_1x1, run_together

MIN_WIDE_SIZE = 1 << 23  # elements; L2 holds a smaller map from one kernel to the next
NARROW = ops.BackToBack.MAX_NARROW


def fuse_back_to_back(program: list[ops.Op]) -> list[ops.Op]:
    fused: set[ops.Op] = set()
    for group in (*_fprops(program), *_gradients(program)):
        if fused.isdisjoint(group.parts):
            fused.update(group.parts)
            program = run_together(program, group)
    return program


def _fprops(program: ops.Program) -> Iterator[ops.Group]:
    convs = [op for op in program if isinstance(op, ops.Conv) and not op.consumer and is_1x1(op)]
    widening = {conv.y: conv for conv in convs if _widens(conv)}
    for second in convs:
        narrows = second.y.channels <= min(second.x.channels, 2 * NARROW)
        if second.x in widening and narrows and not second.second_source:
            yield ops.BackToBackConvs(widening[second.x], second)


def _widens(conv: ops.Conv) -> bool:
    is_plain = conv.function in ops.BackToBack.FUNCTIONS and not (conv.dropout or conv.statistics)
    others = conv.addend, conv.preactivation, conv.second_source
    fits = _is_wide(conv.y) and _are_narrow(conv.x, conv.second_source)
    return is_plain and fits and are_working(*others)


def _gradients(program: ops.Program) -> Iterator[ops.Group]:
    wgrads: dict[Tensor, list[ops.ConvWeightGradient]] = defaultdict(list)  # by their dy
    for op in program:
        if isinstance(op, ops.ConvWeightGradient) and is_1x1(op) and not op.accumulate:
            wgrads[op.dy].append(op)
    for dgrad in program:
        if not (isinstance(dgrad, ops.ConvInputGradient) and _widens_gradient(dgrad)):
            continue
        firsts = [each for each in wgrads[dgrad.dx] if _are_narrow(each.x)][:2]
        if not _are_narrow(*(each.x for each in firsts)):
            del firsts[1]
        for wgrad in wgrads[dgrad.dy]:  # branches that are summed share their dy
            if firsts and wgrad.x.shape == dgrad.dx.shape and dgrad.activation.y in (None, wgrad.x):
                yield ops.BackToBackGradients(wgrad, dgrad, *firsts)


def _widens_gradient(dgrad: ops.ConvInputGradient) -> bool:
    activation, addend = dgrad.activation, dgrad.addend
    if dgrad.consumer or dgrad.through_statistics or activation.dropout:
        return False
    is_plain = activation.function in ops.BackToBack.FUNCTIONS and dgrad.addend_stride <= 2
    is_plain &= not (addend and dgrad.preactivation) and are_working(addend, dgrad.preactivation)
    fits = _is_wide(dgrad.dx) and _are_narrow(dgrad.dy)
    return is_plain and fits and is_1x1(dgrad)


def _is_wide(x: Tensor) -> bool:
    fits = NARROW < x.channels <= ops.BackToBack.MAX_WIDE and x.channels % 8 == 0
    return fits and x.shape[1] == 1 and x.size >= MIN_WIDE_SIZE


def _are_narrow(*maps: Tensor | None) -> bool:
    given = list(filter(None, maps))
    return all(each.channels * len(given) <= NARROW for each in given)
