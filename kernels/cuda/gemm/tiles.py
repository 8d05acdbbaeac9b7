"""Chooses a GEMM's tile from its shape and the GPU alone, so a run always gets the same kernels.

The cost model counts the clock cycles of one SM. Its rates are data-sheet figures and its
latencies are round numbers, so it ranks tiles but does not predict times.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from cudacnn.kernels.cuda.launch import Define, GpuTarget, ceil_div
from cudacnn.kernels.cuda.peaks import peaks
from cudacnn.kernels.tensor import Real, Tensor

LATENCY = 800  # cycles, for a load that misses L1
BARRIER_CYCLES, LAUNCH_CYCLES = 40, 5000
WINDOW_CYCLES = 1  # to find one pixel's window, beyond what the MMAs hide
L2_BANDWIDTH, SHARED_BANDWIDTH = 40, 128  # bytes per cycle, for one SM
RESERVED_BYTES = 1024  # the shared memory that the driver takes for each block
REGISTERS_PER_SM = 65536
MANY_ACCUMULATORS = 96  # for each thread; with more, a kernel is at the limit of 255 registers
LONG_K_TILES = 64  # a block with more k-tiles is always split, unless half the GPU is busy
FAN_IN = 8  # of split-K's reduction tree
TURING_STAGES = 2  # a third k-tile is in registers
MAX_BLACKWELL_WINDOWS = 12  # that a thread copies from; with more, ptxas spills their origins
MAX_TURING_PRESSURE = 160  # registers for accumulators and that k-tile; with more, ptxas spills

# (m, n, warps along m, warps along n)
SMALL_SHAPES = (
    (128, 64, 2, 2), (64, 128, 2, 2), (128, 32, 4, 1), (32, 128, 1, 4), (64, 64, 2, 2),
    (128, 16, 4, 1), (64, 32, 2, 2), (32, 64, 2, 2), (64, 16, 4, 1), (32, 32, 2, 2),
)  # fmt: skip
PLAIN_SHAPES = ((128, 128, 2, 4), *SMALL_SHAPES)
# Large tiles are slow to compile. So these must save a tenth of the cycles to be chosen, and most
# layers share the kernels of the other two.
RARE_SHAPES, RARE_PENALTY = ((256, 128, 4, 2), (128, 256, 2, 4), (192, 64, 4, 1)), 1.1
MMA_SHAPES = ((128, 128, 2, 2), (256, 64, 4, 1), *RARE_SHAPES, (256, 32, 4, 1), *SMALL_SHAPES)


@dataclass(frozen=True)
class GemmShape:
    """`batch` GEMMs of m x k by k x n.

    `staged_bytes` is the size of an element in the staging buffers of conv/warp_epilogue.cuh, or
    0 for a kernel that has none. `windows_along_k` is for the wgrad of a filter with several taps,
    whose main loop has to find the window of every pixel.
    """

    m: int
    n: int
    k: int
    batch: int = 1
    staged_bytes: int = 0
    windows_along_k: bool = False


@dataclass(frozen=True)
class SplitK:
    """Splits K among several blocks; see split_k.cuh."""

    splits: int = 1
    separate_reduce: bool = False

    def cycles(self, elements: int) -> float:
        """To reduce one tile. A level of the tree is a store, an atomic and loads, in series."""
        if self.separate_reduce:
            return LAUNCH_CYCLES + 8 * elements / L2_BANDWIDTH
        cycles, nodes = 0.0, self.splits
        while nodes > 1:
            cycles += 3 * LATENCY + (min(nodes, FAN_IN) + 1) * 4 * elements / L2_BANDWIDTH
            nodes = ceil_div(nodes, FAN_IN)
        return cycles

    def defines(self) -> dict[str, Define]:
        return {
            "SPLIT_K": self.splits > 1,
            "FAN_IN": FAN_IN,
            "SEPARATE_REDUCE": self.separate_reduce,
        }

    def arguments(self, warps: int, elements: int) -> tuple[Tensor | None, Tensor | None]:
        """The workspace and the counters, given the warps and the accumulators of one split."""
        if self.splits == 1 or self.separate_reduce:
            return None, None
        workspace = Tensor("split-K workspace", (self.splits * elements,), Real.FULL, ())
        shape = (self.splits * warps,)
        return workspace, Tensor("split-K counters", shape, np.dtype("i4"), (), persistent=True)


@dataclass(frozen=True)
class Tile:
    """A block's part of a GEMM, and the configuration of the kernel that computes it."""

    m: int
    n: int
    warps_m: int
    warps_n: int
    k: int
    stages: int
    blocks_per_sm: int = 1
    split_k: SplitK = SplitK()

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def accumulators(self) -> int:
        return self.m * self.n // self.threads

    @property
    def split_k_spills(self) -> bool:
        """The largest tiles have no registers left to add up split-K's results in the launch."""
        reduces_in_launch = self.split_k.splits > 1 and not self.split_k.separate_reduce
        return reduces_in_launch and self.accumulators > MANY_ACCUMULATORS

    def count(self, gemm: GemmShape) -> int:
        """The number of output tiles."""
        return ceil_div(gemm.m, self.m) * ceil_div(gemm.n, self.n) * gemm.batch

    def shared_bytes(self, gemm: GemmShape, target: GpuTarget) -> int:
        return max(self.pipeline_bytes(target), self.staging_bytes(gemm))

    def pipeline_bytes(self, target: GpuTarget) -> int:
        return self.stages * (self.m + self.n) * self.k * element_bytes(target)

    def staging_bytes(self, gemm: GemmShape) -> int:
        return self.warps * 16 * min(self.n // self.warps_n, 64) * gemm.staged_bytes

    def split_k_arguments(self, gemm: GemmShape) -> tuple[Tensor | None, Tensor | None]:
        tiles = self.count(gemm)
        return self.split_k.arguments(tiles * self.warps, tiles * self.m * self.n)

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        return {
            "WORKING_TYPE": target.type_name(None),
            "TILE_M": self.m,
            "TILE_N": self.n,
            "TILE_K": self.k,
            "WARPS_M": self.warps_m,
            "WARPS_N": self.warps_n,
            "STAGES": self.stages,
            "BLOCKS_PER_SM": self.blocks_per_sm,
            "TURING": target.is_turing,
        }

    def epilogue_cycles(self, gemm: GemmShape) -> float:
        """To store the accumulators, through the epilogue or to split-K's workspace."""
        bytes_each = 8 if self.split_k.splits > 1 else 2 + max(gemm.staged_bytes, 2)
        return self.m * self.n * bytes_each / L2_BANDWIDTH

    def cycles(self, gemm: GemmShape, target: GpuTarget) -> float:
        # One k-tile. Arithmetic, shared memory and L2 overlap, but never perfectly.
        elements, row_bytes = self.m * self.n, self.k * element_bytes(target)
        copied = (self.m + self.n) * row_bytes
        read = (self.m * self.warps_n + self.n * self.warps_m) * row_bytes
        arithmetic = elements * self.k / _fmas_per_cycle(target)
        shared, l2 = (copied + read) / SHARED_BANDWIDTH, copied / L2_BANDWIDTH
        k_tile = math.hypot(arithmetic, shared, l2) + BARRIER_CYCLES
        k_tile += gemm.windows_along_k * self.k * WINDOW_CYCLES
        k_tile_stall = max(LATENCY / (self.stages - 1) - k_tile, k_tile / self.warps)

        # One block.
        k_tiles = ceil_div(ceil_div(gemm.k, self.k), self.split_k.splits)
        busy = k_tiles * k_tile + self.epilogue_cycles(gemm) / 2
        stalled = 2 * LATENCY + k_tiles * k_tile_stall + self.epilogue_cycles(gemm)

        # One SM. Blocks that are resident together hide each other's stalls.
        blocks = ceil_div(self.count(gemm) * self.split_k.splits, target.multiprocessors)
        resident = min(blocks, self.blocks_per_sm)
        waves = ceil_div(blocks, resident)
        total = max(blocks * busy + waves * stalled / resident, waves * (busy + stalled))
        is_rare = (self.m, self.n, self.warps_m, self.warps_n) in RARE_SHAPES
        is_wgrad = gemm.staged_bytes == 0  # it alone stores straight from its accumulators
        is_rare &= not (is_wgrad and self.n == 256)  # its usual tile for wide layers
        return (total + self.split_k.cycles(elements)) * (RARE_PENALTY if is_rare else 1)


def element_bytes(target: GpuTarget) -> int:
    return 4 if target.tier == "plain" else 2


def shared_bytes_per_block(target: GpuTarget, blocks_per_sm: int) -> int:
    """The most shared memory that a block can use at the given occupancy."""
    return (target.shared_bytes + RESERVED_BYTES) // blocks_per_sm - RESERVED_BYTES


def split_k_options(tiles: int, k_tiles: int, wave: int) -> list[SplitK]:
    """Splits that fill at most one wave of `wave` blocks, or two, with at least 2 k-tiles each."""
    one_wave = wave // tiles
    counts = {1, 2 * wave // tiles, one_wave, *(2**n for n in range(one_wave.bit_length()))}
    fewest = min(k_tiles // LONG_K_TILES, one_wave // 2)
    most = max(k_tiles // 2, 1)
    return [SplitK(splits) for splits in sorted(counts) if max(fewest, 1) <= splits <= most]


def choose(options: Iterable[tuple[GemmShape, Tile]], target: GpuTarget) -> tuple[GemmShape, Tile]:
    """The cheapest option. Each pairs a tile with the GEMM's shape as that kernel pads it."""
    return min(options, key=lambda option: option[1].cycles(option[0], target))


def gemm_tiles(gemm: GemmShape, target: GpuTarget) -> Iterator[Tile]:
    """Every configuration of gemm.cuh that fits the GPU."""
    plain = target.tier == "plain"
    # A short K does not fill every stage, but with as many it shares the kernel of a long K.
    most_stages = TURING_STAGES if target.is_turing else 3 if plain else 5
    for m, n, warps_m, warps_n in PLAIN_SHAPES if plain else MMA_SHAPES:
        if (m > 64 and m >= 2 * gemm.m) or (n > 32 and n >= 2 * gemm.n):
            continue  # half of it would be padding
        threads = 32 * warps_m * warps_n
        accumulators = m * n // threads
        if accumulators > MANY_ACCUMULATORS and target.capability >= 120:
            continue  # ptxas spills there
        for k in (16,) if plain else (64, 32):
            k_tiles, stage_bytes = ceil_div(gemm.k, k), (m + n) * k * element_bytes(target)
            pressure = 4 * accumulators if plain else accumulators  # fp32 fragments are far larger
            if target.is_turing and not plain:
                pressure += stage_bytes // (4 * threads)  # the k-tile in registers
                if pressure > MAX_TURING_PRESSURE:
                    continue
            if target.capability >= 100 and m * k // (8 * threads) > MAX_BLACKWELL_WINDOWS:
                continue
            registers = 255 if pressure > 64 else 168 if pressure > 16 else 128
            for blocks_per_sm in range(REGISTERS_PER_SM // (registers * threads), 0, -1):
                fitting_stages = shared_bytes_per_block(target, blocks_per_sm) // stage_bytes
                stages = min(fitting_stages, most_stages)
                if stages < min(3 if k_tiles > 1 else 2, most_stages):
                    continue
                tiles = Tile(m, n, warps_m, warps_n, k, stages).count(gemm)
                wave = blocks_per_sm * target.multiprocessors
                for split_k in split_k_options(tiles, k_tiles, wave):
                    yield Tile(m, n, warps_m, warps_n, k, stages, blocks_per_sm, split_k)


def _fmas_per_cycle(target: GpuTarget) -> int:
    rates = peaks(target.capability)
    return (rates.fp32 if target.tier == "plain" else rates.mma_sync) // 2
