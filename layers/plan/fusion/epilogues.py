"""Moves element-wise work into the operation that produces its input.

These passes see the forward and the backward pass together. A tensor that a gradient reads has a
second reader, so it is always stored.
"""

from collections.abc import Callable

from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.plan.fusion.pairs import fuse_pairs, in_order, pointwise_of, stages
from cudacnn.layers.plan.lowering import fold_bias

Writer = ops.Conv | ops.Pointwise
Reader = ops.Pointwise | ops.Statistics


def fuse_epilogues(program: ops.Program) -> list[ops.Op]:
    return _fuse_into_writers(fuse_pairs(program, _epilogue), _keep_preactivation)


def _epilogue(first: ops.Op, consumer: ops.Op, link: Tensor) -> list[ops.Op]:
    if second := pointwise_of(consumer, link):
        if any(tensor and tensor.dtype is not link.dtype for tensor in (second.addend, second.y)):
            return []
        only_adds = list(stages(second)) == ["addend"]
        match first:
            case ops.Conv() if not second.pooling:
                return _into_conv(first, second)
            case ops.ConvInputGradient(addend=None, activation=ops.NO_ACTIVATION) if only_adds:
                return [replace(first, dx=second.y, addend=second.addend)]
            # A sum whose x is dx comes straight after, so nothing has read d_gamma or d_beta yet.
            case ops.LayerNormGradient(addend=None) if (
                only_adds and second is consumer and link is first.dx
            ):
                return [replace(first, dx=second.y, addend=second.addend)]
            case ops.Gather(addend=None) | ops.Broadcast(addend=None) if only_adds:
                return [replace(first, y=second.y, addend=second.addend)]
    match first, consumer:
        case (
            ops.ConvInputGradient(activation=ops.NO_ACTIVATION),
            ops.PointwiseGradient(
                dx=Tensor() as dx,
                preactivation=None | ops.Preactivation(scale=None, shift=None, addend=None),
                unpooling=None,
                scaling=None,
                d_addend=None,
                d_shift=None,
            ) as gradient,
        ):
            return [replace(first, dx=dx, activation=gradient.activation, preactivation=gradient.x)]
    return []


def _into_conv(conv: ops.Conv, second: ops.Pointwise) -> list[ops.Op]:
    earlier, later = stages(conv), stages(second)
    if conv.weights.shape[0] > 1 and (second.scale or second.shift):
        return []  # unshared filters take a bias for each position
    folding: list[ops.Op] = []
    if conv.bias and list(earlier) == ["shift"] and (second.scale or second.shift):
        folding, later["shift"] = fold_bias(conv.bias, second.scale, second.shift)
    elif not in_order(earlier, later):
        return []
    later["bias"] = later.pop("shift", conv.bias)
    return [*folding, replace(conv, y=second.y, **later)]


def _keep_preactivation(conv: ops.Op, op: ops.Op) -> ops.Op | None:
    """Fuses a function such as GELU, whose gradient reads its input. The epilogue stores both."""
    if (
        isinstance(conv, ops.Conv)
        and isinstance(op, ops.Pointwise)
        and ops.is_dense(conv)
        and in_order(stages(conv), ["function"])
        and op.x.dtype is op.y.dtype
        and stages(op).keys() <= {"function", "dropout"}
        and not op.function.backward_from_output
    ):
        return replace(conv, y=op.y, preactivation=op.x, **stages(op))
    return None


def fuse_statistics(program: ops.Program) -> list[ops.Op]:
    """Takes a batch norm's statistics in the same pass that writes their input."""
    return _fuse_into_writers(program, _sum_moments)


def _sum_moments(writer: Writer, op: ops.Op) -> ops.Op | None:
    if not isinstance(op, ops.Statistics):
        return None
    if not all(tensor is op.x or tensor.persistent for tensor in op.reads()):
        return None  # a computed gamma, say, might not be ready as early as x is
    if not isinstance(op, ops.ConvStatistics):
        return replace(writer, statistics=op)
    is_norm_and_relu = list(stages(writer)) == ["scale", "shift", "function"]
    if isinstance(writer, ops.Pointwise) and is_norm_and_relu and writer.function.name == "relu":
        return replace(op, producer=writer)
    return None


def _fuse_into_writers(
    program: ops.Program, rule: Callable[[Writer, ops.Op], ops.Op | None]
) -> list[ops.Op]:
    """Offers `rule` each operation with the writer of its x. The result takes the writer's place.

    Unlike in `fuse_pairs`, x may have other readers, so the result must still store it.
    """
    fused: list[ops.Op] = []
    written_in: dict[Tensor, tuple[int, Writer]] = {}
    for op in program:
        if isinstance(op, Reader) and op.x in written_in:
            index, writer = written_in[op.x]
            if both := rule(writer, op):
                fused[index] = both
                del written_in[op.x]
                continue
        if isinstance(op, Writer):
            written_in[op.y] = len(fused), op
        fused.append(op)
    return fused
