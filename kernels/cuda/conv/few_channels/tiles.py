"""Tiles and launches for the kernels of this folder; see halo.cuh."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.conv.few_channels import norm_gradient
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.problem import ConvProblem, WgradProblem, blocks_along_rows
from cudacnn.kernels.cuda.gemm.tiles import (
    FEW_CHANNELS,
    L2_BANDWIDTH,
    LATENCY,
    SHARED_BANDWIDTH,
    GemmShape,
    Option,
    SplitK,
    Tile,
    cheapest,
    shared_bytes_per_block,
)
from cudacnn.kernels.cuda.launch import Call, Define, GpuTarget, Launch
from cudacnn.kernels.cuda.peaks import peaks
from cudacnn.kernels.ops import PointwiseGradient, multiply_flops
from cudacnn.kernels.tensor import Tensor, ceil_div

MAX_WARPS, WARPS_PER_SM, WARP_PIXELS = 8, 16, 32
MAX_WINDOW = 256  # taps times channels, with the bias: all of them are in one wgrad tile
MAX_WGRAD_PIXELS = 1024
LONG_WINDOW = 128  # a shorter K does not repay the idle warps that fill up fprop's warpgroups
FEW_ACCUMULATORS = 32  # for each thread
MANY_PIXELS = 16384  # with fewer, the gain is not worth compiling another kernel
STEP_CYCLES = 150  # the latency of a k-step
ISSUE_SHARE = 0.4  # of the cycles that a lone warp spends on the epilogue
HALO = np.dtype([("divisors", "u8", 2), ("sizes", "i4", 4)], align=True)  # halo.cuh's Halo


class FewChannelsTile(Tile, frozen=True, kw_only=True):
    """A tile of `rows` rows of one image of y, whose pixels are `m` in fprop and `k` in wgrad."""

    method: ClassVar[str] = "few_channels"
    geometry: Geometry
    rows: int
    wgmma: bool = False

    @property
    def tiles_per_image(self) -> int:
        return ceil_div(self.geometry.counts[1], self.rows)

    @property
    def halo_tiles(self) -> int:
        return self.geometry.batch * self.tiles_per_image

    @property
    def columns(self) -> int:
        """The columns of x, with the padding."""
        width = self.geometry.axes[2]
        return (width.outputs - 1) * width.stride + width.span + 1

    @property
    def row_bytes(self) -> int:
        return self.columns * 16 * (self.geometry.in_channels // 8 | 1)

    @property
    def source_rows(self) -> int:
        height = self.geometry.axes[1]
        return (self.rows - 1) * height.stride + height.span + 1

    @property
    def halo_bytes(self) -> int:
        return self.source_rows * self.row_bytes

    @property
    def matrix_bytes(self) -> int:
        """The size of the GEMM's B: the weights in fprop, and dy in wgrad."""
        return 2 * self.k * self.n

    def shared_bytes(self, gemm: GemmShape, target: GpuTarget) -> int:
        operands = self.matrix_bytes + self.halo_bytes
        if gemm.epilogue:
            return operands + self.staging_bytes(gemm)
        return operands + 16 + 16 * self.n + 4 * self.k  # the ones, NormConstants and the windows

    def grid(self, gemm: GemmShape, target: GpuTarget) -> tuple[int, int]:
        """The tiles along N, and the blocks that share the halo tiles."""
        tiles_n = ceil_div(gemm.n, self.n)
        if not gemm.epilogue:
            return tiles_n, self.split_k.splits
        # Blocks often take fewer registers than they may, so up to two waves can fit at once.
        wave = self.wave(gemm, target)
        return tiles_n, self.halo_tiles if self.halo_tiles <= 2 * wave else wave

    def wave(self, gemm: GemmShape, target: GpuTarget) -> int:
        """The blocks for each tile along N that fill the GPU once."""
        tiles_n = ceil_div(gemm.n, self.n)
        return blocks_along_rows(self.halo_tiles, tiles_n, self.blocks_per_sm, target)

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        """The defines of halo.cuh."""
        return {
            "WORKING_TYPE": target.type_name(None),
            "CHANNELS": self.geometry.in_channels,
            "TILE_N": self.n,
            "WGMMA": int(self.wgmma),
            "EVEN_N": self.geometry.out_channels % self.n == 0,
        }

    def choices(self) -> dict[str, Define]:
        return {
            "TILE_K": self.k,
            "WARPS_M": self.warps_m,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "HALO_ROWS": self.rows,
        }

    def argument(self) -> np.ndarray:
        row_chunks = self.columns * self.geometry.in_channels // 8
        divisors = divisor(self.tiles_per_image), divisor(row_chunks)
        sizes = self.rows, self.row_bytes, self.halo_bytes, self.source_rows * row_chunks
        return np.array([(divisors, sizes)], HALO)

    @property
    def is_worth_compiling(self) -> bool:
        """Whether loading each pixel once saves enough time to repay compiling this kernel."""
        windows_overlap = any(axis.span >= axis.stride for axis in self.geometry.axes)
        return windows_overlap and self.geometry.pixels >= MANY_PIXELS

    def penalty(self, gemm: GemmShape, target: GpuTarget) -> float:
        return 1 if self.is_worth_compiling else math.inf

    def cycles(self, gemm: GemmShape, target: GpuTarget) -> float:
        # One tile.
        copied = self.halo_bytes + (0 if gemm.epilogue else self.matrix_bytes)
        read = 2 * self.k * (self.m * self.warps_n + self.n * self.warps_m)
        arithmetic = 2 * self.m * self.n * self.k / peaks(target.capability).mma_sync
        busy = math.hypot(arithmetic, (copied + read) / SHARED_BANDWIDTH, copied / L2_BANDWIDTH)
        stalled: float = 2 * LATENCY + self.k // 16 * STEP_CYCLES
        if gemm.epilogue:
            epilogue = gemm.epilogue.cycles * WARP_PIXELS / 16 * self.n / 64
            busy += ISSUE_SHARE * epilogue * self.warps / 4
            stalled += (1 - ISSUE_SHARE) * epilogue

        # One SM. Blocks that are resident together hide each other's stalls.
        tiles_n, blocks = self.grid(gemm, target)
        resident = ceil_div(tiles_n * blocks, target.multiprocessors)
        each_round = max(resident * busy + stalled / resident, busy + stalled)
        total = ceil_div(self.halo_tiles, blocks) * each_round
        return total + bool(gemm.epilogue) * resident * self.matrix_bytes / L2_BANDWIDTH


