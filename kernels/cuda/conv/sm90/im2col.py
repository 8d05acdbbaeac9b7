"""Tiles and TMA maps for the wgmma tier's general kernels, which use TMA's im2col mode."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.problem import ConvProblem
from cudacnn.kernels.cuda.gemm.tiles import (
    BARRIER_CYCLES,
    L2_BANDWIDTH,
    LATENCY,
    MANY_ACCUMULATORS,
    SHARED_BANDWIDTH,
    STREAMING_PENALTY,
    UNCOMMON_PENALTY,
    EpilogueCost,
    GemmShape,
    Option,
    Tile,
    estimate,
    shared_bytes_per_block,
)
from cudacnn.kernels.cuda.launch import Argument, Define, GpuTarget, TiledMap, WindowMap
from cudacnn.kernels.cuda.peaks import peaks
from cudacnn.kernels.tensor import Tensor, ceil_div

BLOCK = 64  # operands lie in shared memory as blocks of BLOCK x BLOCK
ROW_BYTES = 2 * BLOCK
MAX_STAGES = 8
BARRIER_BYTES = 160  # as in pipeline.cuh
MAX_TMA_OFFSET, MAX_TMA_STRIDE = 127, 8  # the most that an im2col map can encode

# These follow from the times of launches on an H100.
FMAS_PER_CYCLE = 0.93 * peaks(90).tensor_cores / 2  # at full load, its clock slows down
WEIGHTS_SHARE = 1 / 3  # of their L2 traffic, since blocks read the same ones at the same time
MANY_PIXELS = 1024  # with fewer, too few blocks share the weights for that
PARTIAL_ROW_CYCLES = 6  # for TMA to load a pixel that has few channels
EXPOSED_LOAD_CYCLES, EARLY_LOAD_CYCLES = 1900, 600  # for the epilogue's inputs of 16 rows

# In a layer that fills the GPU, a tile must save this much over a common one to be worth compiling.
LEAST_GAIN_CYCLES = 10_000

Pair = tuple[int, int]


@dataclass(frozen=True)
class WgmmaTile(Tile):
    """A tile for pipeline.cuh. Its `warps` are those of the consumers."""

    method: ClassVar[str] = "im2col"  # the end of its kernels' names
    ping_pong: bool = False

    @classmethod
    def of(cls, m: int, n: int, consumers: int, ping_pong: bool = False) -> "WgmmaTile":
        """Without stages. A lone consumer leaves half of the registers for a second block."""
        return cls(
            m, n, 4 * consumers, 1, BLOCK, 0, 2 if consumers == 1 else 1, ping_pong=ping_pong
        )

    @property
    def threads(self) -> int:
        return 32 * self.warps + 128

    @property
    def overlaps(self) -> bool:
        """Whether an SM multiplies one tile while it runs another's epilogue."""
        return self.ping_pong or self.blocks_per_sm > 1

    @property
    def mmas_m(self) -> int:
        return self.m // (BLOCK if self.ping_pong else 16 * self.warps)

    @property
    def stage_bytes(self) -> int:
        return (self.m + self.n) * ROW_BYTES

    def shared_bytes(self, gemm: GemmShape, target: GpuTarget) -> int:
        constants = 4 * self.n * gemm.epilogue.vectors if gemm.epilogue else 0
        return self.staging_bytes(gemm) + self.stages * self.stage_bytes + BARRIER_BYTES + constants

    def most_stages(self, gemm: GemmShape, target: GpuTarget) -> int:
        free = shared_bytes_per_block(target, self.blocks_per_sm) - self.shared_bytes(gemm, target)
        return min(self.stages + free // self.stage_bytes, MAX_STAGES)

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        """The defines of pipeline.cuh, except for the corner."""
        return {
            "TILE_M": self.m,
            "TILE_N": self.n,
            "CONSUMERS": self.warps // 4,
            "PING_PONG": self.ping_pong,
            "MMAS_M": self.mmas_m,
            "BLOCKS_PER_SM": self.blocks_per_sm,
        }

    def fprop_dgrad_defines(self, geometry: Geometry) -> dict[str, Define]:
        return corner_defines(geometry) | {
            "STAGES": self.stages,
            "CHANNEL_STEPS": channel_steps(geometry),
            "TWO_SOURCES": geometry.second_channels > 0,
        }

    def choices(self, gemm: GemmShape) -> dict[str, Define]:
        return {"TILE_K": self.k, "WEIGHT_STATIONARY": self.weights_stay(gemm)}

    def weights_stay(self, gemm: GemmShape) -> bool:
        return bool(gemm.epilogue) and gemm.batch == 1 and gemm.k <= self.stages * self.k

    def fprop_dgrad_operands(self, problem: ConvProblem) -> tuple[Argument, ...]:
        geometry = problem.geometry
        pixels = self.m // 2 if geometry.pooled else self.m
        channels = geometry.source_channels - geometry.second_channels
        first = second = window_map(geometry, problem.source, channels, pixels)
        if problem.second_source:
            second = window_map(geometry, problem.second_source, geometry.second_channels, pixels)
        return first, second, weights_map(problem, self.n), np.int32(channels)

    def penalty(self, gemm: GemmShape, target: GpuTarget) -> float:
        # Where the epilogue's loads set the pace, the narrow tile may be the only one with the
        # registers to start them early.
        epilogue = gemm.epilogue
        loads_late = epilogue and epilogue.loads and not FPROP_TILES[0].loads_ahead(epilogue)
        if (self.m, self.n) == (128, BLOCK if loads_late and gemm.streams else 128):
            return 1
        if (self.m, self.n) == (128, BLOCK) and gemm.n == BLOCK and gemm.k > 4 * BLOCK:
            return 1  # the other would waste half of a long main loop
        factor = STREAMING_PENALTY if gemm.streams else UNCOMMON_PENALTY
        common_tiles = ceil_div(gemm.m, 128) * ceil_div(gemm.n, 128) * gemm.batch
        if epilogue and gemm.n > BLOCK and 2 * common_tiles >= target.multiprocessors:
            return max(factor, self.least_gain(gemm, target))
        return factor

    def least_gain(self, gemm: GemmShape, target: GpuTarget) -> float:
        """LEAST_GAIN_CYCLES, as a penalty."""
        return 1 + LEAST_GAIN_CYCLES / estimate(gemm, self, target)

    def wgmma_cycles(self, k: int, loaded_bytes: float) -> float:
        """Each wgmma of 64 rows reads all of B from shared memory again."""
        read = self.m // BLOCK * (BLOCK + self.n) * 2 * k
        return max(self.m * self.n * k / FMAS_PER_CYCLE, (read + loaded_bytes) / SHARED_BANDWIDTH)

    def main_loop_cycles(self, gemm: GemmShape, resident: int) -> float:
        """For one tile, with the tensor cores to itself, while `resident` blocks load."""
        a, b = self.m * ROW_BYTES, 0 if self.weights_stay(gemm) else self.n * ROW_BYTES
        k_tiles = ceil_div(ceil_div(gemm.k, self.k), self.split_k.splits)
        from_l2 = a + b * (1 if gemm.epilogue and gemm.m < MANY_PIXELS else WEIGHTS_SHARE)
        if gemm.epilogue and self.overlaps:
            from_l2 += self.m * self.n * gemm.epilogue.moved_bytes / k_tiles
        loading = from_l2 / L2_BANDWIDTH
        if gemm.narrow_taps:
            loading = max(loading, self.m * PARTIAL_ROW_CYCLES)
        latency = LATENCY / ((self.stages - 2) * resident)
        k_tile = max(self.wgmma_cycles(self.k, a + b), loading, latency) + BARRIER_CYCLES / 2
        return k_tiles * k_tile

    def loads_ahead(self, epilogue: EpilogueCost) -> bool:
        """Whether warp_epilogue.cuh is left the registers for that."""
        if not epilogue.sums or self.mmas_m * self.n // 2 <= MANY_ACCUMULATORS:
            return True
        return self.ping_pong and epilogue.loads == 1 and epilogue.vectors <= 2

    def epilogue_cycles(self, gemm: GemmShape) -> float:
        """With two warps for each scheduler, it is bound by latency."""
        if not (epilogue := gemm.epilogue):
            return super().epilogue_cycles(gemm) * (1 + 2 / self.warps) + LATENCY / 2
        each = EARLY_LOAD_CYCLES if self.loads_ahead(epilogue) else EXPOSED_LOAD_CYCLES
        waiting = each if epilogue.loads else 0
        panels = ceil_div(min(self.n, gemm.n), BLOCK)
        return self.mmas_m * panels * (epilogue.cycles * min(self.n / BLOCK, 1) + waiting)

    def cycles(self, gemm: GemmShape, target: GpuTarget) -> float:
        tiles = ceil_div(self.count(gemm) * self.split_k.splits, target.multiprocessors)
        main_loop = self.main_loop_cycles(gemm, min(tiles, self.blocks_per_sm))
        epilogue = self.epilogue_cycles(gemm)
        total = tiles * (main_loop + epilogue)
        if self.overlaps:
            one_consumer = ceil_div(tiles, 2) * (main_loop + epilogue) + (tiles + 1) % 2 * main_loop
            total = max(tiles * main_loop + epilogue, one_consumer)
        return 4 * LATENCY + total


FPROP_TILES = (
    WgmmaTile.of(128, 128, 2, ping_pong=True),
    WgmmaTile.of(128, 64, 2, ping_pong=True),
    WgmmaTile.of(128, 256, 2),
    WgmmaTile.of(256, 128, 2),
    WgmmaTile.of(64, 64, 1),
)


def fprop_dgrad_options(geometry: Geometry, gemm: GemmShape, target: GpuTarget) -> Iterator[Option]:
    padded = replace(gemm, k=ceil_div(padded_window_size(geometry), geometry.phases))
    for tile in FPROP_TILES:
        if not geometry.pooled or tile.mmas_m == 2:  # a window's two rows are in two blocks
            yield padded, replace(tile, stages=tile.most_stages(gemm, target))


def supports(geometry: Geometry, target: GpuTarget) -> bool:
    """Whether the tier is wgmma, and an im2col map can describe the convolution's windows."""
    if target.tier != "wgmma" or not geometry.is_2d or geometry.gemm_groups > 1:
        return False
    _, height, width = geometry.axes
    lower, upper = corners(geometry)
    offsets = [*lower, *upper, height.span + geometry.pooled * height.stride, width.span]
    strides = height.stride, width.stride, *_traversal(geometry)[1]
    return max(map(abs, offsets)) <= MAX_TMA_OFFSET and max(strides) <= MAX_TMA_STRIDE


def padded_window_size(geometry: Geometry) -> int:
    """Taps times channels, with each tap's channels from each source padded to whole blocks."""
    sources = geometry.source_channels - geometry.second_channels, geometry.second_channels
    return geometry.taps * sum(ceil_div(channels, BLOCK) for channels in sources) * BLOCK


def channel_steps(geometry: Geometry) -> int:
    """A 1 x 1 filter with few channels waits for memory anyway, so it shares the usual kernel."""
    return ceil_div(min(geometry.source_channels, BLOCK) if geometry.taps > 1 else BLOCK, 16)


def corner_defines(geometry: Geometry) -> dict[str, Define]:
    (top, left), _ = corners(geometry)
    return {"CORNER_H": top, "CORNER_W": left}


def corners(geometry: Geometry) -> tuple[Pair, Pair]:
    """The lower and upper corners of a `WindowMap`'s bounding box.

    One map serves every phase of a dgrad, since it starts before the first tap of any of them.
    """
    top, left = (
        ceil_div(axis.padding - axis.span, axis.stride) if geometry.dgrad else -axis.padding
        for axis in geometry.axes[1:]
    )
    axes = zip((top, left), *_traversal(geometry), geometry.source_plane, strict=True)
    bottom, right = (
        first + (count - 1) * stride - (size - 1) for first, count, stride, size in axes
    )
    return (top, left), (bottom, right)


def weights_map(problem: ConvProblem, tile_n: int) -> TiledMap:
    """Only a dgrad's tile may be narrower than a block, since its N is the weights' rows."""
    geometry = problem.geometry
    shape = geometry.taps, geometry.in_channels, geometry.out_channels
    return TiledMap(problem.weights, shape, (1, min(tile_n, BLOCK), BLOCK))


def window_map(geometry: Geometry, source: Tensor, channels: int, pixels: int) -> WindowMap:
    shape = geometry.batch, *geometry.source_plane, channels
    return WindowMap(source, shape, *corners(geometry), _traversal(geometry)[1], pixels)


def _traversal(geometry: Geometry) -> tuple[Pair, Pair]:
    """The counts and the strides of a map's windows. To pool, it takes every other row of them."""
    _, height, width = geometry.counts
    down, across = (1 if geometry.dgrad else axis.stride for axis in geometry.axes[1:])
    rows = 2 if geometry.pooled else 1
    return (height // rows, width), (down * rows, across)
