"""Chooses a GEMM's tile from its shape and the GPU alone, so a run always gets the same kernels.

The cost model counts the clock cycles of one SM. Its rates are data-sheet figures and its
latencies are round numbers, so it ranks tiles but does not predict times.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from cudacnn.kernels.cuda.launch import Define, GpuTarget
from cudacnn.kernels.cuda.peaks import peaks
from cudacnn.kernels.tensor import Real, Tensor, ceil_div

LATENCY = 800  # cycles, for a load that misses L1
BARRIER_CYCLES, LAUNCH_CYCLES = 40, 5000
FEW_CHANNELS = 32
GATHER_CYCLES = 1.3  # for one tap of a pixel that has at most that many, as fitted to an H100
WINDOW_CYCLES = 1  # to find one pixel's window, beyond what the MMAs hide
DRAM_BANDWIDTH, L2_BANDWIDTH, SHARED_BANDWIDTH = 13, 40, 128  # bytes per cycle, for one SM
CACHED_BYTES = 16e6  # of a launch's tensors, that L2 can supply
FLOPS_PER_BYTE = 250  # with fewer, an H100 is bound by memory
RESERVED_BYTES = 1024  # the shared memory that the driver takes for each block
REGISTERS_PER_SM = 65536
MANY_ACCUMULATORS = 96  # for each thread; with more, a kernel is at the limit of 255 registers
LONG_K_TILES = 64  # a block with more k-tiles is always split, unless half the GPU is busy
FAN_IN = 8  # of split-K's reduction tree
SMALL_FLOPS = 15e6  # for each SM; a GEMM with fewer is bound by latencies
# wgrad_reduce.cu, as fitted to an H100. The splits cost about as much as a trip to DRAM and back.
REDUCE_CYCLES, SPLITS_BANDWIDTH = 2000, 8
REDUCE_IN_FLIGHT, MAX_REDUCE_GROUPS = 8, 32  # with more groups, one would not read whole lines
TURING_STAGES = 2  # a third k-tile is in registers
MAX_BLACKWELL_WINDOWS = 12  # that a thread copies from; with more, ptxas spills their origins
MAX_TURING_PRESSURE = 160  # registers for accumulators and that k-tile; with more, ptxas spills

TileShape = tuple[int, int, int, int]  # m, n, warps along m, warps along n
SMALL_SHAPES = (
    (128, 64, 2, 2), (64, 128, 2, 2), (128, 32, 4, 1), (32, 128, 1, 4), (64, 64, 2, 2),
    (128, 16, 4, 1), (64, 32, 2, 2), (32, 64, 2, 2), (64, 16, 4, 1), (32, 32, 2, 2),
)  # fmt: skip
PLAIN_SHAPES = ((128, 128, 2, 4), *SMALL_SHAPES)
SMALLEST_SHAPE = SMALL_SHAPES[-1]
# Each tile in use is one more kernel to compile. So a tile's cycles count for more unless many
# layers share it, and most of all for these large ones, which are slow to compile.
RARE_SHAPES = ((256, 128, 4, 2), (128, 256, 2, 4), (192, 64, 4, 1))
UNCOMMON_PENALTY, RARE_PENALTY = 1.04, 1.14
MEMORY_BOUND_PENALTY = 1.2  # on an H100, tiles differ less than estimated where memory is the limit
MMA_SHAPES = ((128, 128, 2, 2), (256, 64, 4, 1), *RARE_SHAPES, (256, 32, 4, 1), *SMALL_SHAPES)


class EpilogueCost(NamedTuple):
    """What the choice of a tile needs to know of conv/warp_epilogue.cuh's work."""

    staged_bytes: int  # of an element in the staging buffers
    moved_bytes: float  # to and from global memory, for each accumulator
    cycles: int  # that a lone warp takes for 16 x 64 accumulators, once its loads have arrived
    loads: int  # tensors as large as the output that it reads
    vectors: int  # scales and biases
    sums: bool


