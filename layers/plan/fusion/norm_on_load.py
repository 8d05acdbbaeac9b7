"""Fuses a batch norm's gradient into the only reader of its result; see ops.NormGradientOnLoad.

A convolution's dy has one reader where its dgrad and wgrad are fused, or where it has no dgrad.
"""

from cudacnn.kernels import ops
from cudacnn.layers.plan.fusion.pairs import count_readers, run_together

Reader = ops.ConvWeightGradient | ops.BackToBackGradients


def fuse_norms_into_readers(program: list[ops.Op]) -> list[ops.Op]:
    readers = count_readers(program)
    gradients = {
        op.writes()[0]: op
        for op in program
        if isinstance(op, ops.ConvInputGradient | ops.PointwiseGradient) and _ends_in_norm(op)
    }
    for reader in [op for op in program if isinstance(op, Reader)]:
        wgrad = reader.wgrad if isinstance(reader, ops.BackToBackGradients) else reader
        dy, is_plain = wgrad.dy, ops.is_dense(wgrad) and not wgrad.accumulate
        if is_plain and dy in gradients and readers[dy] == 1 and not dy.persistent:
            program = run_together(program, ops.NormGradientOnLoad(gradients[dy], reader))
    return program


def _ends_in_norm(op: ops.ConvInputGradient | ops.PointwiseGradient) -> bool:
    norm = op if isinstance(op, ops.PointwiseGradient) else op.consumer
    return bool(norm and norm.batch_norm and norm.dx)
