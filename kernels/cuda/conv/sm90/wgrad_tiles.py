"""Tiles and TMA maps for the wgmma tier's wgrad kernels."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.conv.geometry import Axis, Geometry
from cudacnn.kernels.cuda.conv.sm90.im2col import (
    BLOCK,
    FMAS_PER_CYCLE,
    ROW_BYTES,
    WgmmaTile,
    corner_defines,
    padded_window_size,
    window_map,
)
from cudacnn.kernels.cuda.gemm.tiles import (
    BARRIER_CYCLES,
    LATENCY,
    GemmShape,
    Option,
    SplitK,
    cheapest,
    split_counts,
)
from cudacnn.kernels.cuda.launch import Argument, Define, GpuTarget, TiledMap
from cudacnn.kernels.tensor import Tensor, ceil_div

# Each 64 rows have a consumer. On an H100, other tiles were at most a few percent quicker.
WGRAD_SHAPES = ((192, 128), (128, 256), (192, 64))
# As fitted to an H100: to load 64 pixels of 64 channels, and to store an accumulator.
BOX_CYCLES, UNALIGNED_BOX_CYCLES, STORE_CYCLES = 160, 300, 0.22
SMALL_PENALTY = 2  # on an H100, the mma tier's tiles are as quick there, and can share an SM
BIAS_WARPS = 3  # in a block; see wgrad.cuh
MAX_BOX_SIDE = 256  # of a TMA map
HALO = np.dtype([("tiles_per_image", "u8"), ("sizes", "i4", 5)], align=True)  # wgrad_halo.cu's Halo
FILTER = np.dtype([("width", "u8"), ("sizes", "i4", 7)], align=True)  # wgrad_im2col.cu's Filter


class WgradTile(WgmmaTile, frozen=True):
    """A tile of wgrad_im2col.cu. A block takes one split of one tile."""

    box_cycles: float = 0  # for TMA to load a stage

    def penalty(self, gemm: GemmShape, target: GpuTarget) -> float:
        return SMALL_PENALTY if gemm.is_small(target) else 1

    def k_tiles(self, gemm: GemmShape) -> int:
        return ceil_div(gemm.k, self.k)

    def cycles(self, gemm: GemmShape, target: GpuTarget) -> float:
        rows = min(self.m, gemm.m)  # consumers without any are idle
        k_tile = max(rows * self.n * self.k / FMAS_PER_CYCLE, self.box_cycles) + BARRIER_CYCLES
        k_tiles = ceil_div(self.k_tiles(gemm), self.split_k.splits)
        waves = ceil_div(self.count(gemm) * self.split_k.splits, target.multiprocessors)
        return waves * (2 * LATENCY + k_tiles * k_tile + rows * self.n * STORE_CYCLES)

    def own_defines(self, geometry: Geometry) -> dict[str, Define]:
        """The filter is an argument, so the shared headers are compiled for a 1 x 1 one."""
        axes = tuple(Axis(axis.outputs, axis.outputs) for axis in geometry.axes)
        pointwise = replace(geometry, axes=axes)
        return pointwise.defines() | corner_defines(pointwise) | {"STAGES": self.stages}

    def choices(self, gemm: GemmShape) -> dict[str, Define]:
        return {"TILE_K": self.k}

    def operands(self, geometry: Geometry, x: Tensor, dy: Tensor) -> tuple[Argument, ...]:
        dy_map = TiledMap(dy, (1, geometry.pixels, geometry.out_channels), (1, BLOCK, BLOCK))
        _, h, w = geometry.axes
        sizes = geometry.taps, h.stride, w.stride, h.padding, w.padding, h.dilation, w.dilation
        filter_ = np.array([(divisor(w.size), sizes)], FILTER)
        return window_map(geometry, x, geometry.in_channels, BLOCK), dy_map, filter_


class WgradHaloTile(WgradTile, frozen=True, kw_only=True):
    """A tile of wgrad_halo.cu. `m` is all taps of 64 channels, and `k` covers `rows` of dy."""

    method: ClassVar[str] = "halo"
    geometry: Geometry
    rows: int

    @property
    def tiles_per_image(self) -> int:
        return ceil_div(self.geometry.counts[1], self.rows)

    @property
    def halo_bytes(self) -> int:
        """The size of the pixels that all taps read, rounded up to the swizzle's 8 rows."""
        _, height, width = self.geometry.axes
        pixels = self.k + width.span + height.span * _pitch(self.geometry)
        return ceil_div(pixels, 8) * 8 * ROW_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.halo_bytes + self.k * ROW_BYTES

    def own_defines(self, geometry: Geometry) -> dict[str, Define]:
        return corner_defines(geometry)

    def choices(self, gemm: GemmShape) -> dict[str, Define]:
        return {"TILE_K": self.k, "STAGES": self.stages, "HALO_ROWS": self.rows}

    def operands(self, geometry: Geometry, x: Tensor, dy: Tensor) -> tuple[Argument, ...]:
        pitch, source_rows = _pitch(geometry), self.rows + geometry.axes[1].span
        x_shape = geometry.batch, *geometry.source_plane, geometry.in_channels
        dy_shape = geometry.batch, *geometry.counts[1:], geometry.out_channels
        sizes = pitch * ROW_BYTES, self.rows, self.halo_bytes, self.k, self.stages
        return (
            TiledMap(x, x_shape, (1, source_rows, pitch, BLOCK)),
            TiledMap(dy, dy_shape, (1, self.rows, pitch, BLOCK)),
            np.array([(divisor(self.tiles_per_image), sizes)], HALO),
        )

    def k_tiles(self, gemm: GemmShape) -> int:
        return self.geometry.batch * self.tiles_per_image


