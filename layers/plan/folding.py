"""Folds a batch norm or a channel scale into the convolution before it, for training.

A `Folded` primitive never stores the convolution's own output, and its backward pass has no
element-wise pass; kernels/ops/folding.py has the algebra. That costs some arithmetic and a few
small launches, so a pair is folded only where it saves more time than it takes.
"""

from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import TypeGuard

from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.backend import HALF_PRECISIONS, Precision
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers.graph import Graph
from cudacnn.layers.primitives import BatchNorm, Convolve, Multiply, Pool, Primitive

# Costs are in bytes of memory traffic. These ratios are about the same on every GPU from the T4 to
# the H100, so one plan suits them all.
TENSOR_FLOPS_PER_BYTE, FP32_FLOPS_PER_BYTE = 150, 8
LAUNCH_BYTES = 10e6  # for a small launch in the step's longest chain
# Folding has kernels of its own, which take seconds to compile. So it must save MIN_SHARE of the
# step's traffic, which is about PASSES_PER_OUTPUT passes over each convolution's output.
MIN_SHARE, PASSES_PER_OUTPUT = 0.02, 13
MAX_INPUTS = 1024  # channels; the kernel keeps 8 columns of the weights in shared memory

Affine = BatchNorm | Multiply


class Folded(Primitive, dict=True):
    """A convolution, and the `affine` map of each channel that is the only reader of its output."""

    conv: Convolve
    affine: Affine

    def output(self) -> Tensor:
        return self.affine.y

    @cached_property
    def inputs(self) -> list[Tensor]:
        return self.conv.inputs + self.affine.inputs[1:]


class FoldedBatchNorm(Folded, dict=True):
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
    convs = {p.y: p for p in net.primitives if type(p) is Convolve and p.weights in learning}
    pairs = [
        (convs[p.x], p)
        for p in net.primitives
        if isinstance(p, BatchNorm | Multiply) and p.x in convs and readers[p.x] == 1
    ]
    savings = {pair: saving(*pair, precision) for pair in pairs if _can_fold(*pair)}
    savings = {pair: saved for pair, saved in savings.items() if saved > 0}
    step_bytes = PASSES_PER_OUTPUT * _itemsize(precision) * sum(y.size for y in convs)
    if sum(savings.values()) < MIN_SHARE * step_bytes:
        return
    rewritten: dict[Primitive, list[Primitive]] = {}
    for conv, affine in savings:
        rewritten |= {conv: [], affine: _folded(conv, affine)}
        net.features.update(each.y for each in rewritten[affine])
    net.primitives = [new for p in net.primitives for new in rewritten.get(p, [p])]


def _takes_statistics(affine: Affine) -> TypeGuard[BatchNorm]:
    return isinstance(affine, BatchNorm) and affine.momentum is not None


def _can_fold(conv: Convolve, affine: Affine) -> bool:
    if conv.weights.shape[0] > 1 or conv.dtype is not Real.WORKING:
        return False
    if not _takes_statistics(affine):
        return isinstance(affine, BatchNorm) or affine.is_per_channel
    window = conv.window
    padding = *window.padding, *window.padding_after(conv.x.shape[1:4], conv.grid)
    return window.taps == conv.groups == 1 and not any(padding) and conv.y.channels % 8 == 0


def _folded(conv: Convolve, affine: Affine) -> list[Primitive]:
    if not _takes_statistics(affine):
        return [Folded(conv, affine)]
    if conv.x.shape[1:4] == conv.grid:
        return [FoldedBatchNorm(replace(conv, window=ops.Window()), affine)]
    subsample = Pool(conv.x, ops.Pooling("sum", ops.Window(stride=conv.window.stride)), conv.grid)
    subsample.y.name = f"{conv.y.name}:input"
    return [subsample, FoldedBatchNorm(replace(conv, x=subsample.y, window=ops.Window()), affine)]


def saving(conv: Convolve, affine: Affine, precision: Precision) -> float:
    """The time that folding the pair would save, in bytes. It is negative for a loss."""
    size = _itemsize(precision)
    if not _takes_statistics(affine):
        # Saves five passes over y, and adds three over the weights and two over their gradient.
        return 5 * size * conv.y.size - (3 * size + 2 * 4) * conv.weights.size - LAUNCH_BYTES
    inputs, outputs = conv.weights.shape[2:]
    if outputs <= inputs or inputs > MAX_INPUTS:
        return 0
    # Saves five or six passes over y, and adds two over x, with two more to subsample it.
    pixels, input_passes = conv.y.size // outputs, 2 if conv.x.shape[1:4] == conv.grid else 4
    traffic = (5.5 * outputs - input_passes * inputs) * pixels * size
    traffic -= 6 * 4 * conv.weights.size  # the raw gradient and the covariance, in fp32
    # The input has two more GEMMs with a square matrix, and the weights one in fp32.
    intensity = TENSOR_FLOPS_PER_BYTE if precision in HALF_PRECISIONS else FP32_FLOPS_PER_BYTE
    arithmetic = inputs**2 * (4 * pixels / intensity + 2 * outputs / FP32_FLOPS_PER_BYTE)
    return traffic - arithmetic - 3 * LAUNCH_BYTES


def _itemsize(precision: Precision) -> int:
    return 2 if precision in HALF_PRECISIONS else 4
