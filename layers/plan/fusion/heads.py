"""Merges a small head's layer, loss and dgrad, whose launches take longer than their work."""

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.plan.fusion.pairs import Replacements, count_readers, rewritten, stages

MAX_CLASSES = 32
MAX_PRODUCTS = 1 << 23  # each image reads all the weights, so past this a GEMM is quicker


def fuse_heads(program: ops.Program) -> list[ops.Op]:
    readers = count_readers(program)
    fprops = {op.y: op for op in program if isinstance(op, ops.Conv) and readers[op.y] == 1}
    dgrads = {op.dy: op for op in program if isinstance(op, ops.ConvInputGradient)}
    replaced: Replacements = {}
    for loss in program:
        if isinstance(loss, ops.Loss):
            fprop, dgrad = fprops.get(loss.logits), dgrads.get(loss.d_logits)
            if fprop and dgrad and _is_small(fprop) and _only_takes_derivative(dgrad, fprop.x):
                replaced |= {fprop: [], loss: [ops.SmallHead(fprop, loss, dgrad)], dgrad: []}
    return rewritten(program, replaced)


def _is_small(fprop: ops.Conv) -> bool:
    x, classes = fprop.x, fprop.y.channels
    is_plain = ops.is_dense(fprop) and fprop.window.taps == 1 and stages(fprop).keys() <= {"shift"}
    fits = x.shape[1:4] == (1, 1, 1) and classes <= MAX_CLASSES and x.size * classes <= MAX_PRODUCTS
    return is_plain and fits and not fprop.statistics


def _only_takes_derivative(dgrad: ops.ConvInputGradient, x: Tensor) -> bool:
    others = dgrad.consumer or dgrad.addend or dgrad.preactivation
    return not others and dgrad.dx.dtype is x.dtype and dgrad.activation.y in (None, x)
