"""Fused passes of a depthwise convolution with a small filter, which memory alone limits."""

from cudacnn.kernels.ops.base import Group
from cudacnn.kernels.ops.convolution import Conv, ConvInputGradient, ConvWeightGradient
from cudacnn.kernels.ops.pointwise import Pointwise
from cudacnn.kernels.tensor import Tensor


class DepthwisePass(Group, frozen=True):
    """A pass whose x may be the result of `activation`, which is then not an output.

    `activation` applies only a function, which must keep zero at zero, so a kernel can apply it as
    it loads, padding and all.
    """

    activation: Pointwise | None

    @property
    def links(self) -> list[Tensor]:
        return self.activation.writes() if self.activation else []


class ActivatedDepthwise(DepthwisePass, frozen=True):
    """fprop, with no epilogue but a batch norm's statistics."""

    activation: Pointwise
    conv: Conv


class DepthwiseGradients(DepthwisePass, frozen=True):
    """dgrad and wgrad, in one pass over x and dy. There is no bias, addend or dropout.

    dgrad takes any derivative at the input of `activation` or, without one, from x.
    """

    dgrad: ConvInputGradient
    wgrad: ConvWeightGradient
