"""Launches depthwise convolutions; see depthwise.cuh."""

from dataclasses import dataclass

import numpy as np

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.common.packs import PACK, listed
from cudacnn.kernels.cuda.conv.epilogue import Epilogue
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.problem import ConvProblem, WgradProblem, blocks_along_rows
from cudacnn.kernels.cuda.gemm.tiles import REGISTERS_PER_SM, element_bytes, shared_bytes_per_block
from cudacnn.kernels.cuda.launch import Call, Define, GpuTarget, Launch
from cudacnn.kernels.ops import multiply_flops
from cudacnn.kernels.tensor import Tensor, ceil_div

THREADS = 128
BLOCK_SLOTS = THREADS // PACK
MAX_IDLE_SLOTS = 0.15  # for each one in use; with more, a block takes fewer packs of channels
OTHER_REGISTERS = 40  # of a thread, besides those that `Tile.of` counts
MAX_BLOCKS_PER_SM, BUSY_BLOCKS_PER_SM = 4, 3  # the second keep enough bytes in flight
TRANSPOSED_ROW_BYTES = 4608  # of a block; see fprop_dgrad_depthwise.cu's Transposer
SUMS_BYTES = 8448  # of static shared memory, which partial_sums.cuh takes
MAX_SMALL_STAGE_BYTES = 6 << 10  # of a block; one larger stage in flight covers the latency
# depthwise.cuh's Tiling
TILING = np.dtype([("divisors", "u8", 2), ("counts", "i4", 3)], align=True)


