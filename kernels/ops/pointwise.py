"""Memory-bound operations: activations, batch norm, pooling and merging."""

from typing import ClassVar, Literal, Self

from msgspec import Struct

from cudacnn.kernels.ops.base import Op, Producer
from cudacnn.kernels.ops.window import Window
from cudacnn.kernels.tensor import Tensor

FunctionName = Literal[
    "identity", "relu", "leaky_relu", "tanh", "scaled_tanh", "sigmoid", "gelu", "silu",
    "hard_sigmoid", "hard_swish", "clamp", "reciprocal", "sqrt", "exp", "log", "sin", "cos",
]  # fmt: skip
MergeMode = Literal["sum", "product", "max", "min"]


class Function(Struct, frozen=True):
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


class Dropout(Struct, frozen=True):
    """Keeps element i of image n, times 1 / (1 - rate), if uniform(key of n, salt, i) >= rate.

    i counts through D x H x W x C without padding; the comparison is in float32.
    """

    rate: float
    salt: int
    targets: Tensor


class Pooling(Struct, frozen=True):
    """Taps outside the input are ignored: `average` divides by the number of taps inside.

    For max and min, the first extreme tap is chosen, or a NaN. `argmax` (uint8, or int32 for
    over 256 taps) records its index, if a gradient will need it.
    """

    mode: Literal["max", "min", "average", "sum"]
    window: Window

    def sums_whole_images(self, x: Tensor, y: Tensor) -> bool:
        window = self.window
        whole = window.span == window.size == x.shape[1:4] and not any(window.padding)
        return whole and y.shape[1:4] == (1, 1, 1) and self.mode in ("sum", "average")

    @property
    def tap_weight(self) -> float:
        """The weight of a tap in a sum or an average, if all taps are inside the input."""
        return 1 / self.window.taps if self.mode == "average" else 1.0


class Statistics(Op, frozen=True):
    """Batch normalisation's scale and shift, which a `Pointwise` or a `Conv` then applies.

    Takes the mean and biased variance of the live images of x, and updates the running ones (the
    variance unbiased) by `momentum`, unless there are under two values or that channel's variance
    is not finite. With no live image, mean and variance are 0. No gamma is 1, and no beta 0.

    inverse_std = 1 / sqrt(variance + epsilon); scale = gamma * inverse_std;
    shift = beta - mean * scale
    """

    WRITES: ClassVar[tuple[str, ...]] = (
        "running_mean", "running_variance", "mean", "inverse_std", "scale", "shift",
    )  # fmt: skip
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


class FrozenStatistics(Op, frozen=True):
    """Batch normalisation's scale and shift, from the running mean and variance."""

    WRITES = ("inverse_std", "scale", "shift")
    gamma: Tensor | None
    beta: Tensor | None
    mean: Tensor
    variance: Tensor
    inverse_std: Tensor
    scale: Tensor
    shift: Tensor
    epsilon: float


class Pointwise(Producer["Pointwise"], frozen=True):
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

    @property
    def global_pooling(self) -> Pooling | None:
        """Its pooling, if that sums or averages whole images, and it has no other stage."""
        others = self.scale, self.shift, self.addend, self.dropout, self.statistics, self.consumer
        if not self.pooling or any(others) or self.function != IDENTITY:
            return None
        return self.pooling if self.pooling.sums_whole_images(self.x, self.y) else None


class ActivationBackward(Struct, frozen=True):
    """Multiplies a gradient by the derivative of a function and its dropout, from their output y.

    `y` is None for the identity, and for a function whose derivative needs its input. A kernel may
    read the forward pass's `mask` in its place.
    """

    function: Function = IDENTITY
    dropout: Dropout | None = None
    y: Tensor | None = None
    mask: Tensor | None = None

    @classmethod
    def of(cls, function: Function, dropout: Dropout | None, y: Tensor) -> Self:
        reads_y = function.backward_from_output and function != IDENTITY
        return cls(function, dropout, y if reads_y else None)


NO_ACTIVATION = ActivationBackward()


