"""Unfused programs around a convolution, in which `fuse_consumers` finds its pairs."""

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.launch import PRECISIONS
from cudacnn.layers.plan.fusion.consumers import MAX_2X2, fuse_consumers
from tests.kernels import pointwise
from tests.kernels.harness import FP32_SUMS, ROUNDING, compare
from tests.kernels.pointwise import RELU, batch_norm_program, statistics_of
from tests.kernels.samples import inputs_of, step_of, vectors


def _halved(shape):
    return (*shape[:2], shape[2] // 2, shape[3] // 2, shape[4])


def _doubled(shape, odd):
    return (*shape[:2], 2 * shape[2] + odd[0], 2 * shape[3] + odd[1], shape[4])


def conv_then_pool(layer, bias=False, moments=False, scale=False, **activation):
    conv = layer.forward(bias=bias)
    pool, _ = pointwise.layer(conv.y.shape, _halved(conv.y.shape), MAX_2X2, **activation)
    statistics = statistics_of(pool.y, step_of(live=layer.batch - 1)) if moments else None
    affine = vectors("scale shift", layer.outputs) if scale else (None, None)
    return [conv, replace(pool, x=conv.y, scale=affine[0], shift=affine[1], statistics=statistics)]


def unpooling(dy, odd, **activation):
    """Its argmax indices are random, and `odd` adds a row or a column that no window covers."""
    _, unpool = pointwise.layer(_doubled(dy.shape, odd), dy.shape, MAX_2X2, **activation)
    unpool.unpooling.argmax.initial = np.random.default_rng(0).integers(4, size=dy.shape)
    return replace(unpool, dy=dy)


def dgrad_then_unpool(layer, odd=(0, 0), **activation):
    dgrad = layer.input_gradient()
    return [dgrad, unpooling(dgrad.dx, odd, **activation)]


def dgrad_then_norm(layer, function=RELU, pools=None, residual=False, after_pool=None, **options):
    """A batch norm gives the layer its input. A residual's addend has a batch norm of its own.

    `pools` is the window of a max pooling after the norm, and `after_pool` the `odd` of one before.
    """
    shape = _doubled(layer.x.shape, (0, 0)) if pools else layer.x.shape
    pooling = ops.Pooling("max", pools) if pools else None
    statistics, forward, backward = batch_norm_program(
        shape, layer.batch - 1, layer.x.shape, pooling, function, residual=residual, **options
    )
    dgrad = layer.input_gradient(addend=layer.x.like("later") if residual else None)
    program = [statistics, forward, dgrad, replace(backward, dy=dgrad.dx)]
    if residual:
        shortcut, affine = layer.x.like("shortcut"), vectors("gain offset", layer.inputs)
        program.insert(1, ops.Pointwise(shortcut, forward.addend, *affine))
        if function.backward_from_output:
            program[-1] = replace(program[-1], preactivation=None)
    return [*program, unpooling(backward.dx, after_pool)] if after_pool else program


def fused_with_inputs(unfused):
    program = fuse_consumers(unfused)
    convolutions = (op for op in program if isinstance(op, ops.Conv | ops.ConvInputGradient))
    assert all(op.consumer for op in convolutions)
    return program, inputs_of(program)


def noise(program, tier):
    """Sums, and what is made from them, start from values that only the device has rounded."""
    rounded = FP32_SUMS + 2 * ROUNDING[PRECISIONS[tier]]
    parts = [part for op in program for part in op.unfused()]
    summing = [part for part in parts if getattr(part, "batch_norm", None)]
    after = parts[parts.index(summing[0]) :] if summing else []
    after += [part.statistics for part in parts if getattr(part, "statistics", None)]
    return {tensor: rounded for op in after for tensor in op.writes()}


def check_fused(unfused, tier, run=compare):
    program, inputs = fused_with_inputs(unfused)
    return run(program, inputs, tier=tier, noise=noise(program, tier))
