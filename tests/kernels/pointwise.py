"""Programs that normalise, pool and activate, with their gradients."""

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.ops import IDENTITY, ActivationBackward, Function, Window
from cudacnn.kernels.tensor import Real
from tests.kernels.samples import maps, step_of, targets_of, vectors

RELU, GELU = Function("relu"), Function("gelu")


POOL_2X2 = Window((1, 2, 2), (1, 2, 2))


POOL_3X3 = Window((1, 3, 3), (1, 2, 2), (0, 1, 1))


def statistics_of(x, step):
    names = "gamma beta running_mean running_variance mean inverse_std scale shift"
    return ops.Statistics(x, step, *vectors(names, x.channels), epsilon=1e-3, momentum=0.1)


def layer(shape, pooled=None, pooling=None, function=IDENTITY, dropout=0.0, dtype=Real.WORKING):
    """A forward pass, and the gradient that gives its dx."""
    x, y = maps("x", shape, dtype), maps("y", pooled or shape, dtype)
    argmax = None
    if pooling and pooling.mode in ("max", "min"):
        argmax = y.like("argmax", np.dtype(np.int32 if pooling.window.taps > 256 else np.uint8))
    drop = ops.Dropout(dropout, 5, targets_of(shape[0])) if dropout else None
    forward = ops.Pointwise(x, y, pooling=pooling, argmax=argmax, function=function, dropout=drop)
    activation = ActivationBackward(
        function, drop, y if function.backward_from_output and function != IDENTITY else None
    )
    needed = None if function.backward_from_output else ops.Preactivation(x)
    unpooling = ops.PoolingBackward(pooling, argmax) if pooling else None
    return forward, ops.PointwiseGradient(
        y.like("dy"), activation, needed, unpooling, dx=x.like("dx")
    )


def batch_norm_program(shape, live, *arguments, residual=False, **options):
    forward, backward = layer(shape, *arguments, **options)
    x = forward.x
    statistics = statistics_of(x, step_of(live=live))
    addend, d_addend = (x.like("addend"), x.like("d_addend")) if residual else (None, None)
    shared = {"x": x, "scale": statistics.scale, "shift": statistics.shift, "addend": addend}
    d_scale, d_shift = vectors("d_scale d_shift", x.channels)
    saved = statistics.mean, statistics.inverse_std, statistics.step
    backward = replace(
        backward,
        preactivation=ops.Preactivation(**shared),
        scaling=ops.BatchNormBackward(statistics.scale, x, *saved, d_scale),
        d_addend=d_addend,
        d_shift=d_shift,
    )
    return [statistics, replace(forward, **shared), backward]
