"""Trains a convolution with the batch norm or channel scale after it folded into its epilogue.

The convolution's own output z is never stored. It is linear in x and in the weights, so each sum
over z that training needs follows from matrices of the weights' size. Below, w is the weights as a
matrix with a column for each output channel, and dy is the gradient of z * scale + shift.
"""

from typing import ClassVar

from msgspec.structs import replace

from cudacnn.kernels.ops.base import Op
from cudacnn.kernels.ops.pointwise import Pointwise, Statistics
from cudacnn.kernels.tensor import Tensor


class ConvStatistics(Statistics, frozen=True):
    """`Statistics` of z = x @ w + bias, for a 1 x 1 convolution at stride 1, from x's covariance.

    `mean` and `shift` are for x @ w, since the bias changes only the running mean. The gradient
    also needs x's `input_mean`, and the `covariance` of x with z, which has the weights' shape.

    It may be fused with the `producer` of x, if that is only a scale, a shift and a ReLU.
    """

    WRITES = (*Statistics.WRITES, "input_mean", "covariance")
    weights: Tensor
    bias: Tensor | None
    input_mean: Tensor
    covariance: Tensor
    producer: Pointwise | None = None

    def unfused(self) -> list[Op]:
        return [self.producer, replace(self, producer=None)] if self.producer else [self]


class ScaleWeights(Op, frozen=True):
    """scaled = w * scale. With that, a dgrad can read dy in place of the gradient of z.

    Several matrices, each with its own scale, are stacked. All but the last must then have a
    multiple of 8 rows.
    """

    WRITES = ("scaled",)
    weights: tuple[Tensor, ...]
    scales: tuple[Tensor, ...]
    scaled: Tensor


class FoldedGradient(Op, frozen=True):
    """The parameters' gradients, from the `raw` weight and bias gradients that wgrad takes of dy:

        d_weights = raw * scale,   d_bias = raw_bias * scale,   d_shift = raw_bias
        d_scale = (sum(w * raw) + (bias - mean) * raw_bias) * inverse_std

    The sum is over each column. A batch norm has a `mean` and an `inverse_std`, and then d_scale is
    gamma's gradient. Outputs that are None are not computed.
    """

    WRITES: ClassVar[tuple[str, ...]] = ("d_weights", "d_bias", "d_scale", "d_shift")
    raw: Tensor
    raw_bias: Tensor
    weights: Tensor
    bias: Tensor | None
    scale: Tensor
    mean: Tensor | None
    inverse_std: Tensor | None
    d_weights: Tensor
    d_bias: Tensor | None
    d_scale: Tensor | None
    d_shift: Tensor | None


class ConvStatisticsGradient(FoldedGradient, frozen=True):
    """A `FoldedGradient` that also goes through the statistics that a `ConvStatistics` took.

    With slope = scale * inverse_std * d_scale, over `count` live pixels (`pixels` in each image):

        d_weights = (raw - input_mean * raw_bias) * scale - covariance * slope,   d_bias = 0
        dx = concat(dy, x) @ transpose(dgrad_weights) + dgrad_bias
        dgrad_weights = concat(w * scale, -(w * slope / count) @ transpose(w))

    `dgrad_bias` gives dx a mean of 0, with `dgrad_weights` rounded as they are stored. Both are
    None if dx is not wanted. Otherwise the output channels are a multiple of 8.
    """

    WRITES = (*FoldedGradient.WRITES, "dgrad_weights", "dgrad_bias")
    step: Tensor
    pixels: int
    input_mean: Tensor
    covariance: Tensor
    dgrad_weights: Tensor | None
    dgrad_bias: Tensor | None
