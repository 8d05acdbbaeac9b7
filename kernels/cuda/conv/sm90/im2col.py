"""Tiles and TMA maps for the wgmma tier's general kernels, which use TMA's im2col mode."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.gemm.tiles import (
    BARRIER_CYCLES,
    L2_BANDWIDTH,
    LATENCY,
    SHARED_BANDWIDTH,
    GemmShape,
    Tile,
    shared_bytes_per_block,
    split_k_options,
)
from cudacnn.kernels.cuda.launch import (
    Argument,
    Define,
    GpuTarget,
    TiledMap,
    WindowMap,
    ceil_div,
    stored_size,
)
from cudacnn.kernels.cuda.peaks import peaks
from cudacnn.kernels.tensor import Tensor

BLOCK = 64  # operands lie in shared memory as blocks of BLOCK x BLOCK
ROW_BYTES = 2 * BLOCK
BARRIER_BYTES = 128
MAX_STAGES = BARRIER_BYTES // 16  # a stage has two 8-byte mbarriers
FMAS_PER_CYCLE = peaks(90).tensor_cores // 2
MAX_TMA_OFFSET, MAX_TMA_STRIDE = 127, 8  # the most that an im2col map can encode

# (m, n, consumer warpgroups along m)
FPROP_SHAPES = (
    (128, 256, 2), (256, 128, 2), (256, 64, 2), (128, 128, 1), (128, 64, 1), (64, 64, 1),
)  # fmt: skip
WGRAD_SHAPES = (*FPROP_SHAPES, (192, 128, 3), (192, 64, 3))

Pair = tuple[int, int]


@dataclass(frozen=True)
class WgmmaTile(Tile):
    """A tile for pipeline.cuh. Its `warps` are those of the consumers.

    `stationary_bytes` of weights stay in shared memory beside the pipeline's stages.
    """

    method: ClassVar[str] = "im2col"  # the end of its kernels' names
    stationary_bytes: int = 0

    @property
    def threads(self) -> int:
        return 32 * self.warps + 128

    @property
    def split_k_spills(self) -> bool:
        return False  # the consumers hold no fragments, which leaves them the registers

    @property
    def stage_bytes(self) -> int:
        return (self.m + (0 if self.stationary_bytes else self.n)) * ROW_BYTES

    def shared_bytes(self, gemm: GemmShape, target: GpuTarget) -> int:
        pipeline = self.stages * self.stage_bytes + BARRIER_BYTES
        return pipeline + self.stationary_bytes + self.staging_bytes(gemm)

    def source_map(self, geometry: Geometry, source: Tensor, pixels: int) -> Argument:
        channels = stored_size(source) // (geometry.batch * math.prod(geometry.source_plane))
        shape = geometry.batch, *geometry.source_plane, channels
        return WindowMap(source, shape, *corners(geometry), _pixel_strides(geometry), pixels)

    def dy_map(self, geometry: Geometry, dy: Tensor) -> Argument:
        return TiledMap(dy, (1, geometry.pixels, geometry.out_channels), (1, BLOCK, BLOCK))

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        return {
            "TILE_M": self.m,
            "TILE_N": self.n,
            "TILE_K": self.k,
            "CONSUMERS": self.warps // 4,
            "MMAS_M": self.m // (16 * self.warps),
            "STAGES": self.stages,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "WEIGHT_STATIONARY": self.stationary_bytes > 0,
        }

    def wgmma_cycles(self, k: int, loaded_bytes: int) -> float:
        """Each wgmma of 64 rows reads all of B from shared memory again."""
        read = self.m // BLOCK * (BLOCK + self.n) * 2 * k
        return max(self.m * self.n * k / FMAS_PER_CYCLE, (read + loaded_bytes) / SHARED_BANDWIDTH)

    def cycles(self, gemm: GemmShape, target: GpuTarget) -> float:
        blocks = ceil_div(self.count(gemm) * self.split_k.splits, target.multiprocessors)
        resident = min(blocks, self.blocks_per_sm)  # one's main loop hides the other's epilogue

        computing = self.wgmma_cycles(self.k, self.stage_bytes)
        loading = self.stage_bytes / L2_BANDWIDTH
        k_tile = max(computing, loading) + min(computing, loading) / 8 + BARRIER_CYCLES
        k_tile = max(k_tile, LATENCY / ((self.stages - 2) * resident))
        k_tiles = ceil_div(ceil_div(gemm.k, self.k), self.split_k.splits)

        # With few warps for each scheduler, the epilogue's instructions stall more.
        epilogue = (self.epilogue_cycles(gemm) * (1 + 2 / self.warps) + LATENCY / 2) / resident**2
        total = blocks * (k_tiles * k_tile + epilogue)
        return 4 * LATENCY + total + self.split_k.cycles(self.m * self.n)


def fprop_dgrad_tiles(gemm: GemmShape, target: GpuTarget) -> Iterator[WgmmaTile]:
    """The GEMM's K must be `padded_window_size`. Weights can stay only if there is one phase."""
    tiles = (
        replace(tile, stationary_bytes=stationary)
        for tile in _tiles_of(FPROP_SHAPES)
        for stationary in ((0, 2 * gemm.k * tile.n) if gemm.batch == 1 else (0,))
    )
    return with_most_stages(tiles, gemm, target)


