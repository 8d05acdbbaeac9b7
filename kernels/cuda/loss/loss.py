"""Launches a head's loss."""

import numpy as np

from cudacnn.kernels.cuda.common.packs import THREADS, element_types
from cudacnn.kernels.cuda.launch import Call, GpuTarget, Launch, calls
from cudacnn.kernels.ops import Loss
from cudacnn.kernels.tensor import ceil_div


@calls.register
def _loss(op: Loss, target: GpuTarget) -> list[Call]:
    threads = min(THREADS, 32 * ceil_div(op.logits.channels, 32))
    defines: dict[str, int | str] = {
        **element_types(target, d_logits=op.d_logits),
        "NUM_CLASSES": op.logits.channels,
        "KIND": op.kind,
        "HAS_TARGET_TABLE": int(op.target_table is not None),
        "THREADS": threads,
    }
    tensors = (op.logits, op.targets, op.target_table, op.step, op.loss_scale, op.d_logits, op.log)
    arguments = (*tensors, np.float32(op.smoothing), np.float32(op.weight))
    return [Launch("loss/loss.cu", "loss", defines, op.logits.shape[:1], (threads,), arguments)]