@dataclass(frozen=True)
class Tile:
    """What is compiled in. It follows from the filter, so a network's layers share few kernels."""

    height: int
    width: int
    stages: int
    shared_bytes: int
    blocks_per_sm: int

    @classmethod
    def of(cls, geometry: Geometry, epilogue: Epilogue | None, target: GpuTarget) -> "Tile":
        """Without an epilogue, it is for wgrad."""
        _, rows, columns = geometry.axes
        _, image_width = _destination_plane(geometry)
        # The maps of 224-pixel images are multiples of 7 wide, and most others of 8.
        fits_seven = image_width % 7 == 0 and not (geometry.dgrad and columns.stride > 1)
        width = 4 if image_width <= 4 else 7 if fits_seven else 8
        if geometry.dgrad:
            height, finished_rows, source_rows = max(rows.size, rows.stride), rows.stride, 1
            source_columns = ceil_div(width + columns.span, columns.stride)
        else:
            height, finished_rows, source_rows = ceil_div(rows.size, rows.stride), 1, rows.stride
            source_columns = (width - 1) * columns.stride + columns.size

        copies = source_rows * ceil_div(source_columns, 8) + (not epilogue)  # a thread's, each step
        stage_bytes = copies * THREADS * PACK * element_bytes(target)
        stages = 1 if target.is_turing else 2 if stage_bytes > MAX_SMALL_STAGE_BYTES else 4
        registers = geometry.taps + height * width + source_rows * source_columns + OTHER_REGISTERS
        registers += stage_bytes // (4 * THREADS) if target.is_turing else 0
        if epilogue:
            vectors = sum(epilogue.tensor(name) is not None for name in ("scale", "bias"))
            registers += PACK * (vectors + 2 * epilogue.sums)
            shared = stages * stage_bytes + finished_rows * TRANSPOSED_ROW_BYTES
            static = SUMS_BYTES * epilogue.sums
        else:  # in the end, the same memory holds each thread's gradients
            shared, static = max(stages * stage_bytes, (geometry.taps + 1) * THREADS * 4), 0

        blocks = min(REGISTERS_PER_SM // (THREADS * registers), MAX_BLOCKS_PER_SM)
        while blocks > 1 and shared + static > shared_bytes_per_block(target, blocks):
            blocks -= 1
        return cls(height, width, stages, shared, blocks)

    def defines(self, geometry: Geometry, target: GpuTarget) -> dict[str, Define]:
        """The defines of depthwise.cuh, with all of geometry.cuh's shortcuts off."""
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


@dataclass(frozen=True)
class Tiling:
    """How the tensors are divided among the blocks, which the kernels take as an argument."""

    grid: tuple[int, int]
    row_strips: int
    band_tiles: int
    bands: int
    band_rows: int
    log_packs: int

    @classmethod
    def of(cls, geometry: Geometry, tile: Tile, target: GpuTarget) -> "Tiling":
        (height, width), packs = _destination_plane(geometry), geometry.in_channels // PACK
        log_packs = next(n for n in (2, 1, 0) if -packs % 2**n <= MAX_IDLE_SLOTS * packs)
        channel_blocks, row_strips = ceil_div(packs, 2**log_packs), ceil_div(width, tile.width)
        band_tiles = ceil_div(geometry.batch * row_strips << log_packs, BLOCK_SLOTS)

        def in_bands_of(rows: int) -> Tiling:
            bands = ceil_div(height, rows)
            tiles = bands * band_tiles
            blocks = blocks_along_rows(tiles, channel_blocks, tile.blocks_per_sm, target)
            return cls((channel_blocks, blocks), row_strips, band_tiles, bands, rows, log_packs)

        def steps(tiling: Tiling) -> int:
            """The busiest SM's steps. Short bands fill the GPU, but each refills its window."""
            blocks = ceil_div(channel_blocks * tiling.grid[1], target.multiprocessors)
            tiles = ceil_div(tiling.bands * band_tiles, tiling.grid[1])
            return max(blocks, BUSY_BLOCKS_PER_SM) * tiles * (tiling.band_rows + tile.height)

        heights = dict.fromkeys(ceil_div(height, n) for n in range(1, height // 4 + 2))
        return min(map(in_bands_of, heights), key=steps)

    def argument(self) -> np.ndarray:
        divisors = divisor(self.row_strips), divisor(self.band_tiles)
        counts = self.bands * self.band_tiles, self.band_rows, self.log_packs
        return np.array([(divisors, counts)], TILING)

    def choices(self) -> dict[str, Define]:
        return {"BAND_TILES": self.band_tiles, "BANDS": self.bands}


def fprop_dgrad(problem: ConvProblem, target: GpuTarget) -> tuple[Launch, Tensor | None]:
    geometry, epilogue = problem.geometry, problem.epilogue
    tile = Tile.of(geometry, epilogue, target)
    tiling = Tiling.of(geometry, tile, target)
    moments = problem.partial_sums(tiling.grid[1])
    operands = problem.source, problem.weights, geometry.shape()
    launch = Launch(
        "conv/grouped/fprop_dgrad_depthwise.cu",
        "fprop_dgrad_depthwise",
        problem.defines(target) | tile.defines(geometry, target),
        tiling.grid,
        (THREADS,),
        (*operands, *epilogue.arguments, epilogue.step, moments, tiling.argument()),
        tile.shared_bytes,
        problem.flops,
        tiling.choices(),
    )
    return launch, moments


def wgrad(problem: WgradProblem, target: GpuTarget) -> list[Call]:
    op, geometry = problem.op, problem.geometry
    tile = Tile.of(geometry, None, target)
    tiling = Tiling.of(geometry, tile, target)
    workspace = problem.workspace(tiling.grid[1])
    launch = Launch(
        "conv/grouped/wgrad_depthwise.cu",
        "wgrad_depthwise",
        tile.defines(geometry, target) | {"HAS_BIAS": op.d_bias is not None},
        tiling.grid,
        (THREADS,),
        (op.x, op.dy, geometry.shape(), workspace, tiling.argument()),
        tile.shared_bytes,
        multiply_flops(op),
        tiling.choices(),
    )
    return [launch, problem.reduce(workspace)]


def _destination_plane(geometry: Geometry) -> list[int]:
    return [axis.inputs if geometry.dgrad else axis.outputs for axis in geometry.axes[1:]]