class Preactivation(Struct, frozen=True):
    """The function's input, to be computed again as x * scale + shift + addend."""

    x: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None
    addend: Tensor | None = None


class PoolingBackward(Struct, frozen=True):
    """Unpools a gradient. The tensors are the forward pass's; a kernel may ignore `pooled_x`."""

    pooling: Pooling
    argmax: Tensor | None = None
    pooled_x: Tensor | None = None


class ScaleBackward(Struct, frozen=True):
    """dx = scale * g, for a scale that needs no gradient."""

    scale: Tensor
    d_scale: ClassVar[None] = None


class LearnedScaleBackward(Struct, frozen=True):
    """dx = scale * g, and d_scale = sum(g * x)."""

    scale: Tensor
    x: Tensor
    d_scale: Tensor


class BatchNormBackward(Struct, frozen=True):
    """d_scale = sum(g * z), with z = (x - mean) * inverse_std. It is gamma's gradient.

    `step` says that the statistics were the batch's own. Then dx = scale * (g - (sum(g) + z *
    d_scale) / count) over the live images, and 0 past them. Otherwise dx = scale * g.
    """

    scale: Tensor
    x: Tensor
    mean: Tensor
    inverse_std: Tensor
    step: Tensor | None
    d_scale: Tensor | None


Scaling = ScaleBackward | LearnedScaleBackward | BatchNormBackward


class PointwiseGradient(Producer["PointwiseGradient"], frozen=True):
    """Takes dy back through a Pointwise's stages. Outputs that are None are not computed.

        g = unpool(dy * derivative),   d_addend = g,   d_shift = sum(g),   dx = scaling(g)

    Sums are over all but the channel. The derivative comes from `activation.y` or `preactivation`,
    and a kernel that has both may choose. All stages name the same x and scale.

    With a `batch_norm`, there may be a `consumer` that does nothing but unpool a 2 x 2 max pooling.
    """

    WRITES = ("dx", "d_addend", "d_scale", "d_shift")
    dy: Tensor
    activation: ActivationBackward = NO_ACTIVATION
    preactivation: Preactivation | None = None
    unpooling: PoolingBackward | None = None
    scaling: Scaling | None = None
    dx: Tensor | None = None
    d_addend: Tensor | None = None
    d_shift: Tensor | None = None

    @property
    def d_scale(self) -> Tensor | None:
        return self.scaling.d_scale if self.scaling else None

    @property
    def batch_norm(self) -> BatchNormBackward | None:
        """`scaling`, if the gradient flows through the batch's own statistics."""
        norm = self.scaling
        return norm if isinstance(norm, BatchNormBackward) and norm.step else None

    @property
    def unpooling_after(self) -> PoolingBackward | None:
        """The unpooling that its consumer applies to dx."""
        return self.consumer.unpooling if self.consumer else None

    @property
    def x(self) -> Tensor | None:
        """The forward pass's input, if a stage reads it."""
        if isinstance(self.scaling, LearnedScaleBackward | BatchNormBackward):
            return self.scaling.x
        return self.preactivation.x if self.preactivation else None

    @property
    def like_x(self) -> Tensor:
        """A tensor with the shape of g."""
        return self.x or self.dx or self.d_addend or self.dy

    @property
    def global_pooling(self) -> Pooling | None:
        """Its pooling, if that sums or averages whole images, and it has no other stage."""
        others = self.scaling, self.d_addend, self.d_shift, self.consumer
        if not (self.unpooling and self.dx) or any(others) or self.activation != NO_ACTIVATION:
            return None
        pooling = self.unpooling.pooling
        return pooling if pooling.sums_whole_images(self.dx, self.dy) else None

    @property
    def has_addend(self) -> bool:
        """Whether it reads the forward pass's addend, or writes its gradient."""
        return bool(self.d_addend or (self.preactivation and self.preactivation.addend))


class Merge(Op, frozen=True):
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


class MergeGradient(Op, frozen=True):
    WRITES = ("da", "db")
    a: Tensor
    b: Tensor
    dy: Tensor
    da: Tensor | None
    db: Tensor | None
    mode: Literal["product", "max", "min"]