def wgrad_options(
    geometry: Geometry, gemm: GemmShape, has_bias: bool, target: GpuTarget
) -> Iterator[Option]:
    padded = replace(gemm, m=padded_window_size(geometry))
    tiles = list(_im2col_tiles(geometry, padded, has_bias, target))
    halos = _halo_tiles(geometry, padded, target)
    if halo := min(halos, key=lambda tile: tile.cycles(padded, target), default=None):
        # On an H100 it takes 0.65 to 0.75 of the narrow im2col tile's time.
        tiles = [halo, *(tile for tile in tiles if tile.n > BLOCK)]
    for tile in tiles:
        counts = split_counts(tile.count(padded), tile.k_tiles(padded), 1, target)
        yield from cheapest(
            padded, (replace(tile, split_k=SplitK(n, n > 1)) for n in counts), target
        )


def _im2col_tiles(
    geometry: Geometry, gemm: GemmShape, has_bias: bool, target: GpuTarget
) -> Iterator[WgradTile]:
    for m, n in WGRAD_SHAPES:
        if has_bias and n // BLOCK > BIAS_WARPS * ceil_div(gemm.m, m):
            continue
        boxes = _box_cycles(min(m, gemm.m), geometry.in_channels) + _box_cycles(n, gemm.n)
        tile = WgradTile(m, n, m // 16, 1, BLOCK, 0, box_cycles=boxes)
        yield replace(tile, stages=tile.most_stages(gemm, target))


def _box_cycles(extent: int, channels: int) -> float:
    return extent / BLOCK * (UNALIGNED_BOX_CYCLES if channels % BLOCK else BOX_CYCLES)


def _halo_tiles(geometry: Geometry, gemm: GemmShape, target: GpuTarget) -> Iterator[WgradHaloTile]:
    """Wider layers reuse their operands enough with im2col, which multiplies no padding pixels."""
    _, height, width = geometry.axes
    fits = all(a.size == 3 and a.stride == 1 and 0 <= a.padding <= a.span for a in (height, width))
    if not fits or min(geometry.in_channels, geometry.out_channels) > 2 * BLOCK:
        return
    pitch = _pitch(geometry)
    most_rows = min(MAX_BOX_SIDE // pitch, MAX_BOX_SIDE - height.span, height.outputs)
    for rows in range(1, most_rows + 1):
        k = ceil_div(rows * pitch, 16) * 16
        boxes = _box_cycles((rows + height.span) * pitch, geometry.in_channels)
        boxes += _box_cycles(rows * pitch, gemm.n)
        shape = 9 * BLOCK, BLOCK, 12, 1, k
        tile = WgradHaloTile(*shape, 0, box_cycles=boxes, geometry=geometry, rows=rows)
        if (stages := tile.most_stages(gemm, target)) >= 3:
            yield replace(tile, stages=stages)


def _pitch(geometry: Geometry) -> int:
    """The width of x plus the wider of its two paddings, which adjacent rows share."""
    width = geometry.axes[2]
    return max(width.inputs + width.padding, width.outputs + width.span - width.padding)