def supports(geometry: Geometry, target: GpuTarget) -> bool:
    """Whether these kernels can run the pass. They need tensor cores and cp.async."""
    if target.tier == "plain" or target.is_turing or geometry.dgrad or geometry.gemm_groups > 1:
        return False
    taps, channels = geometry.taps, geometry.in_channels
    return geometry.is_2d and taps > 1 and channels <= FEW_CHANNELS and taps * channels < MAX_WINDOW


def fprop_options(geometry: Geometry, gemm: GemmShape, target: GpuTarget) -> list[Option]:
    _, height, width = geometry.counts
    step = 2 if geometry.pooled else 1  # a tile must hold whole windows
    wgmma = target.tier == "wgmma" and gemm.k >= LONG_WINDOW
    n = 32 if geometry.pooled and target.capability >= 100 else _tile_n(gemm)  # or ptxas spills
    group_pixels, k = WARP_PIXELS * (4 if wgmma else 1), ceil_div(gemm.k, 16) * 16

    def tiles() -> Iterator[FewChannelsTile]:
        for rows in _row_counts(height, MAX_WARPS * WARP_PIXELS // width, step):
            m = ceil_div(rows * width, group_pixels) * group_pixels
            shape = m, n, m // WARP_PIXELS, 1, k
            tile = FewChannelsTile(*shape, 1, geometry=geometry, rows=rows, wgmma=wgmma)
            yield from _resident(tile, gemm, target)

    return cheapest(gemm, tiles(), target)


def wgrad_options(
    geometry: Geometry, gemm: GemmShape, target: GpuTarget, norm: PointwiseGradient | None = None
) -> list[Option]:
    """The best tile, if any fits. With a `norm`, even one block on an SM beats storing dy."""
    step, fewest = (norm_gradient.cell_side(norm), 1) if norm else (1, 2)
    _, height, width = geometry.counts
    m, n = ceil_div(gemm.m, 64) * 64, _tile_n(gemm)
    if m == MAX_WINDOW and norm and not norm.unpooling_after:
        n = 32  # or computing dy would spill
    # Small blocks hide each other's loads best, if their warps can hold the accumulators.
    if m * n <= 128 * FEW_ACCUMULATORS:
        warps = 4, 1
    elif target.tier == "wgmma" and m % 128 == 0:
        warps = 8, 1
    else:
        warps = 4, 2
    wgmma = target.tier == "wgmma" and n // warps[1] >= 32

    def tiles() -> Iterator[FewChannelsTile]:
        for rows in _row_counts(height, MAX_WGRAD_PIXELS // width, step):
            shape = m, n, *warps, ceil_div(rows * width, 16) * 16
            tile = FewChannelsTile(*shape, 1, geometry=geometry, rows=rows, wgmma=wgmma)
            for each in _resident(tile, gemm, target, fewest):
                yield replace(each, split_k=SplitK(each.wave(gemm, target), separate_reduce=True))

    return cheapest(gemm, tiles(), target)


def _tile_n(gemm: GemmShape) -> int:
    return 64 if ceil_div(gemm.n, 32) % 2 == 0 else 32


def _row_counts(height: int, most: int, step: int) -> list[int]:
    """The multiples of `step` that cut an image into equal tiles, as nearly as they can."""
    steps = ceil_div(height, step)
    return sorted({step * ceil_div(steps, ceil_div(steps, n + 1)) for n in range(most // step)})


def _resident(
    tile: FewChannelsTile, gemm: GemmShape, target: GpuTarget, fewest: int = 2
) -> Iterator[FewChannelsTile]:
    """The tile at the highest occupancy that fits. A lone block cannot hide its copies."""
    for blocks in range(min(WARPS_PER_SM // tile.warps, 4), fewest - 1, -1):
        if tile.shared_bytes(gemm, target) <= shared_bytes_per_block(target, blocks):
            yield replace(tile, blocks_per_sm=blocks)
            return


def fprop(
    problem: ConvProblem, gemm: GemmShape, tile: FewChannelsTile, target: GpuTarget
) -> tuple[Launch, Tensor | None]:
    tiles_n, blocks_m = tile.grid(gemm, target)
    partials = problem.partial_sums(blocks_m)
    launch = Launch(
        "conv/few_channels/fprop.cu",
        "fprop_few_channels",
        problem.defines(target) | tile.defines(target),
        (blocks_m, tiles_n),
        (tile.threads,),
        (problem.source, problem.weights, tile.argument(), *problem.arguments(partials)),
        tile.shared_bytes(gemm, target),
        problem.flops,
        tile.choices() | {"TILE_M": tile.m, "WEIGHT_STATIONARY": True, "GEMM_K": tile.k},
    )
    return launch, partials


def wgrad(
    problem: WgradProblem,
    gemm: GemmShape,
    tile: FewChannelsTile,
    target: GpuTarget,
    norm: PointwiseGradient | None = None,
) -> list[Call]:
    grid, op = tile.grid(gemm, target), problem.op
    splitting, results, reduction = problem.split(tile.split_k)
    own = {"TILE_M": tile.m, "WARPS_M": tile.warps_m, "WARPS_N": tile.warps_n}
    through_norm = norm_gradient.defines(norm)
    operands = op.x, (norm or op).dy, tile.argument(), tile.geometry.shape()
    launch = Launch(
        "conv/few_channels/wgrad.cu",
        "wgrad_few_channels",
        tile.geometry.defines() | tile.defines(target) | own | splitting | through_norm,
        grid,
        (tile.threads,),
        (*operands, *results, *norm_gradient.arguments(norm, tile.geometry)),
        tile.shared_bytes(gemm, target),
        multiply_flops(op),
        tile.choices(),
    )
    return [launch, *reduction]
