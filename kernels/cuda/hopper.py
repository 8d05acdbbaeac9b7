"""The wgmma tier's tiles and TMA maps; hopper.cuh reads its defines."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cudacnn.kernels.cuda.conv_geometry import Defines, Geometry
from cudacnn.kernels.cuda.launch import Target, TiledMap, WindowMap, ceil_div
from cudacnn.kernels.cuda.tiles import (
    BARRIER_CYCLES,
    L2_BYTES,
    LATENCY,
    SHARED_BYTES,
    Product,
    Tile,
    block_room,
    splits,
)
from cudacnn.kernels.tensor import Tensor

BLOCK = 64  # a side of an operand's blocks
ROW_BYTES = 2 * BLOCK
BARRIER_BYTES = 128
MOST_STAGES = BARRIER_BYTES // 16
PRODUCTS_A_CYCLE = 2048
TMA_REACH, TMA_STRIDE = 127, 8  # the most that an im2col map can encode

# Rows, columns, and the warpgroups that share the rows.
CONV_SHAPES = ((128, 256, 2), (256, 128, 2), (256, 64, 2), (128, 128, 1), (128, 64, 1), (64, 64, 1))
WGRAD_SHAPES = (*CONV_SHAPES, (192, 128, 3), (192, 64, 3))


@dataclass(frozen=True)
class HopperTile(Tile):
    """Its warps are those that multiply. `kept_bytes` of weights stay beside the ring."""

    kept_bytes: int = 0

    @property
    def threads(self) -> int:
        return 32 * self.warps + 128

    @property
    def stage_bytes(self) -> int:
        return (self.m + (0 if self.kept_bytes else self.n)) * ROW_BYTES

    def shared_bytes(self, product: Product, target: Target) -> int:
        ring = self.stages * self.stage_bytes
        return ring + self.kept_bytes + self.slab_bytes(product) + BARRIER_BYTES

    def defines(self, target: Target) -> Defines:
        return super().defines(target) | {
            "GROUPS": self.warps // 4,
            "ROW_BLOCKS": self.m // (16 * self.warps),
            "KEEPS_WEIGHTS": self.kept_bytes > 0,
        }

    def cycles(self, product: Product, target: Target) -> float:
        sums = self.m * self.n
        read = self.m // BLOCK * (BLOCK + self.n) * ROW_BYTES
        multiplying = max(sums * BLOCK / PRODUCTS_A_CYCLE, (read + self.stage_bytes) / SHARED_BYTES)
        copying = self.stage_bytes / L2_BYTES
        a_slice = max(multiplying, copying) + min(multiplying, copying) / 8 + BARRIER_CYCLES
        blocks = ceil_div(self.count(product) * self.split.parts, target.multiprocessors)
        together = min(blocks, self.resident)  # one multiplies while the other writes
        a_slice = max(a_slice, LATENCY / ((self.stages - 2) * together))
        slices = ceil_div(ceil_div(product.depth, BLOCK), self.split.parts)
        # One warp a scheduler cannot keep it busy.
        ending = (self.ending_cycles(product) * (1 + 2 / self.warps) + LATENCY / 2) / together**2
        return 4 * LATENCY + blocks * (slices * a_slice + ending) + self.split.cycles(sums)


@functools.cache
def conv_tile(product: Product, target: Target) -> HopperTile:
    """A product's depth counts whole blocks of channels."""
    tiles = [
        replace(tile, kept_bytes=kept)
        for tile in _shapes(CONV_SHAPES)
        for kept in ((0, 2 * product.depth * tile.n) if product.count == 1 else (0,))
    ]
    return min(_fitted(tiles, product, target), key=lambda tile: tile.cycles(product, target))


@functools.cache
def wgrad_tile(product: Product, target: Target) -> HopperTile:
    """A product's rows count whole blocks of channels."""
    slices = ceil_div(product.depth, BLOCK)
    tiles = [
        replace(tile, split=split)
        for tile in _fitted(_shapes(WGRAD_SHAPES), product, target)
        for split in splits(tile.count(product), slices, tile.resident * target.multiprocessors)
    ]
    return min(tiles, key=lambda tile: tile.cycles(product, target))


def _shapes(shapes: tuple[tuple[int, int, int], ...]) -> list[HopperTile]:
    return [
        HopperTile(m, n, 4 * groups, 1, BLOCK, 0, resident)
        for m, n, groups in shapes
        for resident in ((2, 1) if groups == 1 else (1,))
    ]


def _fitted(tiles: list[HopperTile], product: Product, target: Target) -> Iterator[HopperTile]:
    for tile in tiles:
        room = block_room(target, tile.resident) - tile.shared_bytes(product, target)
        if (stages := min(room // tile.stage_bytes, MOST_STAGES)) >= 3:
            yield replace(tile, stages=stages)


def suits(geometry: Geometry, target: Target) -> bool:
    """Whether an im2col map can describe these windows."""
    depth, *plane = geometry.axes
    flat = depth.inputs == depth.outputs == depth.size == depth.stride == 1 and not depth.padding
    lower, upper = _corners(geometry)
    reaches = [*lower, *upper, *((axis.size - 1) * axis.dilation for axis in plane)]
    encodable = max(map(abs, reaches)) <= TMA_REACH and all(a.stride <= TMA_STRIDE for a in plane)
    return target.tier == "wgmma" and flat and encodable


def blocked_depth(geometry: Geometry) -> int:
    return geometry.taps * ceil_div(geometry.source_channels, BLOCK) * BLOCK


def windows(geometry: Geometry, source: Tensor, pixels: int) -> tuple[WindowMap, Defines]:
    """One map serves all classes: its corners lie before every tap of any of them."""
    lower, upper = _corners(geometry)
    shape = geometry.batch, *_source_plane(geometry), geometry.source_channels
    window_map = WindowMap(source, shape, lower, upper, _steps(geometry), pixels)
    return window_map, {"CORNER_H": lower[0], "CORNER_W": lower[1]}


def blocks(tensor: Tensor, count: int, rows: int, columns: int) -> TiledMap:
    """The map of a tensor that is `count` dense matrices."""
    return TiledMap(tensor, (count, rows, columns), (1, BLOCK, BLOCK))


def walkers(jobs: int, places: int, classes: int) -> int:
    """Classes differ in their taps, so every walker must meet them all in turn."""
    if jobs <= places:
        return jobs
    return next(n for n in range(max(places, 1), 0, -1) if math.gcd(n, classes) == 1)


def _source_plane(geometry: Geometry) -> list[int]:
    return [axis.outputs if geometry.backward else axis.inputs for axis in geometry.axes[1:]]


def _steps(geometry: Geometry) -> tuple[int, int]:
    return (1, 1) if geometry.backward else (geometry.axes[1].stride, geometry.axes[2].stride)


def _corners(geometry: Geometry) -> tuple[tuple[int, int], tuple[int, int]]:
    top, left = (
        ceil_div(a.padding - (a.size - 1) * a.dilation, a.stride)
        if geometry.backward
        else -a.padding
        for a in geometry.axes[1:]
    )
    axes = zip(
        (top, left), geometry.counts[1:], _steps(geometry), _source_plane(geometry), strict=True
    )
    bottom, right = (first + (count - 1) * step - (size - 1) for first, count, step, size in axes)
    return (top, left), (bottom, right)