class GemmShape(Struct, frozen=True):
    """`batch` GEMMs of m x k by k x n, whose operands have `operand_bytes` in global memory.

    A wgrad has no `epilogue`, since it stores straight from its accumulators. `windows_along_k`
    marks the wgrad of a filter with several taps, whose main loop finds the window of every pixel.
    """

    m: int
    n: int
    k: int
    batch: int = 1
    epilogue: EpilogueCost | None = None
    windows_along_k: bool = False
    operand_bytes: int = 0
    narrow_taps: int = 0  # the filter's taps, if its pixels have at most FEW_CHANNELS

    @property
    def staged_bytes(self) -> int:
        return self.epilogue.staged_bytes if self.epilogue else 0

    @property
    def moved_bytes(self) -> float:
        each = self.epilogue.moved_bytes if self.epilogue else 4
        return self.operand_bytes + self.batch * self.m * self.n * each

    def is_small(self, target: GpuTarget) -> bool:
        return 2 * self.batch * self.m * self.n * self.k < SMALL_FLOPS * target.multiprocessors

    def split_k(self, splits: int, target: GpuTarget) -> "SplitK":
        """How to add up that many splits. In wgrad, a second launch beats a deeper tree."""
        most_in_launch = FAN_IN if self.is_small(target) else 1
        return SplitK(splits, separate_reduce=not self.epilogue and splits > most_in_launch)

    @property
    def is_memory_bound(self) -> bool:
        """Whether it is too large for L2, and bound by memory rather than by arithmetic."""
        flops = 2 * self.batch * self.m * self.n * self.k
        return self.moved_bytes > max(CACHED_BYTES, flops / FLOPS_PER_BYTE)


class SplitK(Struct, frozen=True):
    """Splits K among several blocks; see split_k.cuh."""

    splits: int = 1
    separate_reduce: bool = False

    @property
    def reduces_in_launch(self) -> bool:
        return self.splits > 1 and not self.separate_reduce

    def cycles(self, elements: int) -> float:
        """The time to add up a tile in the launch. Each level is a store, an atomic and loads."""
        cycles, nodes = 0.0, self.splits if self.reduces_in_launch else 1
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
        if not self.reduces_in_launch:
            return None, None
        workspace = Tensor("split-K workspace", (self.splits * elements,), Real.FULL, ())
        shape = (self.splits * warps,)
        return workspace, Tensor("split-K counters", shape, np.dtype("i4"), (), persistent=True)


class Tile(Struct, frozen=True):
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
    def shape(self) -> TileShape:
        return self.m, self.n, self.warps_m, self.warps_n

    @property
    def is_general(self) -> bool:
        """Whether its kernel keeps every bounds check, and wgrad's split-K, so layers share it.

        The smallest tile runs launches that are too short for those to matter.
        """
        return self.shape == SMALLEST_SHAPE

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def accumulators(self) -> int:
        return self.m * self.n // self.threads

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
        """The time to store the accumulators, through the epilogue or to split-K's workspace."""
        bytes_each = 8 if self.split_k.splits > 1 else 2 + max(gemm.staged_bytes, 2)
        return self.m * self.n * bytes_each / L2_BANDWIDTH

    def penalty(self, gemm: GemmShape, target: GpuTarget) -> float:
        """The factor by which it must be quicker than a common tile."""
        if target.tier == "wgmma" and gemm.is_memory_bound:
            return MEMORY_BOUND_PENALTY
        if self.is_general:
            return 1
        is_usual_wgrad = not gemm.epilogue and self.n == 256  # for wide layers
        is_rare = self.shape in RARE_SHAPES and not is_usual_wgrad
        # Only these tiles can split an fprop's K, which a GEMM of few rows needs to fill the GPU.
        is_rare |= target.tier == "wgmma" and not (gemm.epilogue and self.split_k.splits > 1)
        return RARE_PENALTY if is_rare else UNCOMMON_PENALTY

    def cycles(self, gemm: GemmShape, target: GpuTarget) -> float:
        k_tile = self.k * _cycles_per_k(self.shape, target) + BARRIER_CYCLES
        k_tile += gemm.windows_along_k * self.k * WINDOW_CYCLES
        if gemm.narrow_taps > 1:
            window = gemm.k if gemm.epilogue else gemm.m
            k_tile += GATHER_CYCLES * gemm.narrow_taps * self.m * min(self.k, gemm.k) / window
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
        return total + self.split_k.cycles(self.m * self.n)


Option = tuple[GemmShape, Tile]  # a tile, and the GEMM's shape as its kernel pads it


def element_bytes(target: GpuTarget) -> int:
    return 4 if target.tier == "plain" else 2


def shared_bytes_per_block(target: GpuTarget, blocks_per_sm: int) -> int:
    """The most shared memory that a block can use at the given occupancy."""
    return (target.shared_bytes + RESERVED_BYTES) // blocks_per_sm - RESERVED_BYTES


