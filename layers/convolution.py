"""Convolutions, whose filters are shared, sparsely connected, or one for each position."""

import math
from typing import ClassVar, Literal, Self

import numpy as np
from msgspec.structs import replace
from pydantic import model_validator

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor, constant
from cudacnn.layers import initializers, primitives
from cudacnn.layers.base import Activated, Weighted
from cudacnn.layers.builder import Builder
from cudacnn.layers.geometry import slide
from cudacnn.layers.options import Count, Margins, Sizes, Tuning
from cudacnn.layers.parameters import Parameter, Shape


class Sliding(Weighted, Activated):
    kernel: Sizes
    stride: Sizes = 1
    padding: Margins | Literal["same", "valid"] = 0
    dilation: Sizes = 1

    def window_on(self, x: Tensor) -> tuple[ops.Window, Shape]:
        return slide(x, self.kernel, self.stride, self.padding, self.dilation)


class Shared(Weighted, Activated):
    """The base of Conv, ConvCFM and NIN, whose filters are shared by all positions."""

    CONVOLVES: ClassVar[bool] = True
    channels: Count

    def filter_bank(
        self, x: Tensor, window: ops.Window, groups: int = 1, maps: int = 0
    ) -> Parameter:
        inputs = x.channels // groups
        if self.init == "whiten":
            if self.inputs != ["data"] or groups > 1:
                raise ValueError("`init: whiten` is for an ungrouped layer that reads the images")
            if np.greater(window.size, x.shape[1:4]).any():
                raise ValueError("`init: whiten` needs a kernel that fits inside the images")
            if self.channels > (most := 2 * inputs * window.taps):
                raise ValueError(f"`init: whiten` gives at most {most} channels for this kernel")
        shape = (self.channels, inputs, *_spatial_axes(x, window.size))
        return self.weight(shape, (self.channels, 1, inputs, window.taps), inputs=maps)

    def convolve(
        self, net: Builder, x: Tensor, window: ops.Window, grid: Shape, groups: int = 1
    ) -> Tensor:
        if x.channels % groups or self.channels % groups:
            counts = f"{x.channels} input and {self.channels} output channels"
            raise ValueError(f"{groups} groups do not divide its {counts}")
        bank, taps = self.filter_bank(x, window, groups), window.taps
        if groups == 1:
            x, window = net.unfolded(x, window, grid[2])
        weights = net.filters(bank, groups, taps // window.taps)
        bias = self.declare_bias(net, (self.channels,))
        return self.activate(net, net.conv(x, weights, bias, window, grid, groups))


class Conv(Shared, Sliding):
    """A convolution, which may be strided, dilated or grouped."""

    groups: Count = 1
    method: Literal["direct", "fft"] = "direct"

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method == "fft" and self.groups > 1:
            raise ValueError("`method: fft` takes no groups")
        return self

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        window, grid = self.window_on(x)
        if self.method == "direct":
            return self.convolve(net, x, window, grid, self.groups)
        weights = net.filters(self.filter_bank(x, window))
        y = net.record(primitives.FftConvolve(x, weights, None, window, grid))
        return self.activate(net, net.pointwise(y, shift=self.declare_bias(net, (self.channels,))))


class ConvCFM(Shared, Sliding):
    """Combines feature maps: all of them, `maps` for each output, or in learned proportions."""

    maps: Count | None = None
    mix: Literal["fixed", "learned"] = "fixed"

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        window, grid = self.window_on(x)
        maps = self.maps or x.channels
        if maps > x.channels:
            raise ValueError(f"`maps: {maps}` is more than the {x.channels} that its input has")
        if maps == x.channels and self.mix == "fixed":
            return self.convolve(net, x, window, grid)
        if self.init == "orthogonal" and maps < x.channels:
            raise ValueError("`init: orthogonal` needs all the maps")
        table = _connections(x.channels, self.channels, maps)
        bank = self.filter_bank(x, window, maps=maps)
        mask = table.T.reshape(*bank.shape[:2], *[1] * (len(bank.shape) - 2))
        masked = replace(bank, initialize=lambda *start: bank.initialize(*start) * mask)
        # Muon would fill in the missing connections.
        weights, mix = net.master_filters(replace(masked, is_matrix=False)), None
        if self.mix == "learned":
            logits = self.vector("mix", "bias", table.T.shape, initializers.filled(0))
            mix = net.declare(replace(logits, count=self.channels * maps))
        connected = constant(f"{self.name}:table", table)
        mixed = net.record(primitives.MixFilters(weights, connected, mix))
        bias = self.declare_bias(net, (self.channels,))
        return self.activate(net, net.conv(x, mixed, bias, window, grid))


class NIN(Shared):
    """A 1 x 1 convolution. With `matrix`, it saves its weights as PyTorch's Linear does."""

    matrix: bool = False

    def filter_bank(
        self, x: Tensor, window: ops.Window, groups: int = 1, maps: int = 0
    ) -> Parameter:
        bank = super().filter_bank(x, window, groups, maps)
        return replace(bank, shape=bank.shape[:2]) if self.matrix else bank

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return self.convolve(net, x, ops.Window(), x.shape[1:4])


class LocalConnect(Sliding):
    """Unshared filters: within each channel, or across channels when `channels` is given."""

    channels: Count | None = None
    padding: Margins | Literal["same", "valid"] = "same"

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        window, grid = self.window_on(x)
        units = (self.channels or x.channels, *_spatial_axes(x, grid))
        groups, inputs = (1, (x.channels,)) if self.channels else (x.channels, ())
        factors = (units[0], math.prod(grid), x.channels // groups, window.taps)
        bank = self.weight((*units, *inputs, *_spatial_axes(x, window.size)), factors)
        weights, bias = net.filters(bank, groups), self.declare_bias(net, units)
        return self.activate(net, net.conv(x, weights, bias, window, grid, groups))


class One(Activated, Tuning):
    """A scale and a shift for each element."""

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        units = (x.channels, *_spatial_axes(x, x.shape[1:4]))
        scales = self.vector("weight", "weight", units, initializers.filled(1))
        weights = net.filters(scales, x.channels)
        bias = net.declare(self.vector("bias", "bias", units, initializers.filled(0)))
        return self.activate(
            net, net.conv(x, weights, bias, ops.Window(), x.shape[1:4], x.channels)
        )


def _spatial_axes(x: Tensor, lengths: Shape) -> Shape:
    """The spatial axes of a saved shape, which has a depth only for volumes."""
    return lengths[1:] if x.shape[1] == lengths[0] == 1 else lengths


def _connections(inputs: int, outputs: int, maps: int) -> np.ndarray:
    """Each output reads a run of neighbouring inputs; the runs' starts cover the inputs evenly."""
    if inputs * outputs > 1 << 26:
        raise ValueError(f"a table of {inputs} x {outputs} connections is too large")
    starts = np.arange(outputs) * max(inputs, outputs) // outputs
    return (np.subtract.outer(np.arange(inputs), starts) % inputs < maps).astype(np.uint8)
