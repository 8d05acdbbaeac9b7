"""Squeeze and excitation: a map is pooled whole, and multiplied by a gate that is made from that.

The map is usually an activated batch norm. These operations compute it again as they load its
input, so neither it nor its gradient is ever stored. The gate, the pooled map and their gradients
are N x 1 x 1 x 1 x C, and sums are over the pixels of one image.
"""

from msgspec import Struct

from cudacnn.kernels.ops.base import Op
from cudacnn.kernels.ops.pointwise import IDENTITY, Function, Scaling
from cudacnn.kernels.tensor import Tensor

MAX_GATED_IMAGES = 65535  # a CUDA grid's greatest depth


class Activated(Struct, frozen=True):
    """The map function(x * scale + shift). Its `derivative` is the function's, at that input."""

    x: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None
    function: Function = IDENTITY


class Squeeze(Op, frozen=True):
    """y = weight * sum(source)"""

    WRITES = ("y",)
    source: Activated
    y: Tensor
    weight: float


class Excite(Op, frozen=True):
    """y = function(source * gate + addend). This function or the source's is the identity.

    `mask` is as in `Pointwise`.
    """

    WRITES = ("y", "mask")
    source: Activated
    gate: Tensor
    y: Tensor
    addend: Tensor | None = None
    function: Function = IDENTITY
    mask: Tensor | None = None


class GateGradient(Op, frozen=True):
    """d_gate = sum(dy * source), where dy is the gradient of source * gate.

    `image_sums` is N x 4 x C, for the sums of dy * derivative, of dy * derivative * x, of the
    derivative and of derivative * x. They spare `SqueezeExciteGradient` a pass of its own.
    """

    WRITES = ("d_gate", "image_sums")
    source: Activated
    dy: Tensor
    d_gate: Tensor
    image_sums: Tensor | None = None


class SqueezeExciteGradient(Op, frozen=True):
    """With g = (dy * gate + weight * d_squeezed) * derivative, as in `PointwiseGradient`:

        d_shift = sum(g) over all images,   dx = scaling(g)

    Only dy and the derivative vary within an image, so any sums of g and of g * x come from
    `image_sums`. Outputs that are None are not computed.
    """

    WRITES = ("dx", "d_scale", "d_shift")
    source: Activated
    dy: Tensor
    gate: Tensor
    d_squeezed: Tensor
    weight: float
    dx: Tensor | None
    image_sums: Tensor | None = None
    scaling: Scaling | None = None
    d_shift: Tensor | None = None

    @property
    def d_scale(self) -> Tensor | None:
        return self.scaling.d_scale if self.scaling else None
