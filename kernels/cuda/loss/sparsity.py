"""Launches the sparsity penalty: channel means, the penalty, and its gradient."""

import math

import numpy as np

from cudacnn.kernels.cuda.common.packs import PACK, element_types, flat_launch
from cudacnn.kernels.cuda.common.partials import finish_reduction
from cudacnn.kernels.cuda.launch import Call, Defines, GpuTarget, calls, stored_size
from cudacnn.kernels.cuda.norm.statistics import moments
from cudacnn.kernels.ops import SparsityPenalty
from cudacnn.kernels.tensor import Real, Tensor


@calls.register
def _sparsity_penalty(op: SparsityPenalty, target: GpuTarget) -> list[Call]:
    images, *grid, channels = op.x.shape
    sums, partials = moments(op.x, op.step, target)
    gradients = Tensor(f"{op.dx.name}.gradients", (channels,), Real.FULL)
    shape = {"IMAGES": images, "PIXELS": math.prod(grid), "CHANNELS": channels}
    records = (op.targets, op.step, op.loss_scale)
    arguments = (*records, op.log, gradients, np.float32(op.target), np.float32(op.weight))
    penalty = finish_reduction("loss/sparsity.cu", "sparsity_penalty", shape, partials, *arguments)

    defines: Defines = {**shape, **element_types(target, dx=op.dx)}
    packs, tensors = stored_size(op.dx) // PACK, (gradients, op.step, op.dx)
    file = "loss/sparsity_gradient.cu"
    return [sums, *penalty, flat_launch(file, "sparsity_gradient", defines, packs, *tensors)]
