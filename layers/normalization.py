"""Normalisation layers: over the batch, over a pixel's channels, or over neighbouring channels."""

from typing import Literal

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers import primitives
from cudacnn.layers.base import Activated
from cudacnn.layers.builder import Builder
from cudacnn.layers.initializers import filled
from cudacnn.layers.options import Count, Fraction, Idle, NonNegative, Positive, Tuning, idle


class Standardizing(Activated, Tuning):
    """What batch norm and layer norm share: a learned scale and shift for each channel."""

    scale: bool = True
    bias: bool = True
    scale_init: float = 1.0
    epsilon: Positive = 1e-5

    def idle_keys(self) -> dict[str, Idle]:
        return super().idle_keys() | idle(
            not self.scale, "without a scale", "scale_init", by="scale"
        )

    def declare_affine(self, net: Builder, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        gamma = self.vector("weight", "scale", (x.channels,), filled(self.scale_init))
        beta = self.vector("bias", "bias", (x.channels,), filled(0))
        return net.declare(gamma) if self.scale else None, net.declare(beta) if self.bias else None


class BatchNorm(Standardizing):
    """Batch normalisation. While frozen, it uses its running statistics without updating them."""

    update: Fraction = 0.1
    statistics: Literal["batch", "running"] = "batch"

    def idle_keys(self) -> dict[str, Idle]:
        is_running = self.statistics == "running"
        return super().idle_keys() | idle(
            is_running, "on running statistics", "update", by="statistics"
        )

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        gamma, beta = self.declare_affine(net, x)
        mean = net.declare(self.vector("running_mean", "statistic", (x.channels,), filled(0)))
        variance = net.declare(self.vector("running_var", "statistic", (x.channels,), filled(1)))
        updates = self.statistics == "batch" and f"{self.name}.running_mean" in net.learning
        momentum = self.update if updates else None
        norm = primitives.BatchNorm(x, gamma, beta, self.epsilon, mean, variance, momentum)
        return self.activate(net, net.record(norm))


class LayerNorm(Standardizing):
    """Normalises the channels of each pixel, as in ConvNeXt."""

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        norm = primitives.LayerNorm(x, *self.declare_affine(net, x), self.epsilon)
        return self.activate(net, net.record(norm))


class LRN(Activated):
    """Local response normalisation, as in Caffe and ONNX."""

    size: Count = 5
    alpha: NonNegative = 1e-4
    beta: NonNegative = 0.75
    k: Positive = 1.0

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        response = ops.Response(self.size, self.alpha, self.beta, self.k)
        return self.activate(net, net.record(primitives.ResponseNorm(x, response)))
