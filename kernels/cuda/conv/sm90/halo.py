"""Tiles and TMA maps for the wgmma tier's kernels that load halo tiles; see halo.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.problem import ConvProblem
from cudacnn.kernels.cuda.conv.sm90.im2col import (
    BLOCK,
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
    UNCOMMON_PENALTY,
    GemmShape,
    Option,
)
from cudacnn.kernels.cuda.launch import Argument, Define, GpuTarget, TiledMap
from cudacnn.kernels.tensor import Tensor, ceil_div

MAX_PIXELS = 256  # the limit of both a warpgroup's accumulators and a side of a TMA box
PATCH = 8
FPROP_SHAPES = ((256, 64), (128, 128), (128, 64))
# A size in between fits some images better. In large layers, that is too little of a step to repay
# compiling a kernel for each epilogue and each resolution of the training.
SMALL_LAYER_SHAPES, LARGE_LAYER_PIXELS = ((192, 64),), 100_000
NARROW_DGRAD_SHAPES = ((256, 32), (192, 32))
HALO = np.dtype([("divisors", "u8", 3), ("sizes", "i4", 4)], align=True)  # halo.cuh's Halo


@dataclass(frozen=True)
class Halo:
    """How images are cut into tiles of `rows` by `columns` of the destination's pixels."""

    geometry: Geometry
    rows: int
    columns: int
    pitch: int
    reach: int  # pixels from the first that a tap's operand reads to the last

    @classmethod
    def of_rows(cls, geometry: Geometry, rows: int, operand_pixels: int) -> "Halo":
        return cls(geometry, rows, geometry.counts[2], _shared_pitch(geometry), operand_pixels)

    @classmethod
    def of_patches(cls, geometry: Geometry, patches: int) -> "Halo":
        """wgmma steps from one row of a patch to the next by a multiple of 8 pixels."""
        columns = patches * PATCH
        pitch = ceil_div(min(columns, geometry.counts[2]) + geometry.axes[2].span, 8) * 8
        return cls(geometry, PATCH, columns, pitch, (PATCH - 1) * pitch + columns)

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.geometry.counts[2], self.columns)

    @property
    def tiles_per_image(self) -> int:
        return ceil_div(self.geometry.counts[1], self.rows) * self.tiles_across

    @property
    def tiles(self) -> int:
        return self.geometry.batch * self.tiles_per_image

    @property
    def bytes(self) -> int:
        """Covers every tap's operand, rounded up to the swizzle's period of 8 rows."""
        _, height, width = self.geometry.axes
        pixels = max(self.reach + width.span, self.rows * self.pitch) + height.span * self.pitch
        return ceil_div(pixels, 8) * 8 * ROW_BYTES

    def argument(self, stages: int) -> np.ndarray:
        divisors = list(map(divisor, (self.pitch, self.tiles_per_image, self.tiles_across)))
        sizes = self.pitch * ROW_BYTES, self.rows, self.bytes, stages
        return np.array([(divisors, sizes)], HALO)

    def source_map(self, source: Tensor) -> TiledMap:
        geometry = self.geometry
        shape = geometry.batch, *geometry.source_plane, geometry.source_channels
        return TiledMap(source, shape, (1, self.rows + geometry.axes[1].span, self.pitch, BLOCK))


