"""Launches the sparsity penalty: channel means, the penalty, and its gradient."""

import math

import numpy as np

from cudacnn.kernels.cuda.common.packs import PACK, element_types, flat_launch
from cudacnn.kernels.cuda.common.partials import finish
from cudacnn.kernels.cuda.launch import Call, Defines, GpuTarget, calls, stored_size
from cudacnn.kernels.cuda.norm.statistics import moments
from cudacnn.kernels.ops import SparsityPenalty
from cudacnn.kernels.tensor import Real, Tensor


@calls.register
def _sparsity_penalty(op: SparsityPenalty, target: GpuTarget) -> list[Call]:
    images, *grid, channels = op.x.shape
    sums, partials = moments(op.x, op.step, target)
    slopes = Tensor(f"{op.dx.name}.slopes", (channels,), Real.FULL)
    defines: Defines = {
        **element_types(target, dx=op.dx),
        "IMAGES": images,
        "PIXELS": math.prod(grid),
        "CHANNELS": channels,
    }
    arguments = (op.targets, op.step, op.log, slopes, np.float32(op.target), np.float32(op.weight))
    packs = stored_size(op.dx) // PACK
    return [
        sums,
        *finish("loss/sparsity.cu", "sparsity_penalty", defines, partials, *arguments),
        flat_launch("loss/sparsity.cu", "spread_slopes", defines, packs, slopes, op.step, op.dx),
    ]
