"""Chooses the family of kernels that runs a pass of a convolution."""

import enum

from msgspec import Struct

from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.launch import CHANNEL_MULTIPLE, GpuTarget
from cudacnn.kernels.ops import Conv, ConvInputGradient

NARROWEST_TILE = 16  # of an implicit GEMM, along N
DIAGONAL_BLOCK = 32  # channels that a warp of the block-diagonal kernels multiplies
MAX_DIAGONAL_TAPS = 27  # their weights take 2 KiB of shared memory a tap, and Turing has 64
MAX_DEPTHWISE_SIDE = 7  # a thread holds a channel's whole filter in registers


class Algorithm(enum.Enum):
    IMPLICIT_GEMM = enum.auto()  # dense layers, and groups that are wide enough for its tiles
    DEPTHWISE = enum.auto()
    BLOCK_DIAGONAL = enum.auto()  # narrow groups, several to an MMA
    DIRECT = enum.auto()  # everything else


class Groups(Struct, frozen=True):
    """How a convolution's channels, without their padding, are divided."""

    count: int
    in_channels: int
    out_channels: int
    positions: int  # 1, unless filters are unshared

    @classmethod
    def of(cls, op: Conv | ConvInputGradient) -> "Groups":
        positions, _, inputs, out_channels = op.weights.shape
        return cls(op.groups, op.groups * inputs, out_channels, positions)

    @property
    def inputs(self) -> int:
        return self.in_channels // self.count

    @property
    def outputs(self) -> int:
        return self.out_channels // self.count


def choose_algorithm(groups: Groups, geometry: Geometry, target: GpuTarget) -> Algorithm:
    if groups.positions > 1:
        return Algorithm.DIRECT
    if groups.count == 1:
        return Algorithm.IMPLICIT_GEMM
    if groups.inputs == groups.outputs == 1 and _suits_depthwise(geometry):
        return Algorithm.DEPTHWISE
    tiles_a_block = groups.inputs == groups.outputs > 1 and DIAGONAL_BLOCK % groups.inputs == 0
    if tiles_a_block and target.tier != "plain" and geometry.taps <= MAX_DIAGONAL_TAPS:
        return Algorithm.BLOCK_DIAGONAL
    source, destination = groups.inputs, groups.outputs
    if geometry.dgrad:
        source, destination = destination, source
    if source % CHANNEL_MULTIPLE == 0 and destination % NARROWEST_TILE == 0:
        return Algorithm.IMPLICIT_GEMM
    return Algorithm.DIRECT


def _suits_depthwise(geometry: Geometry) -> bool:
    plain_windows = all(axis.stride <= 2 and axis.dilation == 1 for axis in geometry.axes[1:])
    _, rows, columns = geometry.axes
    # A narrow filter may be taller. Each of its rows also takes 8 registers for sums.
    fits = rows.size * (columns.size + 8) <= MAX_DEPTHWISE_SIDE * (MAX_DEPTHWISE_SIDE + 8)
    return geometry.is_2d and plain_windows and fits and columns.size <= MAX_DEPTHWISE_SIDE
