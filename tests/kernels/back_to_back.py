"""The fused passes of a widening and a narrowing 1 x 1 convolution, to test with."""

from msgspec import Struct
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor, ceil_div
from cudacnn.layers.plan.fusion.residuals import mask_of
from tests.kernels.convolutions import Layer
from tests.kernels.pointwise import RELU
from tests.kernels.samples import maps


class Pair(Struct, dict=True):
    """By default it lies between two bottlenecks. `stride` is the addend's, or 0 for none."""

    inputs: int = 64
    wide: int = 256
    outputs: int = 64
    shortcut: int = 0  # the channels of a second source
    function: ops.Function = RELU
    stride: int = 1
    size: tuple = (7, 9)
    batch: int = 3

    def __post_init__(self):
        self.first = Layer(self.batch, self.size, self.inputs, self.wide, 1)
        self.second = Layer(self.batch, self.size, self.wide, self.outputs, 1)
        self.shortcut_x = maps("shortcut", (self.batch, *self.size, self.shortcut))
        self.saves_input = not self.function.backward_from_output

    def fprops(self):
        """Before a batch norm or, as in ConvNeXt, before a channel scale and a sum."""
        wide, layer = self.second.x, self.second
        first = self.first.forward(bias=True, function=self.function)
        first = replace(first, y=wide, addend=wide.like("addend") if self.stride else None)
        if self.shortcut:
            weights = Layer(1, 1, self.inputs + self.shortcut, self.wide, 1).weights
            first = replace(first, second_source=self.shortcut_x, weights=weights)
        if self.saves_input:
            scale, addend = layer.vector("scale"), layer.y.like("residual")
            second = layer.forward(bias=True, scale=scale, addend=addend)
            return ops.BackToBackConvs(replace(first, preactivation=wide.like("before")), second)
        first = replace(first, scale=self.first.vector("scale"), mask=mask_of(wide))
        return ops.BackToBackConvs(first, layer.forward(moments=True))

    def gradients(self):
        wide, stride = self.second.x, self.stride
        activation = ops.ActivationBackward.of(self.function, None, wide)
        dgrad = self.second.input_gradient(activation=activation)
        if self.saves_input:
            dgrad = replace(dgrad, preactivation=wide.like("before"))
        elif stride:
            shape = self.batch, *(ceil_div(length, stride) for length in self.size), self.wide
            dgrad = replace(dgrad, addend=maps("addend", shape), addend_stride=stride)
        firsts = [replace(self.first.weight_gradient(bias=True), dy=dgrad.dx)]
        if self.shortcut:
            d_weights = Tensor("d_shortcut", (1, 1, self.shortcut, self.wide), Real.FULL, (2, 3))
            d_bias = firsts[0].d_bias.like("d_shortcut_bias")
            firsts.append(replace(firsts[0], x=self.shortcut_x, d_weights=d_weights, d_bias=d_bias))
        wgrad = self.second.weight_gradient(bias=self.saves_input)
        return ops.BackToBackGradients(wgrad, dgrad, *firsts)
