"""Tiles and TMA maps for the wgmma tier's general kernels, which use TMA's im2col mode."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.problem import ConvProblem
from cudacnn.kernels.cuda.gemm.tiles import (
    BARRIER_CYCLES,
    L2_BANDWIDTH,
    LATENCY,
    MANY_ACCUMULATORS,
    MEMORY_BOUND_PENALTY,
    SHARED_BANDWIDTH,
    UNCOMMON_PENALTY,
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
MAX_SIDE = 16  # of an image whose tiles go by position
# fprop_dgrad_im2col.cu's Positions
POSITIONS = np.dtype([("tiles_each", "u8"), ("order", "u1", MAX_SIDE**2)])

# These follow from the times of launches on an H100.
FMAS_PER_CYCLE = 0.93 * peaks(90).tensor_cores / 2  # at full load, its clock slows down
WEIGHTS_SHARE = 1 / 3  # of their L2 traffic, since blocks read the same ones at the same time
MANY_PIXELS = 1024  # with fewer, too few blocks share the weights for that
LONE_READER_FACTOR = 1.3  # for pixels that no other block reads at the same time
PARTIAL_ROW_CYCLES = 6  # for TMA to load a pixel that has few channels
EXPOSED_LOAD_CYCLES, EARLY_LOAD_CYCLES = 1900, 600  # for the epilogue's inputs of 16 rows

# In a layer that fills the GPU, a tile must save this much over a common one to be worth compiling.
MIN_GAIN_CYCLES = 10_000

Pair = tuple[int, int]


class WgmmaTile(Tile, frozen=True):
    """A tile for pipeline.cuh. Its `warps` are those of the consumers."""

    method: ClassVar[str] = "im2col"  # the end of its kernels' names
    ping_pong: bool = False
    by_position: bool = False  # whether its rows are one position of many images

    @classmethod
    def of(cls, m: int, n: int, consumers: int, ping_pong: bool = False) -> "WgmmaTile":
        """A tile whose stages are yet to be set. One consumer leaves room for a second block."""
        return cls(
            m, n, 4 * consumers, 1, BLOCK, 0, 2 if consumers == 1 else 1, ping_pong=ping_pong
        )

    @property
    def threads(self) -> int:
        return 32 * self.warps + 128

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
            "TRANSPOSED": geometry.pooled,
            "BY_POSITION": self.by_position,
        }

    def choices(self, gemm: GemmShape) -> dict[str, Define]:
        skipping = {"GEMM_K": gemm.k} if self.by_position else {}
        return {"TILE_K": self.k, "WEIGHT_STATIONARY": self.weights_stay(gemm), **skipping}

    def weights_stay(self, gemm: GemmShape) -> bool:
        """Whether every tile has the same weights, and the ring holds them all."""
        return gemm.batch == 1 and not self.by_position and gemm.k <= self.stages * self.k

    def fprop_dgrad_operands(self, problem: ConvProblem) -> tuple[Argument, ...]:
        geometry = problem.geometry
        channels = geometry.source_channels - geometry.second_channels
        first = second = self._source_map(geometry, problem.source, channels)
        if problem.second_source:
            second = self._source_map(geometry, problem.second_source, geometry.second_channels)
        positions = np.zeros(1, POSITIONS)
        tiles = ceil_div(geometry.pixels, self.m) * geometry.phases
        if self.by_position:
            order, tiles_each = _positions(geometry)[0], ceil_div(geometry.batch, self.m)
            positions["tiles_each"] = divisor(tiles_each)
            positions["order"][0, : len(order)] = order
            tiles = len(order) * tiles_each
        return first, second, weights_map(problem), positions, np.int32(channels), np.int32(tiles)

    def _source_map(self, geometry: Geometry, source: Tensor, channels: int) -> Argument:
        if self.by_position:
            shape = geometry.batch, *geometry.source_plane, channels
            return TiledMap(source, shape, (self.m, 1, 1, BLOCK))
        return window_map(geometry, source, channels, self.m // 2 if geometry.pooled else self.m)

    def penalty(self, gemm: GemmShape, target: GpuTarget) -> float:
        # Where the epilogue's loads set the pace, the narrow tile may be the only one with the
        # registers to start them early.
        loads_late = not FPROP_TILES[0].loads_ahead(gemm)
        if (self.m, self.n) == (128, BLOCK if loads_late and gemm.is_memory_bound else 128):
            return 1
        if (self.m, self.n) == (128, BLOCK) and gemm.n == BLOCK and gemm.k > 4 * BLOCK:
            return 1  # the other would waste half of a long main loop
        factor = MEMORY_BOUND_PENALTY if gemm.is_memory_bound else UNCOMMON_PENALTY
        common_tiles = ceil_div(gemm.m, 128) * ceil_div(gemm.n, 128) * gemm.batch
        if gemm.n > BLOCK and 2 * common_tiles >= target.multiprocessors:
            return max(factor, 1 + MIN_GAIN_CYCLES / estimate(gemm, self, target))
        return factor

    def main_loop_cycles(self, gemm: GemmShape, resident: int) -> float:
        """One tile's time, with the tensor cores to itself, while `resident` blocks load."""
        assert gemm.epilogue
        a, b = self.m * ROW_BYTES, 0 if self.weights_stay(gemm) else self.n * ROW_BYTES
        k_tiles = ceil_div(gemm.k, self.k)
        from_l2 = a * (LONE_READER_FACTOR if gemm.n <= self.n else 1)
        from_l2 += b * (1 if gemm.m < MANY_PIXELS else WEIGHTS_SHARE)
        from_l2 += self.m * self.n * gemm.epilogue.moved_bytes / k_tiles
        # Each wgmma of 64 rows reads all of B again.
        from_shared = a + b + self.mmas_m * (BLOCK + self.n) * ROW_BYTES
        k_tile = max(
            self.m * self.n * self.k / FMAS_PER_CYCLE,
            from_shared / SHARED_BANDWIDTH,
            from_l2 / L2_BANDWIDTH,
            self.m * PARTIAL_ROW_CYCLES if gemm.narrow_taps else 0,
            LATENCY / ((self.stages - 2) * resident),
        )
        return k_tiles * (k_tile + BARRIER_CYCLES / 2)

    def loads_ahead(self, gemm: GemmShape) -> bool:
        """Whether consumer_epilogue.cuh has the registers to start any loads a block early."""
        epilogue = gemm.epilogue
        assert epilogue
        if not (epilogue.loads and epilogue.sums) or self.m * self.n <= 128 * MANY_ACCUMULATORS:
            return True
        return epilogue.loads == 1 and epilogue.vectors <= 2

    def epilogue_cycles(self, gemm: GemmShape) -> float:
        """The epilogue is bound by latency, since each scheduler has only two warps."""
        assert gemm.epilogue
        waiting = EARLY_LOAD_CYCLES if self.loads_ahead(gemm) else EXPOSED_LOAD_CYCLES
        each = gemm.epilogue.cycles + (waiting if gemm.epilogue.loads else 0)
        return self.mmas_m * ceil_div(min(self.n, gemm.n), BLOCK) * each

    def cycles(self, gemm: GemmShape, target: GpuTarget) -> float:
        """An SM has two consumers, so it multiplies one tile while it runs another's epilogue."""
        tiles = ceil_div(self.count(gemm), target.multiprocessors)
        main_loop = self.main_loop_cycles(gemm, min(tiles, self.blocks_per_sm))
        epilogue = self.epilogue_cycles(gemm)
        one_consumer = ceil_div(tiles, 2) * (main_loop + epilogue) + (tiles + 1) % 2 * main_loop
        return 4 * LATENCY + max(tiles * main_loop + epilogue, one_consumer)


