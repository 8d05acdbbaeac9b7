"""Layers that act on each element alone: activation functions, a learned scale, and dropout."""

from msgspec.structs import replace
from pydantic import Field

from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.base import Activated, ActivationName, Layer
from cudacnn.layers.builder import Builder
from cudacnn.layers.initializers import filled
from cudacnn.layers.options import Share, Tuning


class Activation(Activated):
    """An activation function as a layer of its own."""

    activation: ActivationName = Field(alias="function")

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return self.activate(net, x)


class ChannelScale(Layer, Tuning):
    """A learned scale for each channel. The parameter has the layer's own name, as in timm."""

    scale_init: float = 1.0

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        scale = self.vector("weight", "scale", (x.channels,), filled(self.scale_init))
        return net.multiply(x, net.declare(replace(scale, name=self.name)))


class Dropout(Layer):
    """Zeroes random values in training, and scales up the rest."""

    rate: Share = 0.5

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return net.dropout(x, self.rate)


class DropPath(Layer):
    """Stochastic depth: drops an image's whole map, at the end of a residual branch."""

    rate: Share = 0.1

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        if not (self.rate and net.training):
            return x
        return net.multiply(x, net.dropout(net.constant(1), self.rate))
