"""A convolution's shape as the kernels see it; conv/geometry.cuh reads its defines."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from cudacnn.kernels.cuda.launch import Define, GpuTarget, ceil_div, stored_shape
from cudacnn.kernels.ops import Window
from cudacnn.kernels.tensor import Tensor

DIRECT_THREADS = 128


class Axis(NamedTuple):
    inputs: int = 1
    outputs: int = 1
    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        """From the first tap to the last."""
        return (self.size - 1) * self.dilation

    @property
    def covered(self) -> bool:
        """By one window, with a tap for each input."""
        dense = self.padding == 0 and (self.dilation == 1 or self.size == 1)
        return dense and self.outputs == 1 and self.size == self.inputs


@dataclass(frozen=True)
class Geometry:
    """Channels are as stored. The source is x, and the destination y, unless `backward`."""

    batch: int
    axes: tuple[Axis, ...]
    in_channels: int
    out_channels: int
    backward: bool = False

    @classmethod
    def of(cls, x: Tensor, y: Tensor, window: Window, backward: bool = False) -> "Geometry":
        fields = window.size, window.stride, window.padding, window.dilation
        axes = tuple(map(Axis, x.shape[1:4], y.shape[1:4], *fields))
        return cls(x.shape[0], axes, stored_shape(x)[-1], stored_shape(y)[-1], backward)

    def flattened(self) -> "Geometry":
        """A window over the whole input is one tap over all its elements: a plain product."""
        if not all(axis.covered for axis in self.axes):
            return self
        elements = self.taps * self.in_channels
        return Geometry(self.batch, (Axis(),) * 3, elements, self.out_channels, self.backward)

    @property
    def taps(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def classes(self) -> int:
        return math.prod(axis.stride for axis in self.axes) if self.backward else 1

    @property
    def counts(self) -> tuple[int, ...]:
        """A class's pixels along each axis."""
        if self.backward:
            return tuple(ceil_div(axis.inputs, axis.stride) for axis in self.axes)
        return tuple(axis.outputs for axis in self.axes)

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(self.counts)

    @property
    def source_plane(self) -> tuple[int, ...]:
        return tuple(axis.outputs if self.backward else axis.inputs for axis in self.axes[1:])

    @property
    def source_channels(self) -> int:
        return self.out_channels if self.backward else self.in_channels

    @property
    def columns(self) -> int:
        return self.in_channels if self.backward else self.out_channels

    def defines(self) -> dict[str, Define]:
        axes = zip("DHW", self.axes, strict=True)
        return {
            "BACKWARD": int(self.backward),
            "BATCH": self.batch,
            "IN_C": self.in_channels,
            "OUT_C": self.out_channels,
            **{f"AXIS_{name}": ",".join(map(str, axis)) for name, axis in axes},
        }


def group_defines(
    x: Tensor, y: Tensor, groups: int, positions: int, target: GpuTarget
) -> dict[str, Define]:
    """What conv/grouped/groups.cuh reads."""
    return {
        "WORKING": target.type_name(None),
        "THREADS": DIRECT_THREADS,
        "POSITIONS": positions,
        "GROUPS": groups,
        "GROUP_IN": x.channels // groups,
        "GROUP_OUT": y.channels // groups,
        "WEIGHT_INPUTS": stored_shape(x)[-1] if groups == 1 else x.channels // groups,
    }
