"""Layers that rescale each element by its batch, its neighbours, a function or chance."""

from typing import Literal

from pydantic import Field

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.base import Activated, ActivationName, Layer
from cudacnn.layers.builder import Builder
from cudacnn.layers.initializers import filled
from cudacnn.layers.options import Count, Fraction, NonNegative, Positive, Share, Tuning, idle
from cudacnn.layers.parameters import Kind


class BatchNorm(Activated, Tuning):
    """While it is frozen, it normalises by its running statistics and leaves them alone."""

    scale: bool = True
    bias: bool = True
    scale_init: float = 1.0
    epsilon: Positive = 1e-5
    update: Fraction = 0.1
    statistics: Literal["batch", "running"] = "batch"

    def idle_keys(self) -> dict[str, str]:
        return (
            super().idle_keys()
            | idle(not self.scale, "without a scale", "scale_init")
            | idle(self.statistics == "running", "on running statistics", "update")
        )

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        def declare(role: str, kind: Kind, start: float) -> Tensor:
            return net.declare(self.vector(role, kind, (x.channels,), filled(start)))

        gamma = declare("weight", "scale", self.scale_init) if self.scale else None
        beta = declare("bias", "bias", 0) if self.bias else None
        old_mean = declare("running_mean", "statistic", 0)
        old_variance = declare("running_var", "statistic", 1)
        roles = "mean", "inverse_std", "scale", "shift"
        mean, inverse_std, scale, shift = (old_mean.like(f"{self.name}:{role}") for role in roles)
        given = gamma, beta, old_mean, old_variance
        if self.statistics == "batch" and f"{self.name}.running_mean" in net.learning:
            results = mean, inverse_std, scale, shift
            net.emit(ops.Statistics(x, net.step, *given, *results, self.epsilon, self.update))
        else:
            net.emit(ops.FrozenStatistics(*given, inverse_std, scale, shift, self.epsilon))
        return self.activate(net, net.pointwise(x, scale=scale, shift=shift))


class LRN(Activated):
    size: Count = 5
    alpha: NonNegative = 1e-4
    beta: NonNegative = 0.75
    k: Positive = 1.0

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        y = x.like(self.name)
        net.emit(ops.ResponseNorm(x, y, ops.Response(self.size, self.alpha, self.beta, self.k)))
        return self.activate(net, y)


class Activation(Activated):
    activation: ActivationName = Field(alias="function")

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return self.activate(net, x)


class Dropout(Layer):
    rate: Share = 0.5

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return net.dropout(x, self.rate)
