"""The wgmma tier's tiles and TMA maps; hopper.cuh reads their defines."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.gemm.tiles import (
    BARRIER_CYCLES,
    L2_BYTES,
    LATENCY,
    SHARED_BYTES,
    GemmShape,
    Tile,
    block_room,
    splits,
)
from cudacnn.kernels.cuda.launch import (
    Argument,
    Define,
    GpuTarget,
    TiledMap,
    WindowMap,
    ceil_div,
)
from cudacnn.kernels.tensor import Tensor

BLOCK = 64  # a side of an operand's blocks
ROW_BYTES = 2 * BLOCK
BARRIER_BYTES = 128
MOST_STAGES = BARRIER_BYTES // 16
PRODUCTS_A_CYCLE = 2048
TMA_REACH, TMA_STRIDE = 127, 8  # the most that an im2col map can encode

# Rows, columns, and the warpgroups that share the rows.
CONV_SHAPES = (
    (128, 256, 2), (256, 128, 2), (256, 64, 2), (128, 128, 1), (128, 64, 1), (64, 64, 1),
)  # fmt: skip
WGRAD_SHAPES = (*CONV_SHAPES, (192, 128, 3), (192, 64, 3))

Pair = tuple[int, int]


@dataclass(frozen=True)
class HopperTile(Tile):
    """Its warps are those that multiply. `kept_bytes` of weights stay beside the ring."""

    family: ClassVar[str] = "hopper"
    kept_bytes: int = 0

    @property
    def threads(self) -> int:
        return 32 * self.warps + 128

    @property
    def stage_bytes(self) -> int:
        return (self.m + (0 if self.kept_bytes else self.n)) * ROW_BYTES

    def shared_bytes(self, product: GemmShape, target: GpuTarget) -> int:
        ring = self.stages * self.stage_bytes
        return ring + self.kept_bytes + self.slab_bytes(product) + BARRIER_BYTES

    def source_map(self, geometry: Geometry, source: Tensor, pixels: int) -> Argument:
        shape = geometry.batch, *geometry.source_plane, geometry.source_channels
        return WindowMap(source, shape, *corners(geometry), _steps(geometry), pixels)

    def gradient_map(self, geometry: Geometry, dy: Tensor) -> Argument:
        return TiledMap(dy, (1, geometry.pixels, geometry.out_channels), (1, BLOCK, BLOCK))

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        return super().defines(target) | {
            "GROUPS": self.warps // 4,
            "ROW_BLOCKS": self.m // (16 * self.warps),
            "KEEPS_WEIGHTS": self.kept_bytes > 0,
        }

    def multiplying_cycles(self, depth: int, copied: int) -> float:
        """Every block of rows reads all the columns from shared memory anew."""
        read = self.m // BLOCK * (BLOCK + self.n) * 2 * depth
        return max(self.m * self.n * depth / PRODUCTS_A_CYCLE, (read + copied) / SHARED_BYTES)

    def cycles(self, product: GemmShape, target: GpuTarget) -> float:
        multiplying = self.multiplying_cycles(self.k, self.stage_bytes)
        copying = self.stage_bytes / L2_BYTES
        a_slice = max(multiplying, copying) + min(multiplying, copying) / 8 + BARRIER_CYCLES
        blocks = ceil_div(self.count(product) * self.split.parts, target.multiprocessors)
        together = min(blocks, self.resident)  # one multiplies while the other writes
        a_slice = max(a_slice, LATENCY / ((self.stages - 2) * together))
        slices = ceil_div(ceil_div(product.depth, self.k), self.split.parts)
        # One warp a scheduler cannot keep it busy.
        ending = (self.ending_cycles(product) * (1 + 2 / self.warps) + LATENCY / 2) / together**2
        working = blocks * (slices * a_slice + ending)
        return 4 * LATENCY + working + self.split.cycles(self.m * self.n)


def conv_tiles(product: GemmShape, target: GpuTarget) -> Iterator[HopperTile]:
    """A product's depth counts whole blocks of channels."""
    tiles = (
        replace(tile, kept_bytes=kept)
        for tile in _shapes(CONV_SHAPES)
        for kept in ((0, 2 * product.depth * tile.n) if product.count == 1 else (0,))
    )
    return fitted(tiles, product, target)


def wgrad_tiles(product: GemmShape, target: GpuTarget) -> Iterator[HopperTile]:
    """A product's rows count whole blocks of channels."""
    slices = ceil_div(product.depth, BLOCK)
    for tile in fitted(_shapes(WGRAD_SHAPES), product, target):
        for split in splits(tile.count(product), slices, tile.resident * target.multiprocessors):
            yield replace(tile, split=split)


def _shapes(shapes: Iterable[tuple[int, int, int]]) -> Iterator[HopperTile]:
    for m, n, groups in shapes:
        for resident in (2, 1) if groups == 1 else (1,):
            yield HopperTile(m, n, 4 * groups, 1, BLOCK, 0, resident)


def fitted(
    tiles: Iterable[HopperTile], product: GemmShape, target: GpuTarget
) -> Iterator[HopperTile]:
    """Gives tiles of no stages as many as fit, and drops those with too few to hide a load."""
    for tile in tiles:
        room = block_room(target, tile.resident) - tile.shared_bytes(product, target)
        if (stages := min(room // tile.stage_bytes, MOST_STAGES)) >= 3:
            yield replace(tile, stages=stages)


def suits(geometry: Geometry, target: GpuTarget) -> bool:
    """Whether an im2col map can describe these windows."""
    depth, *plane = geometry.axes
    flat = depth.inputs == depth.outputs == depth.size == depth.stride == 1 and not depth.padding
    lower, upper = corners(geometry)
    reaches = [*lower, *upper, *(axis.span for axis in plane)]
    encodable = max(map(abs, reaches)) <= TMA_REACH and all(a.stride <= TMA_STRIDE for a in plane)
    return target.tier == "wgmma" and flat and encodable


def blocked_depth(geometry: Geometry) -> int:
    return geometry.taps * ceil_div(geometry.source_channels, BLOCK) * BLOCK


def corner_defines(geometry: Geometry) -> dict[str, Define]:
    (top, left), _ = corners(geometry)
    return {"CORNER_H": top, "CORNER_W": left}


def corners(geometry: Geometry) -> tuple[Pair, Pair]:
    """Of a `WindowMap`. One serves all classes: it starts before every tap of any of them."""
    top, left = (
        ceil_div(axis.padding - axis.span, axis.stride) if geometry.backward else -axis.padding
        for axis in geometry.axes[1:]
    )
    counts, sizes = geometry.counts[1:], geometry.source_plane
    axes = zip((top, left), counts, _steps(geometry), sizes, strict=True)
    bottom, right = (first + (count - 1) * step - (size - 1) for first, count, step, size in axes)
    return (top, left), (bottom, right)


def _steps(geometry: Geometry) -> Pair:
    return (1, 1) if geometry.backward else (geometry.axes[1].stride, geometry.axes[2].stride)
