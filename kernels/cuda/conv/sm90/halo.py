"""Tiles and TMA maps for fprop_dgrad_halo.cu, which loads each pixel once."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.problem import ConvProblem
from cudacnn.kernels.cuda.conv.sm90.im2col import (
    BLOCK,
    FMAS_PER_CYCLE,
    ROW_BYTES,
    WgmmaTile,
    channel_steps,
    corner_defines,
    corners,
    padded_window_size,
    weights_map,
)
from cudacnn.kernels.cuda.gemm.tiles import (
    BARRIER_CYCLES,
    L2_BANDWIDTH,
    LATENCY,
    GemmShape,
    Option,
)
from cudacnn.kernels.cuda.launch import Argument, Define, GpuTarget, WindowMap
from cudacnn.kernels.tensor import ceil_div

TILE_PIXELS = 256, 192, 128  # the first is the common one, and the only one that pools
SHORT_TILE_PENALTY = 1.1  # for the others, or each resolution of a run would compile its own
HALO = np.dtype([("divisors", "u8", 2), ("sizes", "i4", 4)], align=True)  # the kernel's Halo


class HaloTile(WgmmaTile, frozen=True, kw_only=True):
    """A tile of fprop_dgrad_halo.cu. Its stages hold weights or, if those are `stationary`, x."""

    method: ClassVar[str] = "halo"
    geometry: Geometry
    stationary: bool = False

    @property
    def planes(self) -> int:
        return 2 if self.geometry.pooled else 1

    @property
    def padded_plane(self) -> tuple[int, int]:
        """The height and width of a plane of one image, with its padding. Both are even to pool."""
        height, width = (ceil_div(length, self.planes) for length in _padded(self.geometry))
        return height, width * self.planes

    @property
    def tiles_m(self) -> int:
        return ceil_div(self.geometry.batch * math.prod(self.padded_plane) * self.planes, self.m)

    @property
    def plane_pixels(self) -> int:
        """The pixels that all taps read, rounded up to the swizzle's period of 8 rows."""
        _, height, width = self.geometry.axes
        reach = ceil_div(height.span, self.planes) * self.padded_plane[1] + width.span
        return ceil_div(self.m // self.planes + reach, 8) * 8

    @property
    def halo_bytes(self) -> int:
        return self.planes * self.plane_pixels * ROW_BYTES

    @property
    def weight_bytes(self) -> int:
        """The size of all taps' weights, for one block of channels."""
        return self.geometry.taps * self.n * ROW_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.halo_bytes if self.stationary else self.n * ROW_BYTES

    @property
    def gemm_k(self) -> int:
        """The GEMM's K, with the padding of the channels."""
        return padded_window_size(self.geometry) * channel_steps(self.geometry) // 4

    def shared_bytes(self, gemm: GemmShape, target: GpuTarget) -> int:
        beside_stages = self.weight_bytes if self.stationary else 2 * self.halo_bytes
        return super().shared_bytes(gemm, target) + beside_stages

    def count(self, gemm: GemmShape) -> int:
        return self.tiles_m * ceil_div(gemm.n, self.n)

    def penalty(self, gemm: GemmShape, target: GpuTarget) -> float:
        return 1 if self.m == TILE_PIXELS[0] else SHORT_TILE_PENALTY

    def fprop_dgrad_defines(self, geometry: Geometry) -> dict[str, Define]:
        return corner_defines(geometry) | {
            "TRANSPOSED": True,
            "WEIGHT_STATIONARY": self.stationary,
            "CHANNEL_STEPS": channel_steps(geometry),
        }

    def choices(self, gemm: GemmShape) -> dict[str, Define]:
        sizes = {"TILE_K": self.k, "GEMM_K": self.gemm_k, "HALO_TILES": self.tiles_m}
        return {**sizes, "STAGES": self.stages}

    def fprop_dgrad_operands(self, problem: ConvProblem) -> tuple[Argument, ...]:
        geometry, (height, width) = self.geometry, self.padded_plane
        rows, columns = geometry.source_plane
        (top, left), _ = corners(geometry)
        source = WindowMap(
            problem.source,
            (geometry.batch, rows, columns, geometry.source_channels),
            (top, left),
            (top + (height - 1) * self.planes - (rows - 1), left + width - columns),
            (self.planes, 1),
            self.plane_pixels,
        )
        sizes = width * ROW_BYTES, self.plane_pixels * ROW_BYTES, self.tiles_m, self.stages
        halo = np.array([([divisor(width), divisor(height)], sizes)], HALO)
        return source, weights_map(problem), halo

    def main_loop_cycles(self, gemm: GemmShape, resident: int) -> float:
        computing = self.m * self.n * self.gemm_k / FMAS_PER_CYCLE
        if self.stationary:
            return computing + LATENCY / 2
        stages = padded_window_size(self.geometry) // BLOCK
        return max(computing, stages * LATENCY / (self.stages - 2)) + stages * BARRIER_CYCLES

    def cycles(self, gemm: GemmShape, target: GpuTarget) -> float:
        first_loads = self.stationary * self.weight_bytes + self.halo_bytes
        return super().cycles(gemm, target) + first_loads / L2_BANDWIDTH


def fprop_dgrad_options(geometry: Geometry, gemm: GemmShape, target: GpuTarget) -> Iterator[Option]:
    plane = geometry.axes[1:]
    if geometry.taps == 1 or not all(a.stride == 1 and 0 <= a.padding <= a.span for a in plane):
        return
    for m in TILE_PIXELS[:1] if geometry.pooled else TILE_PIXELS:
        for stationary in (True, False) if geometry.source_channels <= BLOCK else (False,):
            tile = HaloTile(
                m, BLOCK, 8, 1, BLOCK, 0, ping_pong=True, geometry=geometry, stationary=stationary
            )
            stages = tile.most_stages(gemm, target)
            if not stationary:
                stages = min(stages, geometry.taps + 1)  # see fprop_dgrad_halo.cu
            if stages >= (2 if stationary else 3):
                yield gemm, replace(tile, stages=stages)
                break


def _padded(geometry: Geometry) -> list[int]:
    """The source's height and width, each plus the wider of its two paddings."""
    axes = corners(geometry)[0], geometry.source_plane, geometry.counts[1:], geometry.axes[1:]
    return [
        max(length - first, first + count + axis.span, count)
        for first, length, count, axis in zip(*axes, strict=True)
    ]
