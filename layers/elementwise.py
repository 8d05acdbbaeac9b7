"""Layers that act on each element alone: activation functions, a learned scale, and dropout."""

from pydantic import Field

from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.base import Activated, ActivationName, Layer
from cudacnn.layers.builder import Builder
from cudacnn.layers.options import Share


class Activation(Activated):
    activation: ActivationName = Field(alias="function")

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return self.activate(net, x)


class Dropout(Layer):
    rate: Share = 0.5

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return net.dropout(x, self.rate)
