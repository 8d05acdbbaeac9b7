"""Launches batch normalisation's statistics."""

import math

import numpy as np

from cudacnn.kernels.cuda.common.packs import element_types, flat_launch
from cudacnn.kernels.cuda.common.partials import finish_reduction
from cudacnn.kernels.cuda.common.per_channel import per_channel_grid
from cudacnn.kernels.cuda.launch import Call, GpuTarget, Launch, calls, stored_size
from cudacnn.kernels.ops import FrozenStatistics, Statistics
from cudacnn.kernels.tensor import Tensor


def moments(x: Tensor, step: Tensor, target: GpuTarget) -> tuple[Launch, Tensor]:
    """The launch that reads x, and the partial sums and sums of squares that it writes."""
    grid = per_channel_grid(x, target, reduces=True)
    partials = grid.partials()
    types = element_types(target, x=x)
    return grid.launch("norm/moments.cu", "moments", types, x, step, partials), partials


@calls.register
def _statistics(op: Statistics, target: GpuTarget) -> list[Call]:
    return with_statistics(*moments(op.x, op.step, target), op, target)


def with_statistics(
    launch: Launch, partials: Tensor | None, op: Statistics | None, target: GpuTarget
) -> list[Call]:
    """A launch, and then those that take any statistics of the tensor x that it read or wrote.

    `partials` is count x 2 x C: the sums and sums of squares of x over the live images. If the
    launch leaves none, x is read again.
    """
    if not op:
        return [launch]
    if not partials:
        return [launch, *calls(op, target)]
    inputs = (op.step, op.gamma, op.beta, op.running_mean, op.running_variance)
    outputs = (op.mean, op.inverse_std, op.scale, op.shift)
    sizes = np.int32(op.x.channels), np.int32(math.prod(op.x.shape[1:-1]))
    arguments = *inputs, *outputs, *sizes, np.float32(op.epsilon), np.float32(op.momentum)
    finish = finish_reduction("norm/statistics.cu", "finish_statistics", {}, partials, *arguments)
    return [launch, *finish]


@calls.register
def _frozen_statistics(op: FrozenStatistics, target: GpuTarget) -> list[Call]:
    tensors = (op.gamma, op.beta, op.mean, op.variance, op.inverse_std, op.scale, op.shift)
    count, numbers = stored_size(op.scale), (np.int32(op.scale.channels), np.float32(op.epsilon))
    file = "norm/frozen_statistics.cu"
    return [flat_launch(file, "frozen_statistics", {}, count, *tensors, *numbers)]
