"""A 1 x 1 convolution and the max pooling after it, fused so that its output is never stored.

Such a pair ends each stage of a network in network. The convolution is dense, with a stride of 1.
The pooling has 3 x 3 windows, a stride of 2 and a padding of at most 1. It may end in a ReLU, and
has no other stage. All maps are flat and WORKING, and the outputs are a multiple of 8.
"""

from typing import ClassVar

from cudacnn.kernels.ops.base import Group
from cudacnn.kernels.ops.convolution import Conv, ConvInputGradient, ConvWeightGradient
from cudacnn.kernels.ops.pointwise import Pointwise, PointwiseGradient
from cudacnn.kernels.tensor import Tensor


class Pooled(Group, frozen=True):
    MAX_INPUTS: ClassVar = 64
    MAX_OUTPUTS: ClassVar = 128

    @property
    def links(self) -> list[Tensor]:
        return self.parts[0].writes()


class PooledConv(Pooled, frozen=True):
    """`conv` has no stage but a bias."""

    conv: Conv
    pool: Pointwise


class PooledGradients(Pooled, frozen=True):
    """dgrad may take a ReLU's derivative from wgrad's x, and has no other stage.

    wgrad does not accumulate.
    """

    unpool: PointwiseGradient
    dgrad: ConvInputGradient
    wgrad: ConvWeightGradient
