"""Folds a batch norm or a channel scale into the convolution before it, for training.

A `Folded` primitive never stores the convolution's own output, and its backward pass has no
element-wise pass; kernels/ops/folding.py has the algebra. That costs some arithmetic and a few
small launches, so a pair is folded only where it saves more time than it takes.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from cudacnn.kernels import ops
from cudacnn.kernels.backend import HALF_PRECISIONS, Precision
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers.graph import Graph
from cudacnn.layers.primitives import BatchNorm, Convolve, Multiply, Pool, Primitive

# Costs are in bytes of memory traffic. These ratios are about the same on every GPU from the T4 to
# the H100, so one plan suits them all.
TENSOR_CORE_FLOPS_A_BYTE, FP32_FLOPS_A_BYTE = 150, 8
LAUNCH_BYTES = 10e6  # for a small launch in the step's longest chain


@dataclass(eq=False)
class Folded(Primitive):
    """A convolution, and the `affine` map of each channel that is the only reader of its output."""

    conv: Convolve
    affine: BatchNorm | Multiply

    def output(self) -> Tensor:
        return self.affine.y

    @cached_property
    def inputs(self) -> list[Tensor]:
        return self.conv.inputs + self.affine.inputs[1:]


@dataclass(eq=False)
class FoldedBatchNorm(Folded):
    """The convolution is 1 x 1 at stride 1, and the norm takes the batch's own statistics."""

    affine: BatchNorm

    @cached_property
    def saved(self) -> tuple[Tensor, Tensor]:
        """The input_mean and covariance of `ops.ConvStatistics`, saved for the gradient."""
        input_mean = Tensor(f"{self.y.name}:input_mean", (self.conv.x.channels,), Real.FULL)
        return input_mean, self.conv.weights.like(f"{self.y.name}:covariance", Real.FULL)


def fold(net: Graph, learning: Collection[Tensor], precision: Precision) -> None:
    """Rewrites the graph. The method needs a wgrad, so the weights must be among the `learning`."""
    readers = Counter(x for primitive in net.primitives for x in primitive.inputs)
    readers.update([head.logits for head in net.heads] + [each.x for each in net.penalties])
    candidates = {
        p.y: p
        for p in net.primitives
        if type(p) is Convolve and p.weights in learning and readers[p.y] == 1
        if p.weights.shape[0] == 1 and p.dtype is Real.WORKING
    }
    rewritten: dict[Primitive, list[Primitive]] = {}
    for p in net.primitives:
        if not (isinstance(p, BatchNorm | Multiply) and p.x in candidates):
            continue
        if folded := _folded(candidates[p.x], p, precision):
            rewritten |= {candidates[p.x]: [], p: folded}
            net.features.update(each.y for each in folded)
    net.primitives = [new for p in net.primitives for new in rewritten.get(p, [p])]


def _folded(conv: Convolve, affine: BatchNorm | Multiply, precision: Precision) -> list[Primitive]:
    """The primitives that replace the pair, or none."""
    if isinstance(affine, Multiply) and not affine.is_per_channel:
        return []
    if isinstance(affine, Multiply) or affine.momentum is None:
        return [Folded(conv, affine)] if scale_pays(conv, precision) else []
    window = conv.window
    is_pointwise = window.taps == conv.groups == 1 and not any(window.padding)
    if not (is_pointwise and conv.y.channels % 8 == 0 and batch_norm_pays(conv, precision)):
        return []
    if conv.x.shape[:4] == conv.y.shape[:4] and window.stride == (1, 1, 1):
        return [FoldedBatchNorm(replace(conv, window=ops.Window()), affine)]
    subsample = Pool(conv.x, ops.Pooling("sum", ops.Window(stride=window.stride)), conv.grid)
    subsample.y.name = f"{conv.y.name}:input"
    return [subsample, FoldedBatchNorm(replace(conv, x=subsample.y, window=ops.Window()), affine)]


def scale_pays(conv: Convolve, precision: Precision) -> bool:
    """Five passes over the output go. Three over the weights come, and two over their gradient."""
    size = _itemsize(precision)
    return 5 * size * conv.y.size > (3 * size + 2 * 4) * conv.weights.size + LAUNCH_BYTES


def batch_norm_pays(conv: Convolve, precision: Precision) -> bool:
    """Five or six passes over the output go. Two over the input come, and two more if it must be
    subsampled. So do two GEMMs of the input with a square matrix, and two of the weights with one.
    """
    inputs, outputs = conv.weights.shape[2:]
    pixels, is_strided = conv.y.size // outputs, conv.window.stride != (1, 1, 1)
    saved = (5.5 * outputs - (4 if is_strided else 2) * inputs) * pixels * _itemsize(precision)
    flops_a_byte = TENSOR_CORE_FLOPS_A_BYTE if precision in HALF_PRECISIONS else FP32_FLOPS_A_BYTE
    arithmetic = inputs**2 * (4 * pixels / flops_a_byte + 2 * outputs / FP32_FLOPS_A_BYTE)
    return outputs > inputs and saved > arithmetic + 3 * LAUNCH_BYTES


def _itemsize(precision: Precision) -> int:
    return 2 if precision in HALF_PRECISIONS else 4
