"""Normalisation across the channels of each pixel: layer norm, and local response norm."""

from msgspec import Struct

from cudacnn.kernels.ops.base import Op
from cudacnn.kernels.tensor import Tensor


class LayerNorm(Op, frozen=True):
    """y = (x - mean) / sqrt(variance + epsilon) * gamma + beta

    The mean and the biased variance are those of one pixel's channels. No gamma is 1, no beta 0.
    """

    WRITES = ("y",)
    x: Tensor
    gamma: Tensor | None
    beta: Tensor | None
    y: Tensor
    epsilon: float


class LayerNormGradient(Op, frozen=True):
    """Recomputes the mean and variance, since it reads x anyway. An `addend` is added to dx."""

    WRITES = ("dx", "d_gamma", "d_beta")
    x: Tensor
    gamma: Tensor | None
    dy: Tensor
    dx: Tensor | None
    d_gamma: Tensor | None
    d_beta: Tensor | None
    epsilon: float
    addend: Tensor | None = None


class Response(Struct, frozen=True):
    """y[c] = x[c] / (k + alpha / size * sum(x[c - (size - 1) // 2 ... c + size // 2]^2))^beta"""

    size: int
    alpha: float
    beta: float
    k: float


class ResponseNorm(Op, frozen=True):
    WRITES = ("y",)
    x: Tensor
    y: Tensor
    response: Response


class ResponseNormGradient(Op, frozen=True):
    WRITES = ("dx",)
    x: Tensor
    dy: Tensor
    dx: Tensor
    response: Response