@dataclass(frozen=True, kw_only=True)
class HaloTile(WgmmaTile):
    """For fprop_dgrad_halo.cu. With `stationary` weights, its stages are halo tiles."""

    method: ClassVar[str] = "halo"
    halo: Halo
    stationary: bool = False

    @property
    def stage_bytes(self) -> int:
        return self.halo.bytes if self.stationary else self.n * ROW_BYTES

    @property
    def gemm_k(self) -> int:
        """With the padding of the channels."""
        geometry = self.halo.geometry
        return padded_window_size(geometry) * channel_steps(geometry) // 4

    def shared_bytes(self, gemm: GemmShape, target: GpuTarget) -> int:
        weights = self.halo.geometry.taps * self.n * ROW_BYTES
        beside_stages = weights if self.stationary else 2 * self.halo.bytes
        return super().shared_bytes(gemm, target) + beside_stages

    def count(self, gemm: GemmShape) -> int:
        return self.halo.tiles * ceil_div(gemm.n, self.n)

    def penalty(self, gemm: GemmShape, target: GpuTarget) -> float:
        """To pool, the widest tile is the common one."""
        if self.halo.geometry.pooled and self.m == MAX_PIXELS:
            return 1
        return _penalty(self, gemm, target)

    def fprop_dgrad_defines(self, geometry: Geometry) -> dict[str, Define]:
        own = {"WEIGHT_STATIONARY": self.stationary, "CHANNEL_STEPS": channel_steps(geometry)}
        return corner_defines(geometry) | own

    def choices(self, gemm: GemmShape) -> dict[str, Define]:
        return {
            "TILE_K": self.k,
            "GEMM_K": self.gemm_k,
            "STAGES": self.stages,
            "HALO_ROWS": self.halo.rows,
            "HALOS_ACROSS": self.halo.tiles_across,
        }

    def fprop_dgrad_operands(self, problem: ConvProblem) -> tuple[Argument, ...]:
        halo = self.halo
        return (
            halo.source_map(problem.source),
            weights_map(problem, self.n),
            halo.argument(self.stages),
        )

    def main_loop_cycles(self, gemm: GemmShape, resident: int) -> float:
        assert gemm.epilogue
        geometry = self.halo.geometry
        blocks, taps = ceil_div(geometry.source_channels, BLOCK), geometry.taps
        loaded = blocks * (self.halo.bytes + (0 if self.stationary else taps * self.stage_bytes))
        # The other consumer's epilogue needs shared memory, and L1, meanwhile.
        beside = self.m * self.n * (2 * gemm.staged_bytes + gemm.epilogue.moved_bytes)
        stages = 1 if self.stationary else blocks * taps
        waiting = 0 if self.stationary else stages * LATENCY / (self.stages - 2)
        return (
            max(self.wgmma_cycles(self.gemm_k, loaded + beside), waiting)
            + stages * BARRIER_CYCLES / 2
        )

    def cycles(self, gemm: GemmShape, target: GpuTarget) -> float:
        weights = self.stationary * self.halo.geometry.taps * self.n * ROW_BYTES
        return super().cycles(gemm, target) + (weights + self.halo.bytes) / L2_BANDWIDTH


def _penalty(tile: HaloTile, gemm: GemmShape, target: GpuTarget) -> float:
    is_large = tile.halo.geometry.pixels >= LARGE_LAYER_PIXELS
    return max(UNCOMMON_PENALTY, tile.least_gain(gemm, target) if is_large else 1)


def fprop_dgrad_options(geometry: Geometry, gemm: GemmShape, target: GpuTarget) -> Iterator[Option]:
    if not _supports(geometry):
        return
    _, height, width = geometry.counts
    shapes = [*FPROP_SHAPES, *(SMALL_LAYER_SHAPES if geometry.pixels < LARGE_LAYER_PIXELS else ())]
    shapes += NARROW_DGRAD_SHAPES if geometry.dgrad and gemm.n <= 32 else ()
    for m, n in shapes:
        if geometry.pooled:
            halo = Halo.of_patches(geometry, m // BLOCK)
        elif width <= m and _shared_pitch(geometry) <= MAX_PIXELS:
            rows = min((m - width) // _shared_pitch(geometry) + 1, height)
            halo = Halo.of_rows(geometry, rows, m)
        else:
            continue
        if halo.rows + geometry.axes[1].span > MAX_PIXELS:
            continue
        for stationary in (True, False) if geometry.source_channels <= BLOCK else (False,):
            tile = HaloTile(m, n, 8, 1, BLOCK, 0, ping_pong=True, halo=halo, stationary=stationary)
            stages = tile.most_stages(gemm, target)
            if not stationary:
                stages = min(stages, geometry.taps + 1)  # see fprop_dgrad_halo.cu
            if stages >= (2 if stationary else 3):
                yield gemm, replace(tile, stages=stages)
                break


def _supports(geometry: Geometry) -> bool:
    plane = geometry.axes[1:]
    return geometry.taps > 1 and all(a.stride == 1 and 0 <= a.padding <= a.span for a in plane)


def _shared_pitch(geometry: Geometry) -> int:
    """The width of the source plus the wider of its two paddings, which adjacent rows share."""
    (_, left), _ = corners(geometry)
    width, count = geometry.source_plane[1], geometry.counts[2]
    return max(width - left, left + count + geometry.axes[2].span, count)
