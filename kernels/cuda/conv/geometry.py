"""A convolution's shape as the kernels see it; geometry.cuh explains the terms."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from cudacnn.kernels.cuda.launch import Define, ceil_div, stored_shape
from cudacnn.kernels.ops import Window
from cudacnn.kernels.tensor import Tensor


class Axis(NamedTuple):
    inputs: int = 1
    outputs: int = 1
    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        """The distance from the first tap to the last."""
        return (self.size - 1) * self.dilation

    @property
    def is_global(self) -> bool:
        """Whether a single window covers the axis, with one tap for each input."""
        dense = self.padding == 0 and (self.dilation == 1 or self.size == 1)
        return dense and self.outputs == 1 and self.size == self.inputs


@dataclass(frozen=True)
class Geometry:
    """Channels include their padding. The source is x and the destination y, except in `dgrad`."""

    batch: int
    axes: tuple[Axis, ...]
    in_channels: int
    out_channels: int
    dgrad: bool = False
    gemm_groups: int = 1  # above 1, an implicit GEMM takes each of these groups separately

    @classmethod
    def of(cls, x: Tensor, y: Tensor, window: Window, dgrad: bool = False) -> "Geometry":
        fields = window.size, window.stride, window.padding, window.dilation
        axes = tuple(map(Axis, x.shape[1:4], y.shape[1:4], *fields))
        return cls(x.shape[0], axes, stored_shape(x)[-1], stored_shape(y)[-1], dgrad)

    def flattened(self) -> "Geometry":
        """Turns a fully connected layer into a 1 x 1 convolution, which is a plain GEMM."""
        if self.gemm_groups > 1 or not all(axis.is_global for axis in self.axes):
            return self
        elements = self.taps * self.in_channels
        return Geometry(self.batch, (Axis(),) * 3, elements, self.out_channels, self.dgrad)

    @property
    def is_2d(self) -> bool:
        depth = self.axes[0]
        return (
            depth.inputs == depth.outputs == depth.size == depth.stride == 1 and not depth.padding
        )

    @property
    def taps(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def phases(self) -> int:
        return math.prod(axis.stride for axis in self.axes) if self.dgrad else 1

    @property
    def counts(self) -> tuple[int, ...]:
        """The pixels of one phase along each axis."""
        if self.dgrad:
            return tuple(ceil_div(axis.inputs, axis.stride) for axis in self.axes)
        return tuple(axis.outputs for axis in self.axes)

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(self.counts)

    @property
    def source_plane(self) -> tuple[int, ...]:
        return tuple(axis.outputs if self.dgrad else axis.inputs for axis in self.axes[1:])

    @property
    def source_channels(self) -> int:
        return self.out_channels if self.dgrad else self.in_channels

    @property
    def destination_channels(self) -> int:
        return self.in_channels if self.dgrad else self.out_channels

    def tile_fits_group(self, tile_n: int) -> bool:
        """Whether tiles of this width each lie within one group."""
        return self.gemm_groups == 1 or self.destination_channels // self.gemm_groups % tile_n == 0

    def defines(self) -> dict[str, Define]:
        axes = zip("DHW", self.axes, strict=True)
        return {
            "DGRAD": int(self.dgrad),
            "GEMM_GROUPS": self.gemm_groups,
            "BATCH": self.batch,
            "IN_C": self.in_channels,
            "OUT_C": self.out_channels,
            **{f"AXIS_{name}": ",".join(map(str, axis)) for name, axis in axes},
        }
