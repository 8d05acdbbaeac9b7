"""The work of the depthwise and block-diagonal kernels, with the padding and zeros they add."""

import math
from typing import NamedTuple

from cudacnn.kernels.cuda.conv.algorithms import DIAGONAL_BLOCK
from cudacnn.kernels.cuda.conv.geometry import Axis, Geometry
from cudacnn.kernels.cuda.launch import Launch, ceil_div


class GroupedWork(NamedTuple):
    warp_tiles: float  # how often a warp runs the code around the main loop
    flops: float


def grouped_work(launch: Launch) -> GroupedWork | None:
    """Reads the shape back from the defines. None for a launch of any other kernel."""
    if not launch.kernel.endswith(("_depthwise", "_block_diagonal")):
        return None
    defines, wgrad = launch.defines, launch.kernel.startswith("wgrad")
    axes = tuple(Axis(*map(int, defines[f"AXIS_{axis}"].split(","))) for axis in "DHW")
    channels = defines["IN_C"]
    geometry = Geometry(defines["BATCH"], axes, channels, channels, bool(defines["DGRAD"]))
    warps = math.prod(launch.grid) * math.prod(launch.block) / 32

    if launch.kernel.endswith("_depthwise"):
        height, width = (axis.inputs if geometry.dgrad else axis.outputs for axis in axes[1:])
        segments = geometry.batch * height * ceil_div(width, defines["TILE_W"])
        packs = ceil_div(channels, 8 * defines["BLOCK_PACKS"]) * defines["BLOCK_PACKS"]
        flops = 2 * segments * defines["TILE_W"] * 8 * packs * geometry.taps / geometry.phases
        return GroupedWork(warps if wgrad else segments * packs / 32, flops)

    blocks = ceil_div(channels, DIAGONAL_BLOCK)
    flops = 2 * geometry.pixels * geometry.taps * blocks * DIAGONAL_BLOCK**2
    if wgrad:  # a bias takes 4 MMAs beside the 8 of each tap
        return GroupedWork(warps, flops * (1 + defines["HAS_BIAS"] / (2 * defines["TILE_TAPS"])))
    tiles = ceil_div(geometry.pixels, defines["TILE_M"]) * geometry.phases * blocks
    return GroupedWork(tiles, flops / 2 if defines["GROUP_SIZE"] <= 4 else flops)
