"""Launches the steps between the backward pass and the optimiser, such as clipping."""

import numpy as np

from cudacnn.kernels.cuda.common.packs import PACK, THREADS, flat_launch
from cudacnn.kernels.cuda.common.per_channel import REDUCING_BLOCKS_PER_SM
from cudacnn.kernels.cuda.launch import (
    Call,
    Collective,
    GpuTarget,
    arena_offsets,
    calls,
    stored_size,
)
from cudacnn.kernels.ops import (
    LOSS_SCALE_GROWTH_STEPS,
    MAX_LOSS_SCALE,
    MIN_LOSS_SCALE,
    Accumulate,
    AllReduce,
    ClipGradNorm,
    DualStep,
    UnscaleGradients,
)
from cudacnn.kernels.tensor import Real, Tensor, ceil_div

FILE = "optim/gradients.cu"


@calls.register
def _accumulate(op: Accumulate, target: GpuTarget) -> list[Call]:
    packs = arena_offsets(op.totals)[-1] // PACK
    arguments = (op.gradients, op.totals, op.step, np.int32(packs))
    return [flat_launch(FILE, "accumulate", {}, packs, *arguments)]


@calls.register
def _dual_step(op: DualStep, target: GpuTarget) -> list[Call]:
    packs = stored_size(op.gradient) // PACK
    numbers = (np.int32(op.group), np.float32(op.pull), np.int32(packs))
    tensors = (op.gradient, op.duals, op.step, op.rates, op.loss_scale)
    return [flat_launch(FILE, "dual_step", {}, packs, *tensors, *numbers)]


def _reducing_blocks(packs: int, target: GpuTarget) -> int:
    return min(ceil_div(packs, THREADS), REDUCING_BLOCKS_PER_SM * target.multiprocessors)


@calls.register
def _unscale_gradients(op: UnscaleGradients, target: GpuTarget) -> list[Call]:
    file, packs = "optim/loss_scale.cu", arena_offsets(op.gradients)[-1] // PACK
    blocks = _reducing_blocks(packs, target)
    overflows = Tensor("overflows", (blocks,), np.dtype(np.int32), ())
    defines = {
        "MIN_SCALE": MIN_LOSS_SCALE,
        "MAX_SCALE": MAX_LOSS_SCALE,
        "GROWTH_STEPS": LOSS_SCALE_GROWTH_STEPS,
    }
    first = (op.gradients, op.loss_scale, overflows, np.int32(packs))
    second = (op.loss_scale, overflows, np.int32(blocks))
    return [
        flat_launch(file, "unscale_gradients", defines, blocks * THREADS, *first),
        flat_launch(file, "update_loss_scale", defines, THREADS, *second),
    ]


@calls.register
def _clip_grad_norm(op: ClipGradNorm, target: GpuTarget) -> list[Call]:
    packs = arena_offsets(op.gradients)[-1] // PACK
    blocks = _reducing_blocks(packs, target)
    shared = (op.gradients, Tensor("norm.partials", (blocks,), Real.FULL), np.int32(packs))
    limit = (np.float32(op.norm), np.int32(op.exactly))
    return [
        flat_launch(FILE, "sum_squares", {}, blocks * THREADS, *shared),
        flat_launch(FILE, "clip_grad_norm", {}, blocks * THREADS, *shared, *limit),
    ]


@calls.register
def _all_reduce(op: AllReduce, target: GpuTarget) -> list[Call]:
    first, last = op.parts[0], op.parts[-1]
    assert first.arena
    starts = dict(zip(first.arena.parts, arena_offsets(first.arena), strict=False))
    return [Collective(first, starts[last] + stored_size(last) - starts[first])]
