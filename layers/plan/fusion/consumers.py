"""Pairs an operation with the only reader of its result, as its `consumer`; see ops.Producer.

On a GPU, each pair saves a pass over memory:

    convolution, 2 x 2 max pooling      the epilogue pools, and the full-size output is never stored
    dgrad, that pooling's gradient      the epilogue unpools
    batch norm's gradient, the same     its last pass unpools
    dgrad, batch norm's gradient        the epilogue takes the derivative, and the two sums
    a shortcut's batch norm, the sum    the sum normalises its addend
"""

from typing import Any

from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.plan.fusion.pairs import fuse_pairs, in_order, stages

MAX_2X2 = ops.Pooling("max", ops.Window((1, 2, 2), (1, 2, 2)))


def fuse_consumers(program: ops.Program) -> list[ops.Op]:
    # An operation gets its own consumer and outputs before it becomes another's consumer.
    # Gradients run early, which keeps each dgrad ahead of its wgrad, on the critical path.
    for rule in _unpool_after_batch_norm, _after_dgrad:
        program = fuse_pairs(program, rule, early=True)
    program = _save_for_gradients(program)
    return fuse_pairs(fuse_pairs(program, _normalize_addend), _pool_after_conv)


def crop_unpooled_gradients(program: ops.Program) -> list[ops.Op]:
    """An odd last row or column is in no pooling window, so a convolution's dy leaves it out."""
    cropped: dict[Tensor, Tensor] = {}
    for op in program:
        if isinstance(op, ops.PointwiseGradient) and op.dx and _unpools_2x2(op, op.dy):
            batch, depth, height, width, channels = op.dx.shape
            if (height % 2 or width % 2) and not op.dx.persistent:
                shape = batch, depth, height // 2 * 2, width // 2 * 2, channels
                cropped[op.dx] = op.dx.with_shape(shape)
    for op in program:
        for tensor in op.reads():
            if tensor in cropped and not _takes_cropped(op, tensor):
                del cropped[tensor]

    def with_cropped(op: Any) -> ops.Op:
        field = "dx" if isinstance(op, ops.PointwiseGradient) else "dy"
        tensor = getattr(op, field, None)
        return replace(op, **{field: cropped[tensor]}) if tensor in cropped else op

    return list(map(with_cropped, program))


def _takes_cropped(op: ops.Op, dy: Tensor) -> bool:
    match op:
        case ops.ConvInputGradient(through_statistics=None):
            return ops.is_dense(op) and op.dy is dy is not op.addend
        case ops.ConvWeightGradient():
            return ops.is_dense(op) and op.dy is dy
    return False


def _pool_after_conv(conv: ops.Op, pool: ops.Op, link: Tensor) -> list[ops.Op]:
    match conv, pool:
        case (
            ops.Conv(addend=None, statistics=None, consumer=None),
            ops.Pointwise(addend=None, pooled_x=None, consumer=None),
        ) if (
            pool.x is link
            and ops.is_dense(conv)
            and _is_max_2x2(pool.pooling, link, pool.y)
            and in_order(stages(conv), stages(pool))
        ):
            return [replace(conv, consumer=pool)]
    return []


def _normalize_addend(norm: ops.Op, total: ops.Op, link: Tensor) -> list[ops.Op]:
    match norm, total:
        case (
            ops.Pointwise(statistics=None, consumer=None),
            ops.Pointwise(scale=Tensor(), shift=Tensor(), consumer=None),
        ) if total.addend is link is not total.x and list(stages(norm)) == ["scale", "shift"]:
            return [replace(norm, consumer=total)]
    return []


def _unpool_after_batch_norm(norm: ops.Op, unpool: ops.Op, link: Tensor) -> list[ops.Op]:
    match norm, unpool:
        case (
            ops.PointwiseGradient(batch_norm=ops.BatchNormBackward(), consumer=None),
            ops.PointwiseGradient(activation=ops.NO_ACTIVATION),
        ) if norm.dx is link and _unpools_2x2(unpool, link):
            return [replace(norm, consumer=unpool)]
    return []


def _after_dgrad(dgrad: ops.Op, gradient: ops.Op, link: Tensor) -> list[ops.Op]:
    match dgrad, gradient:
        case (
            ops.ConvInputGradient(activation=ops.NO_ACTIVATION, consumer=None),
            ops.PointwiseGradient(),
        ) if gradient.dy is link and ops.is_dense(dgrad):
            consumer = gradient if _unpools_2x2(gradient, link) else _for_epilogue(gradient)
            return [replace(dgrad, consumer=consumer)] if consumer else []
    return []


def _for_epilogue(norm: ops.PointwiseGradient) -> ops.PointwiseGradient | None:
    """A batch norm's gradient with what dgrad's epilogue needs of it, if that can take its sums."""
    if not (norm.batch_norm and norm.dx):
        return None
    x, function, adds = norm.batch_norm.x, norm.activation.function, norm.has_addend
    if norm.unpooling:
        # Only the inputs that were selected get a gradient, so the sums need no others.
        if adds or not norm.unpooling.argmax:
            return None
        pooled_x = norm.dy.like(f"{x.name}:pooled", x.dtype)
        return replace(norm, unpooling=replace(norm.unpooling, pooled_x=pooled_x))
    return norm if function.backward_from_output or not adds else None


def _save_for_gradients(program: ops.Program) -> list[ops.Op]:
    """Has each forward pass write the pooled x that its gradient has been given."""
    parts = [part for op in program for part in op.unfused()]
    gradients = [part for part in parts if isinstance(part, ops.PointwiseGradient)]
    unpoolings = (each.unpooling for each in gradients if each.unpooling)
    pooled = {each.argmax: each.pooled_x for each in unpoolings if each.pooled_x}
    return [
        replace(op, pooled_x=pooled[op.argmax])
        if isinstance(op, ops.Pointwise) and op.argmax in pooled
        else op
        for op in program
    ]


def _is_max_2x2(pooling: ops.Pooling | None, x: Tensor, y: Tensor) -> bool:
    """Every window must be whole. An odd last row or column is left out."""
    return pooling == MAX_2X2 and y.shape[2:4] == (x.shape[2] // 2, x.shape[3] // 2)


def _unpools_2x2(op: ops.PointwiseGradient, dy: Tensor) -> bool:
    """Whether `op` unpools dy, after any activation's derivative, and does nothing else."""
    if op.dy is not dy or not op.dx or op.x or op.scaling or op.d_addend or op.d_shift:
        return False
    return op.unpooling is not None and _is_max_2x2(op.unpooling.pooling, op.dx, dy)
