"""Layers that only move elements. Shapes and orders are channel-first, as in PyTorch."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from cudacnn.kernels.tensor import Tensor
from cudacnn.layers import moves
from cudacnn.layers.base import Layer
from cudacnn.layers.builder import Builder
from cudacnn.layers.geometry import AXES, Axis, channels_first, describe, grid_of, triple
from cudacnn.layers.options import Count, Margin, Margins, Sizes


class Split(Layer):
    """Cuts its input into equal `parts`, and gives one of them, counted from 0."""

    parts: Count = 2
    part: Margin
    axis: Axis = "channels"

    @model_validator(mode="after")
    def _check_part(self) -> Self:
        if self.part >= self.parts:
            raise ValueError(f"`part` counts from 0, so it must be under {self.parts}")
        return self

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        axis = AXES.index(self.axis)
        length, left = divmod(channels_first(x)[axis], self.parts)
        if left:
            shape = describe(x.shape[1:])
            raise ValueError(f"the {self.axis} of {shape} will not split into {self.parts}")
        return net.rearrange([x], moves.Slice(axis, self.part * length, (self.part + 1) * length))


class Pad(Layer):
    """Adds zeros on every side."""

    padding: Margins

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return net.rearrange([x], moves.Pad((0, *triple(self.padding, x.shape[1], 0))))


class Crop(Layer):
    """Keeps the centre."""

    size: Sizes

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        cuts = []
        for axis, size in enumerate(triple(self.size, x.shape[1], x.shape[1]), 1):
            if size > x.shape[axis]:
                raise ValueError(
                    f"a size of {size} is more than its input, {describe(x.shape[1:])}"
                )
            start = (x.shape[axis] - size) // 2
            cuts.append(moves.Slice(axis, start, start + size))
        return net.rearrange([x], *cuts)


class Reshape(Layer):
    """Reshapes to [units], [channels, height, width] or [channels, depth, height, width]."""

    shape: Annotated[list[Count], Field(min_length=1, max_length=4)]

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        if (wanted := math.prod(self.shape)) != math.prod(x.shape[1:]):
            raise ValueError(f"its input is {describe(x.shape[1:])}, which is not {wanted} values")
        return net.rearrange([x], moves.Reshape((self.shape[0], *grid_of(self.shape))))


class Permute(Layer):
    """Reorders the axes. `order` names the new channels, (depth,) height and width."""

    order: list[Axis]

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if sorted(self.order) not in (sorted(AXES), ["channels", "height", "width"]):
            raise ValueError("`order` must name channels, height and width once each")
        return self

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        axes = [AXES.index(axis) for axis in self.order]
        if len(axes) == 3:
            axes.insert(1, 1)
        return net.rearrange([x], moves.Transpose(tuple(axes)))