FPROP_TILES = (
    WgmmaTile.of(128, 128, 2, ping_pong=True),
    WgmmaTile.of(128, 64, 2, ping_pong=True),
    WgmmaTile.of(64, 64, 1),
)


def fprop_dgrad_options(geometry: Geometry, gemm: GemmShape, target: GpuTarget) -> Iterator[Option]:
    padded = replace(gemm, k=ceil_div(padded_window_size(geometry), geometry.phases))
    for tile in FPROP_TILES[:1] if geometry.pooled else FPROP_TILES:
        yield padded, replace(tile, stages=tile.most_stages(gemm, target))
    is_small = max(geometry.counts) <= MAX_SIDE and geometry.phases == 1 and not geometry.pooled
    if is_small and geometry.taps > 1 and gemm.n > BLOCK:
        yield _by_position(geometry, padded, target)


def _by_position(geometry: Geometry, gemm: GemmShape, target: GpuTarget) -> Option:
    """The tile that skips the padding. K is the mean over the tiles of the busiest block."""
    tile = replace(FPROP_TILES[0], by_position=True)
    taps = _positions(geometry)[1].repeat(ceil_div(geometry.batch, tile.m))
    blocks_m = max(target.multiprocessors // ceil_div(gemm.n, tile.n), 1)
    k = max(int(taps[::blocks_m].mean() * gemm.k / geometry.taps), 1)
    stages = tile.most_stages(gemm, target)
    return replace(gemm, m=len(taps) * tile.m, k=k), replace(tile, stages=stages)


def _positions(geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """The destination's positions, and how many taps of each reach the source; the most first."""
    counts = []
    for axis in geometry.axes[1:]:
        steps = axis.dilation * np.arange(axis.size) - axis.padding
        if geometry.dgrad:
            read, length = np.arange(axis.inputs)[:, None] - steps, axis.outputs
        else:
            read, length = axis.stride * np.arange(axis.outputs)[:, None] + steps, axis.inputs
        counts.append(((read >= 0) & (read < length)).sum(1))
    taps = np.outer(*counts)
    rows, columns = np.unravel_index(np.argsort(-taps, None, "stable"), taps.shape)
    return MAX_SIDE * rows + columns, taps[rows, columns]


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
    """The k-steps of 16 in a block of channels.

    A 1 x 1 filter waits for memory anyway, so it takes all four and shares the usual kernel.
    """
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


def weights_map(problem: ConvProblem) -> TiledMap:
    geometry = problem.geometry
    shape = geometry.taps, geometry.in_channels, geometry.out_channels
    return TiledMap(problem.weights, shape, (1, BLOCK, BLOCK))


def window_map(geometry: Geometry, source: Tensor, channels: int, pixels: int) -> WindowMap:
    shape = geometry.batch, *geometry.source_plane, channels
    return WindowMap(source, shape, *corners(geometry), _traversal(geometry)[1], pixels)


def _traversal(geometry: Geometry) -> tuple[Pair, Pair]:
    """The counts and the strides of a map's windows. To pool, it takes every other row of them."""
    _, height, width = geometry.counts
    down, across = (1 if geometry.dgrad else axis.stride for axis in geometry.axes[1:])
    rows = 2 if geometry.pooled else 1
    return (height // rows, width), (down * rows, across)
