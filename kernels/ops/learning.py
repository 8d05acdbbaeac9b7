"""Operations that turn logits into a loss, and gradients into new weights."""

from typing import Literal

from msgspec import Struct

from cudacnn.kernels.ops.base import Group, Op
from cudacnn.kernels.ops.convolution import Conv, ConvInputGradient
from cudacnn.kernels.tensor import Arena, Tensor

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ADAM_EPSILON = 1e-8
MIN_LOSS_SCALE, MAX_LOSS_SCALE = 1.0, 2.0**32
LOSS_SCALE_GROWTH_STEPS = 2000


class Loss(Op, frozen=True):
    """One head's loss and its gradient, from FULL logits.

    An image's loss is `weight` times the sum, over its two labels, of the label's weight times:

    cross_entropy         the sum over classes of -t * log softmax(logits)
    binary_cross_entropy  the sum over classes of -t * log p - (1 - t) * log(1 - p), where
                          p = sigmoid(logits)
    mse                   the mean over classes of (logits - t)^2

    The target t is one-hot or, with a `target_table` (rows x classes), the label's row of that: an
    image's several classes, or a teacher's probabilities. `smoothing` moves t that far towards
    1 / classes, or towards 1 / 2 for binary cross-entropy.

    `log` is slots x N x 2, unpadded: row step.slot gets each image's loss, and 1 if the image is
    right by its first label, else 0. It is right if its first largest logit has the largest target
    or, for binary cross-entropy, if its logits are over 0 exactly where t is over 1 / 2.
    """

    WRITES = ("d_logits", "log")
    logits: Tensor
    targets: Tensor
    step: Tensor
    d_logits: Tensor
    log: Tensor
    kind: Literal["cross_entropy", "binary_cross_entropy", "mse"] = "cross_entropy"
    smoothing: float = 0.0
    weight: float = 1.0
    loss_scale: Tensor | None = None  # multiplies d_logits, but not the log
    target_table: Tensor | None = None


class SmallHead(Group, frozen=True):
    """A fully connected layer from a vector to at most 32 classes, its loss, and its dgrad.

    The layer has no stage but a bias, and the dgrad none but a derivative from `activation.y`.
    """

    fprop: Conv
    loss: Loss
    dgrad: ConvInputGradient


class SparsityPenalty(Op, frozen=True):
    """weight * w * the sum over channels of KL(target || m), and its gradient.

    m is the channel's mean over the live images and all pixels, clipped to [1e-6, 1 - 1e-6] (the
    gradient ignores the clip), and w the sum of all the targets' weights. `log` is slots x C,
    unpadded: row step.slot gets each channel's term. dx is 0 past the live images.
    """

    WRITES = ("dx", "log")
    x: Tensor
    targets: Tensor
    step: Tensor
    dx: Tensor
    log: Tensor
    target: float
    weight: float
    loss_scale: Tensor | None = None  # multiplies dx, but not the log


class Cast(Op, frozen=True):
    """Copies an arena into one of the same shapes, in either precision."""

    WRITES = ("destination",)
    source: Arena
    destination: Arena


class Accumulate(Op, frozen=True):
    """totals = gradients + (totals if step.keep else 0)"""

    WRITES = ("totals",)
    gradients: Arena
    totals: Arena
    step: Tensor


class AllReduce(Op, frozen=True):
    """Sums a contiguous run of a FULL arena's parts, in the arena's order, over all ranks."""

    WRITES = ("parts",)
    parts: tuple[Tensor, ...]


class UnscaleGradients(Op, frozen=True):
    """Ends a backward pass of dynamic loss scaling. `loss_scale` is one LOSS_SCALE record.

    Divides the gradients by the scale, and replaces any that are not finite by 0. If there was
    one, the step is skipped: the scale halves, good_steps = 0, and the other two counts grow by 1.
    Otherwise bad_steps = 0 and good_steps += 1, and at LOSS_SCALE_GROWTH_STEPS the scale doubles
    and good_steps = 0. The scale stays between MIN_LOSS_SCALE and MAX_LOSS_SCALE.

    In a skipped step, a `DualStep`, `Orthogonalize` or `Update` that is given the record changes
    nothing, except that the gradients may end with any finite values.
    """

    WRITES = ("gradients", "loss_scale")
    gradients: Arena
    loss_scale: Tensor


class ClipGradNorm(Op, frozen=True):
    """Scales gradients by norm / (their norm + 1e-6), which is capped at 1 unless `exactly`."""

    WRITES = ("gradients",)
    gradients: Arena
    norm: float
    exactly: bool = False


class MuonMatrix(Struct, frozen=True):
    """Three FULL tensors with the shape of shared weights, read as (taps x inputs) x outputs."""

    value: Tensor
    gradient: Tensor
    velocity: Tensor
    group: int


class Orthogonalize(Op, frozen=True):
    """Turns each gradient g into Muon's direction, which `Update` then applies.

    With m the group's momentum: velocity = m * velocity + g; X = g + m * velocity, over its
    Frobenius norm + 1e-7; then `iterations` times A = X X^T, X = a X + (b A + c A A) X, with
    NEWTON_SCHULZ and in WORKING precision; g = X. If the group's `renormalize` is set, the value
    is also scaled to a norm of sqrt(outputs).
    """

    WRITES = ("matrices",)
    matrices: tuple[MuonMatrix, ...]
    rates: Tensor
    iterations: int
    loss_scale: Tensor | None = None


class DualStep(Op, frozen=True):
    """Dual-free SDCA's direction, which `Update` then applies.

    `duals` has a gradient's shape after an axis of n batches:
    gradient += duals[step.batch]; duals[step.batch] -= rate * pull * gradient
    """

    WRITES = ("gradient", "duals")
    gradient: Tensor
    duals: Tensor
    step: Tensor
    rates: Tensor
    group: int
    pull: float
    loss_scale: Tensor | None = None


class Rule(Struct, frozen=True):
    """How one parameter w is updated, with the rate r and momentum m of its group, as in PyTorch.

    none      w is unchanged
    descend   w = w * (1 - r * decay) - r * g
    sgd       g += decay * w; v = m * v + g; w -= r * v
    nesterov  the same, but w -= r * (g + m * v)
    adamw     v = m * v + (1 - m) * g; s = beta2 * s + (1 - beta2) * g^2;
              w = w * (1 - r * decay) - r * v * c1 / (sqrt(s * c2) + ADAM_EPSILON)

    v is the momentum buffer, s the second moment, and c1 and c2 are Adam's bias corrections.
    """

    kind: Literal["none", "descend", "sgd", "nesterov", "adamw"] = "none"
    group: int = 0
    decay: float = 0.0
    beta2: float = 0.999


class Update(Op, frozen=True):
    """Applies one rule to each part of `values`, and copies what changed to `working`.

    Then, for every part, average += (1 - step.average) * (value - average). There is no `working`
    in fp32, and no `second_moment` without adamw.
    """

    WRITES = ("values", "working", "momentum", "second_moment", "average")
    rules: tuple[Rule, ...]
    rates: Tensor
    step: Tensor
    gradients: Arena
    values: Arena
    working: Arena | None
    momentum: Arena
    second_moment: Arena | None
    average: Arena | None
    loss_scale: Tensor | None = None
