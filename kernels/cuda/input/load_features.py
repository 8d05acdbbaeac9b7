"""Launches the copy of cached features into a batch."""

import math

import numpy as np

from cudacnn.kernels.cuda.common.packs import PACK, element_types, flat_launch
from cudacnn.kernels.cuda.launch import Argument, Call, GpuTarget, calls, stored_size
from cudacnn.kernels.ops import LoadFeatures


@calls.register
def _load_features(op: LoadFeatures, target: GpuTarget) -> list[Call]:
    rows, *grid, channels = op.y.shape
    defines: dict[str, int | str] = {**element_types(target, y=op.y), "CHANNELS": channels}
    sizes = map(np.int32, (rows, math.prod(grid), op.table.shape[1], op.column))
    arguments: list[Argument] = [op.table, op.views, op.y, *sizes]
    packs = stored_size(op.y) // PACK
    return [flat_launch("input/load_features.cu", "load_features", defines, packs, *arguments)]
