"""Memory-bound operations: activations, batch norm, pooling and merging."""

from dataclasses import dataclass
from typing import Literal, Self

from cudacnn.kernels.ops.base import Op, Producer
from cudacnn.kernels.ops.window import Window
from cudacnn.kernels.tensor import Tensor

FunctionName = Literal[
    "identity", "relu", "leaky_relu", "tanh", "scaled_tanh", "sigmoid", "gelu", "silu",
    "hard_sigmoid", "hard_swish", "clamp", "reciprocal", "sqrt", "exp", "log", "sin", "cos",
]  # fmt: skip
MergeMode = Literal["sum", "product", "max", "min"]


@dataclass(frozen=True)
class Function:
    """leaky_relu has slope `a` >= 0, clamp is to [a, b], scaled_tanh is 1.7159 tanh(2x / 3), and
    gelu is the exact one. hard_sigmoid is x / 6 + 1 / 2 clamped to [0, 1], and hard_swish is x
    times that. At a kink, the derivative is that of the flatter side. NaN stays NaN.
    """

    name: FunctionName = "identity"
    a: float = 0.0
    b: float = 0.0

    @property
    def backward_from_output(self) -> bool:
        """Whether its output determines its derivative. If so, it commutes with max pooling."""
        return self.name in ("identity", "relu", "leaky_relu", "tanh", "scaled_tanh", "sigmoid")


IDENTITY = Function()


@dataclass(frozen=True)
class Dropout:
    """Keeps element i of image n, times 1 / (1 - rate), if uniform(key of n, salt, i) >= rate.

    i counts through D x H x W x C without padding; the comparison is in float32.
    """

    rate: float
    salt: int
    targets: Tensor


@dataclass(frozen=True)
class Pooling:
    """Taps outside the input are ignored: `average` divides by the number of taps inside.

    For max and min, the first extreme tap is chosen, or a NaN. `argmax` (uint8, or int32 for
    over 256 taps) records its index, if a gradient will need it.
    """

    mode: Literal["max", "min", "average", "sum"]
    window: Window


@dataclass(frozen=True, eq=False)
class Statistics(Op):
    """Batch normalisation's scale and shift, which a `Pointwise` or a `Conv` then applies.

    Takes the mean and biased variance of the live images of x, and updates the running ones (the
    variance unbiased) by `momentum`, unless there are under two values or that channel's variance
    is not finite. With no live image, mean and variance are 0. No gamma is 1, and no beta 0.

    inverse_std = 1 / sqrt(variance + epsilon); scale = gamma * inverse_std;
    shift = beta - mean * scale
    """

    WRITES = ("running_mean", "running_variance", "mean", "inverse_std", "scale", "shift")
    x: Tensor
    step: Tensor
    gamma: Tensor | None
    beta: Tensor | None
    running_mean: Tensor
    running_variance: Tensor
    mean: Tensor
    inverse_std: Tensor
    scale: Tensor
    shift: Tensor
    epsilon: float
    momentum: float


@dataclass(frozen=True, eq=False)
class FrozenStatistics(Op):
    """The same scale and shift, from the running mean and variance."""

    WRITES = ("inverse_std", "scale", "shift")
    gamma: Tensor | None
    beta: Tensor | None
    mean: Tensor
    variance: Tensor
    inverse_std: Tensor
    scale: Tensor
    shift: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class Pointwise(Producer["Pointwise"]):
    """y = dropout(function(pool(x * scale + shift + addend))), each stage optional.

    `scale` and `shift` are per channel. With pooling, the function is `backward_from_output`.

    Two more outputs can spare the gradient from reading a larger tensor. `mask` is uint8, with a
    byte for each 8 channels, whose bit c % 8 says whether y > 0. `pooled_x` is x at the argmax.
    A back end that never reads them need write them only if they are persistent.

    With only a scale and a shift, it may have a `consumer` that has both too, and adds y.
    """

    WRITES = ("y", "argmax", "mask", "pooled_x")
    x: Tensor
    y: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None
    addend: Tensor | None = None
    pooling: Pooling | None = None
    argmax: Tensor | None = None
    function: Function = IDENTITY
    dropout: Dropout | None = None
    statistics: Statistics | None = None
    mask: Tensor | None = None
    pooled_x: Tensor | None = None


@dataclass(frozen=True)
class ActivationBackward:
    """Multiplies a gradient by the derivative of a function and its dropout, from their output y.

    `y` is None for the identity, and for a function whose derivative needs its input.
    """

    function: Function = IDENTITY
    dropout: Dropout | None = None
    y: Tensor | None = None

    @classmethod
    def of(cls, function: Function, dropout: Dropout | None, y: Tensor) -> Self:
        reads_y = function.backward_from_output and function != IDENTITY
        return cls(function, dropout, y if reads_y else None)


NO_ACTIVATION = ActivationBackward()


@dataclass(frozen=True, eq=False)
class PointwiseGradient(Producer["PointwiseGradient"]):
    """With g = unpool(dy * derivative), shaped like x, and z = (x - mean) * inverse_std:

        d_addend = g,   d_shift = sum(g),   d_scale = sum(g * z),   dx = scale * g

    Sums are over all but the channel, and z = x where there is no `mean`. `step` says that the
    statistics were the batch's own: then dx = scale * (g - (d_shift + z * d_scale) / count)
    over the live images and 0 past them. Outputs that are None are not computed.

    Without `activation.y`, the derivative is taken at x * scale + shift + addend. A kernel may do
    that for any function if x is given and d_addend is not, since the forward pass's addend is then
    given too. Inputs that nothing above needs are None.

    `mask` and `pooled_x` are the forward pass's, and a kernel may ignore them. With `step`, there
    may be a `consumer` that does nothing but unpool a 2 x 2 max pooling.
    """

    WRITES = ("dx", "d_addend", "d_scale", "d_shift")
    dy: Tensor
    activation: ActivationBackward = NO_ACTIVATION
    pooling: Pooling | None = None
    argmax: Tensor | None = None
    x: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    addend: Tensor | None = None
    mean: Tensor | None = None
    inverse_std: Tensor | None = None
    step: Tensor | None = None
    dx: Tensor | None = None
    d_addend: Tensor | None = None
    d_scale: Tensor | None = None
    d_shift: Tensor | None = None
    mask: Tensor | None = None
    pooled_x: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Merge(Op):
    """y = a and b combined, element by element. Each of the three may be in either precision.

    `sum` is weights[0] * a + weights[1] * b, and may do without b. Max and min propagate NaN,
    and choose a on a tie. The three have the same size and channels, if not the same shape.
    """

    WRITES = ("y",)
    a: Tensor
    b: Tensor | None
    y: Tensor
    mode: MergeMode = "sum"
    weights: tuple[float, float] = (1.0, 1.0)


@dataclass(frozen=True, eq=False)
class MergeGradient(Op):
    WRITES = ("da", "db")
    a: Tensor
    b: Tensor
    dy: Tensor
    da: Tensor | None
    db: Tensor | None
    mode: Literal["product", "max", "min"]