def split_counts(tiles: int, k_tiles: int, blocks_per_sm: int, target: GpuTarget) -> list[int]:
    """Splits of K that fill at most one wave of blocks, or two, with at least 2 k-tiles each."""
    wave = blocks_per_sm * target.multiprocessors
    one_wave = wave // tiles
    counts = {1, 2 * wave // tiles, one_wave, *(2**n for n in range(one_wave.bit_length()))}
    fewest = max(min(k_tiles // LONG_K_TILES, one_wave // 2), 1)
    return [count for count in sorted(counts) if fewest <= count <= max(k_tiles // 2, 1)]


def estimate(gemm: GemmShape, tile: Tile, target: GpuTarget) -> float:
    """A launch's cycles. The tile's own overlap with those of global memory, but not fully."""
    memory = gemm.moved_bytes / (DRAM_BANDWIDTH * target.multiprocessors)
    cycles = LAUNCH_CYCLES / 2 + (tile.cycles(gemm, target) ** 4 + memory**4) ** 0.25
    if tile.split_k.separate_reduce:
        splits = tile.split_k.splits
        cycles += REDUCE_CYCLES + (splits - 1) // (REDUCE_IN_FLIGHT * MAX_REDUCE_GROUPS) * LATENCY
        cycles += 4 * gemm.m * gemm.n * splits / (SPLITS_BANDWIDTH * target.multiprocessors)
    return cycles


def cost(option: Option, target: GpuTarget) -> float:
    gemm, tile = option
    return estimate(gemm, tile, target) * tile.penalty(gemm, target)


def choose(options: Iterable[Option], target: GpuTarget) -> Option:
    return min(options, key=lambda option: cost(option, target))


def cheapest(gemm: GemmShape, configurations: Iterable[Tile], target: GpuTarget) -> list[Option]:
    """The best configuration of one shape of tile, if it has any."""
    best = min(configurations, key=lambda tile: estimate(gemm, tile, target), default=None)
    return [(gemm, best)] if best else []


def gemm_options(
    gemm: GemmShape,
    target: GpuTarget,
    rivals: Iterable[Option] = (),
    fits: Callable[[int], bool] = lambda n: True,
) -> list[Option]:
    """The best configuration of gemm.cuh for each shape of tile whose width `fits`.

    Past the first, it skips the shapes whose main loop alone takes longer than another option.
    """

    def main_loop(shape: TileShape) -> float:
        count = ceil_div(gemm.m, shape[0]) * ceil_div(gemm.n, shape[1]) * gemm.batch
        return count * gemm.k * _cycles_per_k(shape, target) / target.multiprocessors

    def is_suitable(m: int, n: int) -> bool:
        return fits(n) and not ((m > 64 and m >= 2 * gemm.m) or (n > 32 and n >= 2 * gemm.n))

    shapes = PLAIN_SHAPES if target.tier == "plain" else MMA_SHAPES
    suitable = [shape for shape in shapes if is_suitable(*shape[:2])]
    lowest = min((cost(rival, target) for rival in rivals), default=math.inf)
    options: list[Option] = []
    for shape in sorted(suitable, key=main_loop):
        if options and main_loop(shape) > lowest:
            break
        for option in cheapest(gemm, _configurations(shape, gemm, target), target):
            options.append(option)
            lowest = min(lowest, cost(option, target))
    return options


def _configurations(shape: TileShape, gemm: GemmShape, target: GpuTarget) -> Iterator[Tile]:
    """The tiles of this shape that fit the GPU, without spilling registers."""
    m, n, warps_m, warps_n = shape
    plain, threads = target.tier == "plain", 32 * warps_m * warps_n
    accumulators = m * n // threads
    if accumulators > MANY_ACCUMULATORS and target.capability >= 120:
        return  # ptxas spills there
    # A short K does not fill every stage, but with as many it shares the kernel of a long K.
    most_stages = TURING_STAGES if target.is_turing else 3 if plain else 5
    tiles = ceil_div(gemm.m, m) * ceil_div(gemm.n, n) * gemm.batch
    in_launch = accumulators <= MANY_ACCUMULATORS  # larger tiles have no registers left for that
    for k in (16,) if plain else (64,) if shape == SMALLEST_SHAPE else (64, 32):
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
            stages = min(shared_bytes_per_block(target, blocks_per_sm) // stage_bytes, most_stages)
            if stages < min(3 if k_tiles > 1 else 2, most_stages):
                continue
            for splits in split_counts(tiles, k_tiles, blocks_per_sm, target):
                split_k = gemm.split_k(splits, target)
                if in_launch or not split_k.reduces_in_launch:
                    yield Tile(*shape, k, stages, blocks_per_sm, split_k)
            if stages == most_stages:
                break  # a lower occupancy would gain nothing


@functools.cache
def _cycles_per_k(shape: TileShape, target: GpuTarget) -> float:
    """The cycles of gemm.cuh's main loop. Arithmetic, shared memory and L2 overlap in part."""
    m, n, warps_m, warps_n = shape
    copied = (m + n) * element_bytes(target)
    read = (m * warps_n + n * warps_m) * element_bytes(target)
    rates = peaks(target.capability)
    arithmetic = 2 * m * n / (rates.fp32 if target.tier == "plain" else rates.mma_sync)
    return math.hypot(arithmetic, (copied + read) / SHARED_BANDWIDTH, copied / L2_BANDWIDTH)
