"""Operations that multiply matrices.

Weights are positions x taps x (inputs / groups) x outputs. Positions is 1 for shared filters, and
the number of output pixels for unshared ones, whose bias is positions x outputs. The outputs axis
is padded, and so is the inputs axis where groups is 1. A fully connected layer is a convolution
whose window is its whole input. Weights are WORKING; their gradients and biases are FULL.
"""

from msgspec import Struct

from cudacnn.kernels.ops.attention import Attention, AttentionGradient
from cudacnn.kernels.ops.base import Op, Producer
from cudacnn.kernels.ops.pointwise import (
    IDENTITY,
    NO_ACTIVATION,
    ActivationBackward,
    Dropout,
    Function,
    Pointwise,
    PointwiseGradient,
    Statistics,
)
from cudacnn.kernels.ops.window import Triple, Window
from cudacnn.kernels.tensor import Tensor


class Conv(Producer[Pointwise], frozen=True):
    """y = dropout(function(correlate(x, weights) * scale + bias + addend)); y may be FULL.

    With one group and shared filters, it may have a `consumer` that max-pools 2 x 2 windows. The
    stages of the two together must then be those of one Pointwise, without an addend.

    Such a convolution may instead store its `preactivation`, which is the input of a function that
    is not `backward_from_output`. Or it may store a `mask` of y, as a Pointwise does.

    If it is 1 x 1 at stride 1, and x has a multiple of 8 channels, those of a `second_source` may
    follow them.
    """

    WRITES = ("y", "preactivation", "mask")
    x: Tensor
    weights: Tensor
    y: Tensor
    window: Window
    groups: int = 1
    scale: Tensor | None = None
    bias: Tensor | None = None
    addend: Tensor | None = None
    function: Function = IDENTITY
    dropout: Dropout | None = None
    statistics: Statistics | None = None
    preactivation: Tensor | None = None
    mask: Tensor | None = None
    second_source: Tensor | None = None


class ThroughStatistics(Struct, frozen=True):
    """The part of a 1 x 1 convolution's dgrad that passes through its batch norm's statistics.

    It is linear in the convolution's input `x`. So dgrad takes x's channels as more channels of dy,
    whose own must be a multiple of 8, and its weights have outputs for both. It then adds `bias`,
    and leaves dx zero past the step's live images.
    """

    x: Tensor
    bias: Tensor
    step: Tensor


class ConvInputGradient(Producer[PointwiseGradient], frozen=True):
    """Dgrad: dx = (transposed correlation of dy + addend) * the activation's derivative.

    Without `activation.y`, the derivative is taken at `preactivation`. The addend has only the
    pixels of dx whose row and column are multiples of `addend_stride`, and is 0 at the others.

    With one group, shared filters and no activation, it may have a `consumer`. That is the gradient
    of either a 2 x 2 max pooling and its activation, or a batch norm with the batch's statistics.
    One that pools has a `pooled_x`. One that adds has a function that is `backward_from_output`.
    """

    WRITES = ("dx",)
    dy: Tensor
    weights: Tensor
    dx: Tensor
    window: Window
    groups: int = 1
    addend: Tensor | None = None
    activation: ActivationBackward = NO_ACTIVATION
    preactivation: Tensor | None = None
    addend_stride: int = 1
    through_statistics: ThroughStatistics | None = None


class ConvWeightGradient(Op, frozen=True):
    """Wgrad. With `accumulate` it adds to both outputs, for weights that are used repeatedly."""

    WRITES = ("d_weights", "d_bias")
    x: Tensor
    dy: Tensor
    d_weights: Tensor | None
    d_bias: Tensor | None
    window: Window
    groups: int = 1
    accumulate: bool = False


ConvPass = Conv | ConvInputGradient | ConvWeightGradient


class MixWeights(Op, frozen=True):
    """mixed[0, t, i, o] = weights[0, t, i, o] * factor[i, o], from FULL weights to WORKING ones.

    `connected` is inputs x outputs of uint8. With no `mix`, it is the factor. Otherwise the
    factor is the softmax of `mix` over each output's connected inputs, times their number.
    """

    WRITES = ("mixed",)
    weights: Tensor
    connected: Tensor
    mix: Tensor | None
    mixed: Tensor


class MixWeightsGradient(Op, frozen=True):
    WRITES = ("d_weights", "d_mix")
    weights: Tensor
    connected: Tensor
    mix: Tensor | None
    d_mixed: Tensor
    d_weights: Tensor | None
    d_mix: Tensor | None


def spectrum_shape(planes: int, grid: Triple) -> tuple[int, ...]:
    """The shape of the real FFTs of `planes` volumes, in complex64 (or 128, in gradient checks)."""
    return (planes, grid[0], grid[1], grid[2] // 2 + 1)


class FftConv(Op, frozen=True):
    """y = correlate(x, weights), with one group, as a product of spectra.

    `grid` is at least as large as the padded input, so nothing wraps around. The spectra of the
    N x inputs planes of x and the inputs x outputs filters are saved for the gradients.
    """

    WRITES = ("y", "x_spectrum", "weight_spectrum")
    x: Tensor
    weights: Tensor
    y: Tensor
    window: Window
    grid: Triple
    x_spectrum: Tensor
    weight_spectrum: Tensor


class FftConvGradient(Op, frozen=True):
    WRITES = ("dx", "d_weights")
    x_spectrum: Tensor
    weight_spectrum: Tensor
    dy: Tensor
    dx: Tensor | None
    d_weights: Tensor | None
    window: Window
    grid: Triple


def conv_tensors(op: ConvPass) -> tuple[Tensor, Tensor, Tensor | None]:
    """The convolution's x, y and weights. Where a pass has one's gradient, it stands in."""
    if isinstance(op, Conv):
        return op.x, op.y, op.weights
    if isinstance(op, ConvInputGradient):
        return op.dx, op.dy, op.weights
    return op.x, op.dy, op.d_weights


def is_dense(op: ConvPass) -> bool:
    """Whether it has one group and shared filters. A wgrad of the bias alone has no filters."""
    _, _, weights = conv_tensors(op)
    return weights is not None and op.groups == weights.shape[0] == 1


def multiply_flops(op: Op) -> int:
    """The FLOPs of a direct convolution, attention or their gradients, and 0 for all else."""
    match op:
        case Attention():
            return 2 * op.product_flops
        case AttentionGradient():
            return 4 * op.product_flops  # without what it recomputes
        case ConvInputGradient(weights=weights, dx=maps, through_statistics=ThroughStatistics()):
            return 2 * maps.size * weights.shape[3]
        case (
            Conv(weights=weights, y=maps)
            | FftConv(weights=weights, y=maps)
            | ConvInputGradient(weights=weights, dy=maps)
            | ConvWeightGradient(d_weights=Tensor() as weights, dy=maps)
        ):
            return 2 * maps.size * weights.shape[1] * weights.shape[2]
    return 0
