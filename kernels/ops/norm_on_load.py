"""A batch norm's gradient, fused into the convolution's gradients that read it."""

from cudacnn.kernels.ops.back_to_back import BackToBackGradients
from cudacnn.kernels.ops.base import Group
from cudacnn.kernels.ops.convolution import ConvInputGradient, ConvWeightGradient
from cudacnn.kernels.ops.pointwise import PointwiseGradient
from cudacnn.kernels.tensor import Tensor


class NormGradientOnLoad(Group, frozen=True):
    """A batch norm's gradient, and the only `reader` of its result, which is not an output.

    So once the norm's two sums are known, a kernel can compute the reader's dy as it loads.
    `gradient` is the norm's, with the batch's statistics, or a dgrad whose consumer that is. A
    wgrad as the reader is dense, and does not accumulate.
    """

    gradient: ConvInputGradient | PointwiseGradient
    reader: ConvWeightGradient | BackToBackGradients

    @property
    def links(self) -> list[Tensor]:
        return self.gradient.writes()[:1]
