"""A convolution's shape as the kernels see it; geometry.cuh explains the terms."""

import math
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.common.packs import listed
from cudacnn.kernels.cuda.launch import Define, stored_shape
from cudacnn.kernels.ops import Window
from cudacnn.kernels.tensor import Tensor, ceil_div

MIN_COORDINATE_BITS = 10  # three such fields fit a word, and all small images share a kernel
SHAPE = np.dtype([  # geometry.cuh's Shape
    ("counts", "u8", 3), ("group_channels", "u8", 2), ("limit", "u8"),
    ("source", "i4", 4), ("destination", "i4", 4), ("batch", "i4"), ("pixels", "i4"),
])  # fmt: skip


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


class Geometry(Struct, frozen=True):
    """Channels include their padding. The source is x and the destination y, except in `dgrad`."""

    batch: int
    axes: tuple[Axis, ...]
    in_channels: int
    out_channels: int
    dgrad: bool = False
    gemm_groups: int = 1  # above 1, an implicit GEMM takes each of these groups separately
    pooled: bool = False  # whether fprop goes on to pool 2 x 2 windows
    second_channels: int = 0  # how many of the source's channels lie in a second tensor

    @classmethod
    def of(cls, x: Tensor, y: Tensor, window: Window, dgrad: bool = False) -> "Geometry":
        fields = window.size, window.stride, window.padding, window.dilation
        axes = tuple(map(Axis, x.shape[1:4], y.shape[1:4], *fields))
        return cls(x.shape[0], axes, stored_shape(x)[-1], stored_shape(y)[-1], dgrad)

    def flattened(self) -> "Geometry":
        """Turns a fully connected layer into a 1 x 1 convolution, which is a plain GEMM."""
        if self.gemm_groups > 1 or not all(axis.is_global for axis in self.axes):
            return self
        return replace(self, axes=(Axis(),) * 3, in_channels=self.taps * self.in_channels)

    def then_pooled(self) -> "Geometry":
        """An odd last row or column is in no pooling window, so it is not even computed."""
        depth, *plane = self.axes
        even = (axis._replace(outputs=axis.outputs // 2 * 2) for axis in plane)
        return replace(self, axes=(depth, *even), pooled=True)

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
    def source_pixels(self) -> int:
        lengths = (axis.outputs if self.dgrad else axis.inputs for axis in self.axes)
        return self.batch * math.prod(lengths)

    @property
    def source_channels(self) -> int:
        return self.out_channels if self.dgrad else self.in_channels

    @property
    def destination_channels(self) -> int:
        return self.in_channels if self.dgrad else self.out_channels

    def tile_fits_group(self, tile_n: int) -> bool:
        """Whether tiles of this width each lie within one group."""
        return self.gemm_groups == 1 or self.destination_channels // self.gemm_groups % tile_n == 0

    def shape(self) -> np.ndarray:
        """The kernels' argument."""
        x = *(axis.inputs for axis in self.axes), self.in_channels
        y = *(axis.outputs for axis in self.axes), self.out_channels
        source, destination = (y, x) if self.dgrad else (x, y)
        counts = list(map(divisor, self.counts))
        groups = [divisor(extent[-1] // self.gemm_groups) for extent in (source, destination)]
        limit = 0  # twice a field's guard bit is the lowest bit of the field above
        for axis, count, length in zip(self.axes, self.counts, source[:-1], strict=True):
            if bits := self._coordinate_bits(axis, count):
                limit = ((limit + 1 << bits) + length - 1) % 2**64
        fields = counts, groups, limit, source, destination, self.batch, self.pixels
        return np.array([fields], SHAPE)

    def defines(self) -> dict[str, Define]:
        axes = list(zip(self.axes, self.counts, strict=True))
        windows = {
            f"AXIS_{name}": listed(*axis[2:], self._coordinate_bits(axis, count))
            for name, (axis, count) in zip("DHW", axes, strict=True)
        }
        long_axes = (3 - i for i, axis in enumerate(self.axes) if max(axis[:2]) > 1)
        keeps_size = all(
            count == axis.outputs if self.dgrad else (count, 1) == (axis.inputs, axis.stride)
            for axis, count in axes
        )
        return {
            "DGRAD": int(self.dgrad),
            **windows,
            "RANK": max(long_axes, default=0),
            "KEEPS_SIZE": keeps_size,
            "GROUPED": self.gemm_groups > 1,
        }

    def _coordinate_bits(self, axis: Axis, count: int) -> int:
        """The bits of a window's coordinate, with a guard bit; 0 if none leaves the source."""
        if self.dgrad:
            source, lowest = axis.outputs, ceil_div(axis.padding - axis.span, axis.stride)
            highest = count - 1 + ceil_div(axis.padding, axis.stride)
        else:
            source, lowest = axis.inputs, -axis.padding
            highest = (count - 1) * axis.stride + axis.span - axis.padding
        if lowest >= 0 and highest < source:
            return 0
        return max(1 + (max(highest, source) + max(-lowest, 0)).bit_length(), MIN_COORDINATE_BITS)
