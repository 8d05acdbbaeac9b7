"""Squeeze-and-excitation blocks as the other fusions leave them, with the gate as an input."""

from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.layers.plan.fusion.residuals import mask_of
from tests.kernels.pointwise import batch_norm_program
from tests.kernels.samples import maps

SILU = ops.Function("silu")


def block(shape, live=None, function=SILU, mode="average"):
    """Statistics, the norm, the pooling and the product, and then their gradients."""
    live = shape[0] if live is None else live
    statistics, norm, norm_gradient = batch_norm_program(shape, live, function=function)
    activated, small = norm.y, maps("squeezed", (shape[0], shape[-1]))
    gate, dy, term = small.like("gate"), activated.like("d_product"), activated.like("term")
    pooling = ops.Pooling(mode, ops.Window(activated.shape[1:4], activated.shape[1:4]))
    unpooling = ops.PoolingBackward(pooling)
    return [
        statistics,
        norm,
        ops.Pointwise(activated, small, pooling=pooling),
        ops.Broadcast(gate, activated.like("product"), factor=activated),
        ops.Reduce(dy, small.like("d_gate"), factor=activated),
        ops.PointwiseGradient(small.like("d_squeezed"), unpooling=unpooling, dx=term),
        ops.Broadcast(gate, norm_gradient.dy, factor=dy, addend=term),
        norm_gradient,
    ]


def with_gradient(program, **changes):
    return [*program[:-1], replace(program[-1], **changes)]


def with_scaling(program, **changes):
    return with_gradient(program, scaling=replace(program[-1].scaling, **changes))


def with_residual(program, function):
    product = program[3].y
    after = ops.Pointwise(product, product.like("sum"), addend=product.like("shortcut"))
    return [*program[:4], replace(after, function=function, mask=mask_of(product)), *program[4:]]
