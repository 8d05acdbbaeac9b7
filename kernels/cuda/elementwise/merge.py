"""Launches element-wise merges. A cast is a sum with one term."""

import numpy as np

from cudacnn.kernels.cuda.common.packs import PACK, element_types, flat_launch
from cudacnn.kernels.cuda.launch import Call, Defines, GpuTarget, arena_offsets, calls, stored_size
from cudacnn.kernels.ops import Cast, Merge, MergeGradient
from cudacnn.kernels.tensor import Tensor


@calls.register
def _merge(op: Merge, target: GpuTarget) -> list[Call]:
    defines, packs = _defines(op.mode, target, a=op.a, b=op.b, y=op.y), stored_size(op.y) // PACK
    arguments = (op.a, op.b, op.y, np.int32(packs), *map(np.float32, op.weights))
    return [flat_launch("elementwise/merge.cu", "merge", defines, packs, *arguments)]


@calls.register
def _merge_gradient(op: MergeGradient, target: GpuTarget) -> list[Call]:
    tensors = {"a": op.a, "b": op.b, "y": op.dy, "da": op.da, "db": op.db}
    defines, packs = _defines(op.mode, target, **tensors), stored_size(op.dy) // PACK
    arguments = (*tensors.values(), np.int32(packs))
    return [flat_launch("elementwise/merge.cu", "merge_gradient", defines, packs, *arguments)]


@calls.register
def _cast(op: Cast, target: GpuTarget) -> list[Call]:
    packs = arena_offsets(op.source)[-1] // PACK
    if not packs:
        return []
    defines = _defines("sum", target, a=op.source.parts[0], y=op.destination.parts[0])
    arguments = (op.source, None, op.destination, np.int32(packs), np.float32(1), np.float32(0))
    return [flat_launch("elementwise/merge.cu", "merge", defines, packs, *arguments)]


def _defines(mode: str, target: GpuTarget, **tensors: Tensor | None) -> Defines:
    optional = dict.fromkeys(("b", "da", "db"))
    return {**element_types(target, **optional | tensors), "MERGE": mode}
