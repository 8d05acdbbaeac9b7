"""Fuses a batch norm's gradient into the only reader of its result; see ops.NormGradientOnLoad.

A convolution's dy has one reader where its dgrad and wgrad are fused, or where it has no dgrad.
"""

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.plan.fusion.pairs import count_readers, run_together


def fuse_norms_into_readers(program: list[ops.Op]) -> list[ops.Op]:
    readers = count_readers(program)
    gradients = {
        op.writes()[0]: op
        for op in program
        if isinstance(op, ops.ConvInputGradient | ops.PointwiseGradient) and _ends_in_norm(op)
    }
    for op in program.copy():
        match op:
            case (
                ops.ConvWeightGradient(
                    dy=dy, d_weights=Tensor(shape=(1, *_)), groups=1, accumulate=False
                )
                | ops.BackToBackGradients(wgrad=ops.ConvWeightGradient(dy=dy))
            ) if dy in gradients and readers[dy] == 1 and not dy.persistent:
                program = run_together(program, ops.NormGradientOnLoad(gradients[dy], op))
    return program


def _ends_in_norm(op: ops.ConvInputGradient | ops.PointwiseGradient) -> bool:
    norm = op if isinstance(op, ops.PointwiseGradient) else op.consumer
    return bool(norm and norm.batch_norm and norm.dx)
