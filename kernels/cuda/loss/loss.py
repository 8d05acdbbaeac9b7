"""Launches a head's loss."""

import numpy as np

from cudacnn.kernels.cuda.common.functions import function_defines
from cudacnn.kernels.cuda.common.packs import THREADS, element_types
from cudacnn.kernels.cuda.launch import Call, GpuTarget, Launch, calls, stored_shape
from cudacnn.kernels.ops import Loss, SmallHead
from cudacnn.kernels.tensor import ceil_div

HEAD_THREADS = 512


@calls.register
def _loss(op: Loss, target: GpuTarget) -> list[Call]:
    return [_loss_launch(op, target)]


@calls.register
def _small_head(op: SmallHead, target: GpuTarget) -> list[Call]:
    fprop, loss, activation = op.fprop, _loss_launch(op.loss, target), op.dgrad.activation
    tensors = fprop.x, fprop.weights, fprop.bias, activation.y, op.dgrad.dx
    derivative = function_defines(activation.function, activation.dropout)
    launch = Launch(
        "loss/small_head.cu",
        "small_head",
        {**loss.defines, **derivative, "THREADS": HEAD_THREADS},
        loss.grid,
        (HEAD_THREADS,),
        (*loss.arguments, *tensors, np.uint32(stored_shape(fprop.x)[-1])),
    )
    return [launch]


def _loss_launch(op: Loss, target: GpuTarget) -> Launch:
    threads = min(THREADS, 32 * ceil_div(op.logits.channels, 32))
    defines: dict[str, int | str] = {
        **element_types(target, d_logits=op.d_logits),
        "NUM_CLASSES": op.logits.channels,
        "KIND": op.kind,
        "HAS_TARGET_TABLE": int(op.target_table is not None),
        "LOSS_THREADS": threads,
    }
    tensors = (op.logits, op.targets, op.target_table, op.step, op.loss_scale, op.d_logits, op.log)
    arguments = (*tensors, np.float32(op.smoothing), np.float32(op.weight))
    return Launch("loss/loss.cu", "loss", defines, op.logits.shape[:1], (threads,), arguments)
