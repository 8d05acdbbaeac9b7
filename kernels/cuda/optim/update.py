"""Launches the optimiser."""

import itertools

import numpy as np

from cudacnn.kernels.cuda.common.packs import PACK, THREADS, element_types, flat_launch
from cudacnn.kernels.cuda.launch import Call, Defines, GpuTarget, arena_offsets, calls
from cudacnn.kernels.ops import ADAM_EPSILON, Update
from cudacnn.kernels.tensor import constant

RULES = ("none", "descend", "sgd", "nesterov", "adamw")  # in the order of update.cu's Rule
CHUNK = np.dtype("i4, i4, i4, i4, f4, f4")  # update.cu's Chunk


@calls.register
def _update(op: Update, target: GpuTarget) -> list[Call]:
    parts = zip(op.rules, itertools.pairwise(arena_offsets(op.values)), strict=True)
    chunks = [
        (start, end, RULES.index(rule.kind), rule.group, rule.decay, 1 - rule.beta2)
        for rule, (first, end) in parts
        if rule.kind != "none" or op.average
        for start in range(first, end, THREADS * PACK)
    ]
    if not chunks:
        return []
    optional = {"working": op.working, "second_moment": op.second_moment, "average": op.average}
    samples = {name: arena.parts[0] if arena else None for name, arena in optional.items()}
    defines: Defines = {**element_types(target, **samples), "ADAM_EPSILON": ADAM_EPSILON}
    table = constant("update.chunks", np.array(chunks, CHUNK))
    arenas = (op.gradients, op.values, op.working, op.momentum, op.second_moment, op.average)
    count = len(chunks) * THREADS
    records = (op.rates, op.step, op.loss_scale)
    return [flat_launch("optim/update.cu", "update", defines, count, table, *records, *arenas)]
