"""Chooses how a matrix product is cut up, from its shape and the GPU alone, so results repeat.

The model counts one multiprocessor's clock cycles. Its rates are data-sheet figures and its
latencies round numbers: it ranks tiles, and does not predict times.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from cudacnn.kernels.cuda.launch import Define, GpuTarget, ceil_div
from cudacnn.kernels.cuda.peaks import peaks
from cudacnn.kernels.tensor import Real, Tensor

LATENCY = 800  # of a load that misses L1
BARRIER_CYCLES, LAUNCH_CYCLES = 40, 5000
L2_BYTES, SHARED_BYTES = 40, 128  # a cycle, for each multiprocessor
RESERVED_BYTES = 1024  # of shared memory, that the driver takes for each block
MOST_FAN_IN = 8

# Rows, columns, and the warps along each.
SMALL_SHAPES = (
    (128, 64, 2, 2), (64, 128, 2, 2), (128, 32, 4, 1), (32, 128, 1, 4), (64, 64, 2, 2),
    (128, 16, 4, 1), (64, 32, 2, 2), (32, 64, 2, 2), (64, 16, 4, 1), (32, 32, 2, 2),
)  # fmt: skip
PLAIN_SHAPES = ((128, 128, 2, 4), *SMALL_SHAPES)
MMA_SHAPES = (
    (256, 128, 4, 2), (128, 256, 2, 4), (128, 128, 2, 2), (256, 64, 4, 1), (192, 64, 4, 1),
    (256, 32, 4, 1), *SMALL_SHAPES,
)  # fmt: skip


@dataclass(frozen=True)
class GemmShape:
    """`count` products of rows x depth by depth x columns.

    `slab_width` is the bytes of a sum in conv/tile_writer.cuh's slabs, or 0 where none are used.
    """

    rows: int
    columns: int
    depth: int
    count: int = 1
    slab_width: int = 0


@dataclass(frozen=True)
class SplitK:
    """Split-K over `parts` blocks; see split_k.cuh. If `deferred`, a second launch adds them."""

    parts: int = 1
    deferred: bool = False

    def cycles(self, sums: int) -> float:
        """For one tile's sums. A level is a store, a count and the members' loads, in turn."""
        if self.deferred:
            return LAUNCH_CYCLES + 8 * sums / L2_BYTES
        levels, fan_in = split_tree(self.parts)
        return levels * (3 * LATENCY + (fan_in + 1) * 4 * sums / L2_BYTES)

    def defines(self) -> dict[str, Define]:
        return {"PARTS": self.parts, "FAN_IN": split_tree(self.parts)[1], "DEFERRED": self.deferred}

    def arguments(self, warps: int, sums: int) -> tuple[Tensor | None, Tensor | None]:
        """Partial sums and counters, for `warps` in each part that hold `sums` between them."""
        if self.parts == 1 or self.deferred:
            return None, None
        partials = Tensor("partial sums", (self.parts * sums,), Real.FULL, ())
        return partials, Tensor(
            "arrivals", (self.parts * warps,), np.dtype("i4"), (), persistent=True
        )


@dataclass(frozen=True)
class Tile:
    """A block's share of a product, and how many such blocks a multiprocessor holds."""

    m: int
    n: int
    warps_m: int
    warps_n: int
    k: int
    stages: int
    resident: int = 1
    split: SplitK = SplitK()

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def count(self, product: GemmShape) -> int:
        return ceil_div(product.rows, self.m) * ceil_div(product.columns, self.n) * product.count

    def shared_bytes(self, product: GemmShape, target: GpuTarget) -> int:
        return max(self.ring_bytes(target), self.slab_bytes(product))

    def ring_bytes(self, target: GpuTarget) -> int:
        return self.stages * (self.m + self.n) * self.k * element_bytes(target)

    def slab_bytes(self, product: GemmShape) -> int:
        return self.warps * 16 * min(self.n // self.warps_n, 64) * product.slab_width

    def split_arguments(self, product: GemmShape) -> tuple[Tensor | None, Tensor | None]:
        tiles = self.count(product)
        return self.split.arguments(tiles * self.warps, tiles * self.m * self.n)

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        return {
            "WORKING": target.type_name(None),
            "TILE_M": self.m,
            "TILE_N": self.n,
            "TILE_K": self.k,
            "WARPS_M": self.warps_m,
            "WARPS_N": self.warps_n,
            "STAGES": self.stages,
            "RESIDENT": self.resident,
            **self.split.defines(),
        }

    def ending_cycles(self, product: GemmShape) -> float:
        """To send the sums through the epilogue, or off as a part of a split."""
        width = 8 if self.split.parts > 1 else 2 + max(product.slab_width, 2)
        return self.m * self.n * width / L2_BYTES

    def cycles(self, product: GemmShape, target: GpuTarget) -> float:
        sums, line = self.m * self.n, self.k * element_bytes(target)
        copied = (self.m + self.n) * line
        read = (self.m * self.warps_n + self.n * self.warps_m) * line
        units = sums * self.k / _fmas_per_cycle(target), (copied + read) / SHARED_BYTES
        # The units overlap, but never perfectly.
        a_slice = math.hypot(*units, copied / L2_BYTES) + BARRIER_CYCLES
        slices = ceil_div(ceil_div(product.depth, self.k), self.split.parts)
        waiting = max(LATENCY / (self.stages - 1) - a_slice, a_slice / self.warps)
        busy = slices * a_slice + self.ending_cycles(product) / 2
        stalled = 2 * LATENCY + slices * waiting + self.ending_cycles(product)
        blocks = ceil_div(self.count(product) * self.split.parts, target.multiprocessors)
        together = min(blocks, self.resident)  # they fill each other's stalls
        waves = ceil_div(blocks, together)
        working = max(blocks * busy + waves * stalled / together, waves * (busy + stalled))
        return working + self.split.cycles(sums)


@functools.cache
def split_tree(parts: int) -> tuple[int, int]:
    """The fewest levels that add up so many parts, and the members that a node then needs."""
    levels = next(n for n in range(parts) if MOST_FAN_IN**n >= parts)
    return levels, next(n for n in range(1, MOST_FAN_IN + 1) if n**levels >= parts)


def element_bytes(target: GpuTarget) -> int:
    return 4 if target.tier == "plain" else 2


def block_room(target: GpuTarget, resident: int) -> int:
    """The shared memory that each of `resident` blocks can have."""
    return (target.shared_bytes + RESERVED_BYTES) // resident - RESERVED_BYTES


def splits(tiles: int, slices: int, places: int) -> list[SplitK]:
    """Ways to fill up to one wave of `places` blocks, or exactly two, with some work in each."""
    full = places // tiles
    counts = {2 * places // tiles, full, *(2**n for n in range(full.bit_length()))}
    return [SplitK(parts) for parts in sorted({1} | counts) if 1 <= parts <= max(slices // 2, 1)]


def choose(options: Iterable[tuple[GemmShape, Tile]], target: GpuTarget) -> tuple[GemmShape, Tile]:
    """Each tile comes with the product as its kernel pads it."""
    return min(options, key=lambda option: option[1].cycles(option[0], target))


def gemm_tiles(product: GemmShape, target: GpuTarget) -> Iterator[Tile]:
    """For gemm.cuh."""
    plain = target.tier == "plain"
    for m, n, warps_m, warps_n in PLAIN_SHAPES if plain else MMA_SHAPES:
        threads = 32 * warps_m * warps_n
        sums = m * n // threads
        crowded = sums > 96  # so few registers are left that ptxas spills in two cases
        if crowded and target.capability >= 120:
            continue
        demand = 4 * sums if plain else sums  # fp32 fragments take far more registers
        registers = 255 if demand > 64 else 168 if demand > 16 else 128
        for k in (16,) if plain else (64, 32):
            slices = ceil_div(product.depth, k)
            for resident in range(65536 // (registers * threads), 0, -1):
                room = block_room(target, resident) // ((m + n) * k * element_bytes(target))
                stages = min(room, 3 if plain else 5, max(slices + 1, 2))
                if stages < min(3, max(slices + 1, 2)):
                    continue
                tiles = Tile(m, n, warps_m, warps_n, k, stages).count(product)
                for split in splits(tiles, slices, resident * target.multiprocessors):
                    if not (crowded and product.slab_width and split.parts > 1):
                        yield Tile(m, n, warps_m, warps_n, k, stages, resident, split)


def _fmas_per_cycle(target: GpuTarget) -> int:
    rates = peaks(target.capability)
    return (rates.fp32 if target.tier == "plain" else rates.mma_sync) // 2
