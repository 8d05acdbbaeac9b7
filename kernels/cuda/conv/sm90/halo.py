"""Tiles and TMA maps for the wgmma tier's 3 x 3 kernels, which load halo tiles; see halo.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.sm90.im2col import (
    BLOCK,
    ROW_BYTES,
    WgmmaTile,
    corners,
    with_most_stages,
)
from cudacnn.kernels.cuda.gemm.tiles import (
    L2_BANDWIDTH,
    LATENCY,
    SHARED_BANDWIDTH,
    GemmShape,
    split_k_options,
)
from cudacnn.kernels.cuda.launch import Argument, Define, GpuTarget, TiledMap, ceil_div
from cudacnn.kernels.tensor import Tensor

TAPS = 9
MAX_PIXELS = 256  # the limit of both a warpgroup's accumulators and a side of a TMA box
FPROP_SHAPES = ((256, 64), (128, 128), (128, 64))


@dataclass(frozen=True, kw_only=True)
class HaloTile(WgmmaTile):
    """For fprop_dgrad_halo.cu. A tile covers `rows` rows of an image, and `m` is one consumer's."""

    method: ClassVar[str] = "halo"
    geometry: Geometry
    rows: int

    @property
    def halo_tiles(self) -> int:
        return self.geometry.batch * ceil_div(self.geometry.counts[1], self.rows)

    def halo_bytes(self, pixels: int) -> int:
        """Covers every tap of `pixels` pixels, rounded up to the swizzle's period of 8 rows."""
        _, height, width = self.geometry.axes
        pitch = _pitch(self.geometry)
        read = max(pixels + width.span, self.rows * pitch) + height.span * pitch
        return ceil_div(read, 8) * 8 * ROW_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.halo_bytes(self.m)

    def count(self, gemm: GemmShape) -> int:
        return self.halo_tiles * ceil_div(gemm.n, self.n)

    def source_map(self, geometry: Geometry, source: Tensor, pixels: int) -> Argument:
        shape = geometry.batch, *geometry.source_plane, geometry.source_channels
        return self._rows_map(source, shape, self.rows + geometry.axes[1].span)

    def _rows_map(self, tensor: Tensor, shape: tuple[int, ...], rows: int) -> TiledMap:
        return TiledMap(tensor, shape, (1, rows, _pitch(self.geometry), BLOCK))

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        return super().defines(target) | {
            "MMAS_M": self.m // BLOCK,
            "HALO_ROWS": self.rows,
            "PITCH": _pitch(self.geometry),
            "HALO_BYTES": self.stage_bytes,
        }

    def cycles(self, gemm: GemmShape, target: GpuTarget) -> float:
        k = TAPS * ceil_div(self.geometry.source_channels, 16) * 16
        staged = 2 * self.m * self.n * gemm.staged_bytes
        computing = self.wgmma_cycles(k, self.stage_bytes) + staged / SHARED_BANDWIDTH
        epilogue = 1.5 * self.epilogue_cycles(gemm) + LATENCY / 2
        # The two consumers overlap one's main loop with the other's epilogue.
        per_tile = max(computing, (computing + epilogue) / 2) + self.stage_bytes / L2_BANDWIDTH / 8
        tiles = ceil_div(self.count(gemm), target.multiprocessors)
        return 4 * LATENCY + self.stationary_bytes / L2_BANDWIDTH + tiles * per_tile + epilogue


@dataclass(frozen=True, kw_only=True)
class WgradHaloTile(HaloTile):
    """For wgrad_halo.cu. `m` is all the taps of 64 channels, and `k` is a halo tile's pixels."""

    @property
    def stage_bytes(self) -> int:
        return self.halo_bytes(self.k) + self.k * ROW_BYTES

    def count(self, gemm: GemmShape) -> int:
        return WgmmaTile.count(self, gemm)

    def dy_map(self, geometry: Geometry, dy: Tensor) -> Argument:
        shape = geometry.batch, *geometry.counts[1:], geometry.out_channels
        return self._rows_map(dy, shape, self.rows)

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        return super().defines(target) | {"MMAS_M": 3, "HALO_BYTES": self.halo_bytes(self.k)}

    def cycles(self, gemm: GemmShape, target: GpuTarget) -> float:
        return WgmmaTile.cycles(self, replace(gemm, k=self.halo_tiles * self.k), target)


def fprop_dgrad_tiles(
    geometry: Geometry, gemm: GemmShape, target: GpuTarget
) -> Iterator[WgmmaTile]:
    if not _supports(geometry) or geometry.source_channels > BLOCK:
        return
    _, height, width = geometry.counts
    for m, n in FPROP_SHAPES:
        rows = min((m - width) // _pitch(geometry) + 1, height)
        weights = TAPS * n * ROW_BYTES
        tile = HaloTile(
            m, n, 8, 1, BLOCK, stages=2, stationary_bytes=weights, geometry=geometry, rows=rows
        )
        if rows >= 1 and tile.shared_bytes(gemm, target) <= target.shared_bytes:
            yield tile


def wgrad_tiles(geometry: Geometry, gemm: GemmShape, target: GpuTarget) -> Iterator[WgmmaTile]:
    # Wider layers reuse their operands enough with im2col, which multiplies no padding pixels.
    if not _supports(geometry) or min(geometry.in_channels, geometry.out_channels) > 2 * BLOCK:
        return
    pitch = _pitch(geometry)
    for rows in range(1, min(MAX_PIXELS // pitch, geometry.counts[1]) + 1):
        k = ceil_div(rows * pitch, 16) * 16
        shape = WgradHaloTile(TAPS * BLOCK, BLOCK, 12, 1, k, stages=0, geometry=geometry, rows=rows)
        options = split_k_options(shape.count(gemm), shape.halo_tiles, target.multiprocessors)
        for tile in with_most_stages([shape], gemm, target):
            yield from (replace(tile, split_k=split_k) for split_k in options)


def _supports(geometry: Geometry) -> bool:
    plane = geometry.axes[1:]
    if not all(a.size == 3 and a.stride == 1 and 0 <= a.padding <= a.span for a in plane):
        return False
    tallest_box = MAX_PIXELS // _pitch(geometry) + 1 + plane[0].span
    return max(_pitch(geometry), tallest_box) <= MAX_PIXELS


def _pitch(geometry: Geometry) -> int:
    """The width of the source plus the wider of its two paddings, which adjacent rows share."""
    (_, left), _ = corners(geometry)
    width, count = geometry.source_plane[1], geometry.counts[2]
    return max(width - left, left + count + geometry.axes[2].span, count)
