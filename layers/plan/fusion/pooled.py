"""Fuses a 1 x 1 convolution with the 3 x 3 max pooling after it; see kernels/ops/pooled.py."""

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.plan.fusion.pairs import (
    Dataflow,
    are_working,
    fuse_pairs,
    is_1x1,
    run_together,
    stages,
)

POOLINGS = [ops.Pooling("max", ops.Window((1, 3, 3), (1, 2, 2), (0, p, p))) for p in (0, 1)]
RELU = ops.Function("relu")


def fuse_pooled_convs(program: ops.Program) -> list[ops.Op]:
    fused = fuse_pairs(program, _pooled_conv)
    for op in program:
        if isinstance(op, ops.PointwiseGradient) and op.dx and _only_unpools(op, op.dx):
            match sorted(Dataflow(fused).readers[op.dx], key=lambda reader: type(reader).__name__):
                case [ops.ConvInputGradient() as dgrad, ops.ConvWeightGradient() as wgrad] if (
                    dgrad.dy is wgrad.dy is op.dx and _are_plain(dgrad, wgrad)
                ):
                    fused = run_together(fused, ops.PooledGradients(op, dgrad, wgrad))
    return fused


def _pooled_conv(conv: ops.Op, pool: ops.Op, link: Tensor) -> list[ops.Op]:
    match conv, pool:
        case (
            ops.Conv(second_source=None, consumer=None),
            ops.Pointwise(
                function=ops.IDENTITY | ops.Function("relu"), statistics=None, pooled_x=None
            ),
        ) if (
            pool.pooling in POOLINGS
            and stages(pool).keys() <= {"pooling", "function"}
            and stages(conv).keys() <= {"shift"}
            and conv.writes() == [link]
            and are_working(pool.y)
            and _fits(conv)
        ):
            return [ops.PooledConv(conv, pool)]
    return []


def _only_unpools(op: ops.PointwiseGradient, dx: Tensor) -> bool:
    if not (op.unpooling and op.unpooling.pooling in POOLINGS and are_working(op.dy)):
        return False
    is_plain = op.writes() == [dx] and not (op.scaling or dx.persistent)
    return is_plain and _at_most_rectifies(op.activation, op.activation.y)


def _are_plain(dgrad: ops.ConvInputGradient, wgrad: ops.ConvWeightGradient) -> bool:
    if dgrad.addend or dgrad.consumer or dgrad.through_statistics or wgrad.accumulate:
        return False
    is_alike = dgrad.dx.shape == wgrad.x.shape and _fits(dgrad) and _fits(wgrad)
    return is_alike and _at_most_rectifies(dgrad.activation, wgrad.x)


def _at_most_rectifies(activation: ops.ActivationBackward, y: Tensor | None) -> bool:
    is_relu = activation.function == RELU and y is not None and activation.y is y
    return activation == ops.NO_ACTIVATION or (is_relu and not activation.dropout)


def _fits(op: ops.ConvPass) -> bool:
    """Whether the kernels take its shape. With few outputs, most of their work would be padding."""
    x, y, _ = ops.conv_tensors(op)
    outputs = range(ops.Pooled.MAX_OUTPUTS // 2, ops.Pooled.MAX_OUTPUTS + 1, 8)
    is_small = x.channels <= ops.Pooled.MAX_INPUTS and y.channels in outputs
    return is_small and x.shape[1] == 1 and is_1x1(op)
