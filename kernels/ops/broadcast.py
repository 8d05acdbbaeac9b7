"""Broadcasting and reduction, each of which is the gradient of the other.

Tensors are N x D x H x W x C, in either precision. The smaller one has a length of 1 on any of the
five axes, and the larger one's length on the others.
"""

from cudacnn.kernels.ops.base import Op
from cudacnn.kernels.tensor import Tensor


class Broadcast(Op, frozen=True):
    """y = scale * x * factor + addend, with x repeated to the shape that the other three have."""

    WRITES = ("y",)
    x: Tensor
    y: Tensor
    factor: Tensor | None = None
    addend: Tensor | None = None
    scale: float = 1.0


class Reduce(Op, frozen=True):
    """y = scale * sum(x * factor), over the axes where y has a length of 1."""

    WRITES = ("y",)
    x: Tensor
    y: Tensor
    factor: Tensor | None = None
    scale: float = 1.0