def wgrad_tiles(gemm: GemmShape, target: GpuTarget) -> Iterator[WgmmaTile]:
    """The GEMM's M must be `padded_window_size`, plus one for a bias."""
    k_tiles = ceil_div(gemm.k, BLOCK)
    for tile in with_most_stages(_tiles_of(WGRAD_SHAPES), gemm, target):
        wave = tile.blocks_per_sm * target.multiprocessors
        for split_k in split_k_options(tile.count(gemm), k_tiles, wave):
            yield replace(tile, split_k=split_k)


def _tiles_of(shapes: Iterable[tuple[int, int, int]]) -> Iterator[WgmmaTile]:
    for m, n, consumers in shapes:
        for blocks_per_sm in (2, 1) if consumers == 1 else (1,):
            yield WgmmaTile(m, n, 4 * consumers, 1, BLOCK, 0, blocks_per_sm)


def with_most_stages(
    tiles: Iterable[WgmmaTile], gemm: GemmShape, target: GpuTarget
) -> Iterator[WgmmaTile]:
    """Gives tiles with 0 stages as many as fit, and drops those with too few to hide a load."""
    for tile in tiles:
        free = shared_bytes_per_block(target, tile.blocks_per_sm) - tile.shared_bytes(gemm, target)
        if (stages := min(free // tile.stage_bytes, MAX_STAGES)) >= 3:
            yield replace(tile, stages=stages)


def supports(geometry: Geometry, target: GpuTarget) -> bool:
    """Whether the tier is wgmma, and an im2col map can describe the convolution's windows."""
    if target.tier != "wgmma" or not geometry.is_2d or geometry.gemm_groups > 1:
        return False
    plane = geometry.axes[1:]
    lower, upper = corners(geometry)
    offsets = [*lower, *upper, *(axis.span for axis in plane)]
    offsets_fit = max(map(abs, offsets)) <= MAX_TMA_OFFSET
    strides_fit = all(axis.stride <= MAX_TMA_STRIDE for axis in plane)
    return offsets_fit and strides_fit


def padded_window_size(geometry: Geometry) -> int:
    """Taps times channels, with each tap's channels padded to whole blocks."""
    return geometry.taps * ceil_div(geometry.source_channels, BLOCK) * BLOCK


def window_defines(geometry: Geometry) -> dict[str, Define]:
    (top, left), _ = corners(geometry)
    steps = ceil_div(min(geometry.source_channels, BLOCK), 16)
    return {"CORNER_H": top, "CORNER_W": left, "CHANNEL_STEPS": steps}


def corners(geometry: Geometry) -> tuple[Pair, Pair]:
    """The lower and upper corners of a `WindowMap`'s bounding box.

    One map serves every phase of a dgrad, since it starts before the first tap of any of them.
    """
    top, left = (
        ceil_div(axis.padding - axis.span, axis.stride) if geometry.dgrad else -axis.padding
        for axis in geometry.axes[1:]
    )
    counts, strides, sizes = geometry.counts[1:], _pixel_strides(geometry), geometry.source_plane
    bottom, right = (
        first + (count - 1) * stride - (size - 1)
        for first, count, stride, size in zip((top, left), counts, strides, sizes, strict=True)
    )
    return (top, left), (bottom, right)


def _pixel_strides(geometry: Geometry) -> Pair:
    return (1, 1) if geometry.dgrad else (geometry.axes[1].stride, geometry.axes[2].stride)
