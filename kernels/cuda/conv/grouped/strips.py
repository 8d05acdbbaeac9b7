"""Divides a depthwise convolution's images among the blocks; see strips.cuh."""

import numpy as np
from msgspec import Struct

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.common.packs import PACK, listed
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.launch import Define, GpuTarget
from cudacnn.kernels.tensor import ceil_div

THREADS = 128
BLOCK_SLOTS = THREADS // PACK
BUSY_BLOCKS_PER_SM = 3  # they keep enough bytes in flight
TILING = np.dtype([("divisors", "u8", 2), ("counts", "i4", 3)], align=True)  # strips.cuh's Tiling


class StripTile(Struct, frozen=True):
    """A kernel's compile-time sizes. They follow from the filter, so layers share kernels."""

    kernel: str
    height: int
    width: int
    stages: int
    shared_bytes: int
    blocks_per_sm: int
    band_multiple: int = 1  # of a band's rows

    def defines(self, geometry: Geometry, target: GpuTarget) -> dict[str, Define]:
        """The defines of strips.cuh, with all of geometry.cuh's shortcuts off."""
        axes = zip("DHW", geometry.axes, strict=True)
        return geometry.defines() | {
            **{f"AXIS_{name}": listed(*axis[2:], 0) for name, axis in axes},
            "RANK": 2,
            "KEEPS_SIZE": False,
            "WORKING_TYPE": target.type_name(None),
            "TILE_H": self.height,
            "TILE_W": self.width,
            "STAGES": self.stages,
            "TURING": target.is_turing,
            "THREADS": THREADS,
            "BLOCKS_PER_SM": self.blocks_per_sm,
        }


class Tiling(Struct, frozen=True):
    """How the tensors are divided among the blocks, which the kernels take as an argument."""

    grid: tuple[int, int]
    row_strips: int
    band_tiles: int
    bands: int
    band_rows: int
    log_packs: int

    @classmethod
    def of(cls, geometry: Geometry, tile: StripTile, target: GpuTarget) -> "Tiling":
        (height, width), packs = destination_plane(geometry), geometry.in_channels // PACK
        log_packs = min((packs - 1).bit_length(), 2)  # idle slots cost less than short accesses
        channel_blocks, row_strips = ceil_div(packs, 2**log_packs), ceil_div(width, tile.width)
        band_tiles = ceil_div(geometry.batch * row_strips << log_packs, BLOCK_SLOTS)
        wave = max(tile.blocks_per_sm * target.multiprocessors // channel_blocks, 1)

        def in_bands_of(rows: int) -> Tiling:
            bands = ceil_div(height, rows)
            grid = channel_blocks, min(bands * band_tiles, wave)
            return cls(grid, row_strips, band_tiles, bands, rows, log_packs)

        def steps(tiling: Tiling) -> int:
            """The busiest SM's steps. Short bands fill the GPU, but each refills its window."""
            tiles = tiling.bands * band_tiles
            shared_out = ceil_div(channel_blocks * tiles, target.multiprocessors)
            in_turn = min(BUSY_BLOCKS_PER_SM, tile.blocks_per_sm) * ceil_div(tiles, wave)
            return max(shared_out, in_turn) * (tiling.band_rows + tile.height)

        step, counts = tile.band_multiple, range(1, height // 4 + 2)
        heights = dict.fromkeys(ceil_div(height, count * step) * step for count in counts)
        return min(map(in_bands_of, heights), key=steps)

    def argument(self) -> np.ndarray:
        divisors = divisor(self.row_strips), divisor(self.band_tiles)
        counts = self.bands * self.band_tiles, self.band_rows, self.log_packs
        return np.array([(divisors, counts)], TILING)

    def choices(self) -> dict[str, Define]:
        return {"BAND_TILES": self.band_tiles, "BANDS": self.bands}


def destination_plane(geometry: Geometry) -> list[int]:
    return [axis.inputs if geometry.dgrad else axis.outputs for axis in geometry.axes[1:]]
