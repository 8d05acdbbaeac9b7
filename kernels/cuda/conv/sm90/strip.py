"""Tiles for the wgmma tier's strip kernels; strip.cuh reads their defines."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.sm90.hopper import BLOCK, ROW_BYTES, HopperTile, corners, fitted
from cudacnn.kernels.cuda.gemm.tiles import L2_BYTES, LATENCY, SHARED_BYTES, GemmShape, splits
from cudacnn.kernels.cuda.launch import Argument, Define, GpuTarget, TiledMap, ceil_div
from cudacnn.kernels.tensor import Tensor

TAPS = 9
MOST_PIXELS = 256  # that a warpgroup has sums for, and the longest side of a TMA box
CONV_SHAPES = ((256, 64), (128, 128), (128, 64))


@dataclass(frozen=True, kw_only=True)
class StripTile(HopperTile):
    """For conv_strip.cu: `m` is one warpgroup's. A strip is `rows` rows of an image."""

    family: ClassVar[str] = "strip"
    geometry: Geometry
    rows: int

    @property
    def jobs(self) -> int:
        return self.geometry.batch * ceil_div(self.geometry.counts[1], self.rows)

    def strip_bytes(self, pixels: int) -> int:
        """For all the taps of `pixels`, in whole repeats of the swizzle."""
        _, down, across = self.geometry.axes
        pitch = _pitch(self.geometry)
        reached = max(pixels + across.span, self.rows * pitch) + down.span * pitch
        return ceil_div(reached, 8) * 8 * ROW_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.strip_bytes(self.m)

    def count(self, product: GemmShape) -> int:
        return self.jobs * ceil_div(product.columns, self.n)

    def source_map(self, geometry: Geometry, source: Tensor, pixels: int) -> Argument:
        shape = geometry.batch, *geometry.source_plane, geometry.source_channels
        return self._box(source, shape, self.rows + geometry.axes[1].span)

    def _box(self, tensor: Tensor, shape: tuple[int, ...], rows: int) -> TiledMap:
        return TiledMap(tensor, shape, (1, rows, _pitch(self.geometry), BLOCK))

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        return super().defines(target) | {
            "ROW_BLOCKS": self.m // BLOCK,
            "STRIP_ROWS": self.rows,
            "PITCH": _pitch(self.geometry),
            "STRIP_BYTES": self.stage_bytes,
        }

    def cycles(self, product: GemmShape, target: GpuTarget) -> float:
        depth = TAPS * ceil_div(self.geometry.source_channels, 16) * 16
        slabs = 2 * self.m * self.n * product.slab_width
        multiplying = self.multiplying_cycles(depth, self.stage_bytes) + slabs / SHARED_BYTES
        ending = 1.5 * self.ending_cycles(product) + LATENCY / 2
        a_strip = max(multiplying, (multiplying + ending) / 2) + self.stage_bytes / L2_BYTES / 8
        strips = ceil_div(self.count(product), target.multiprocessors)
        return 4 * LATENCY + self.kept_bytes / L2_BYTES + strips * a_strip + ending


@dataclass(frozen=True, kw_only=True)
class GradientStripTile(StripTile):
    """For wgrad_strip.cu: `m` spans all the taps of 64 channels, and `k` a strip's pixels."""

    @property
    def stage_bytes(self) -> int:
        return self.strip_bytes(self.k) + self.k * ROW_BYTES

    def count(self, product: GemmShape) -> int:
        return HopperTile.count(self, product)

    def gradient_map(self, geometry: Geometry, dy: Tensor) -> Argument:
        return self._box(
            dy, (geometry.batch, *geometry.counts[1:], geometry.out_channels), self.rows
        )

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        return super().defines(target) | {"ROW_BLOCKS": 3, "STRIP_BYTES": self.strip_bytes(self.k)}

    def cycles(self, product: GemmShape, target: GpuTarget) -> float:
        return HopperTile.cycles(self, replace(product, depth=self.jobs * self.k), target)


def conv_tiles(geometry: Geometry, product: GemmShape, target: GpuTarget) -> Iterator[HopperTile]:
    if not _suits(geometry) or geometry.source_channels > BLOCK:
        return
    _, height, width = geometry.counts
    for m, n in CONV_SHAPES:
        rows = min((m - width) // _pitch(geometry) + 1, height)
        kept = TAPS * n * ROW_BYTES
        tile = StripTile(m, n, 8, 1, BLOCK, 2, kept_bytes=kept, geometry=geometry, rows=rows)
        if rows >= 1 and tile.shared_bytes(product, target) <= target.shared_bytes:
            yield tile


def wgrad_tiles(geometry: Geometry, product: GemmShape, target: GpuTarget) -> Iterator[HopperTile]:
    # Wider layers reuse their operands enough without strips, and waste nothing on padding.
    if not _suits(geometry) or min(geometry.in_channels, geometry.out_channels) > 2 * BLOCK:
        return
    pitch = _pitch(geometry)
    for rows in range(1, min(MOST_PIXELS // pitch, geometry.counts[1]) + 1):
        k = ceil_div(rows * pitch, 16) * 16
        bare = GradientStripTile(TAPS * BLOCK, BLOCK, 12, 1, k, 0, geometry=geometry, rows=rows)
        for tile in fitted([bare], product, target):
            for split in splits(tile.count(product), bare.jobs, target.multiprocessors):
                yield replace(tile, split=split)


def _suits(geometry: Geometry) -> bool:
    plain = all(
        a.size == 3 and a.stride == 1 and 0 <= a.padding <= a.span for a in geometry.axes[1:]
    )
    tallest = MOST_PIXELS // _pitch(geometry) + 1 + geometry.axes[1].span if plain else 0
    return plain and max(_pitch(geometry), tallest) <= MOST_PIXELS


def _pitch(geometry: Geometry) -> int:
    """Room for a row of the source and the wider of its two paddings."""
    (_, left), _ = corners(geometry)
    width, count = geometry.source_plane[1], geometry.counts[2]
    return max(width - left, left + count + geometry.axes[2].span, count)
