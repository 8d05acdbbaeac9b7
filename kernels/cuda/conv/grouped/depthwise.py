"""Launches depthwise convolutions; see depthwise.cuh."""

from dataclasses import dataclass

import numpy as np

from cudacnn.kernels.cuda.common.divisor import divisor
from cudacnn.kernels.cuda.common.packs import PACK
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.problem import ConvProblem, WgradProblem, blocks_along_rows
from cudacnn.kernels.cuda.launch import Call, Define, GpuTarget, Launch, ceil_div
from cudacnn.kernels.ops import multiply_flops
from cudacnn.kernels.tensor import Tensor

THREADS = 128
LINE_PACKS = 8  # a 128-byte cache line of one pixel
MAX_TILE_W, MAX_STRIDED_TILE_W = 7, 4  # what the registers hold, with the source pixels in flight
MIN_SEGMENTS_PER_SPLIT = 8  # with fewer, the partial gradients are more traffic than the images
# depthwise.cuh's Segments
SEGMENTS = np.dtype([("divisors", "u8", 2), ("count", "i4")], align=True)


@dataclass(frozen=True)
class Tiling:
    channels: int
    height: int
    width: int
    tile_w: int
    segments: int
    block_packs: int
    channel_blocks: int
    blocks_per_sm: int

    @classmethod
    def of(cls, geometry: Geometry, target: GpuTarget) -> "Tiling":
        height, width = (a.inputs if geometry.dgrad else a.outputs for a in geometry.axes[1:])
        stride = geometry.axes[2].stride
        limit = MAX_TILE_W if stride == 1 else MAX_STRIDED_TILE_W
        multiple = stride if geometry.dgrad else 1
        tile_w = ceil_div(width, multiple * ceil_div(width, limit)) * multiple
        segments = geometry.batch * height * ceil_div(width, tile_w)

        # From half a cache line to a whole one, whichever leaves fewest threads without channels.
        packs = geometry.in_channels // PACK
        widths = range(min(packs, LINE_PACKS // 2), LINE_PACKS + 1)
        block_packs = min(widths, key=lambda n: (-packs % n, -n))

        # Three blocks leave a thread 168 registers, which fp32 and the widest filters exceed.
        blocks_per_sm = 2 if target.tier == "plain" or geometry.axes[2].size > 5 else 3
        channel_blocks = ceil_div(packs, block_packs)
        sizes = geometry.in_channels, height, width
        return cls(*sizes, tile_w, segments, block_packs, channel_blocks, blocks_per_sm)

    def argument(self) -> np.ndarray:
        divisors = divisor(self.height), divisor(ceil_div(self.width, self.tile_w))
        return np.array([(divisors, self.segments)], SEGMENTS)

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        return {
            "WORKING_TYPE": target.type_name(None),
            "CHANNELS": self.channels,
            "TILE_W": self.tile_w,
            "EVEN_W": self.width % self.tile_w == 0,
            "BLOCK_PACKS": self.block_packs,
            "THREADS": THREADS,
            "BLOCKS_PER_SM": self.blocks_per_sm,
        }


def fprop_dgrad(problem: ConvProblem, target: GpuTarget) -> tuple[Launch, Tensor | None]:
    tiling = Tiling.of(problem.geometry, target)
    tiles = ceil_div(tiling.segments, THREADS // tiling.block_packs)
    blocks = blocks_along_rows(tiles, tiling.channel_blocks, tiling.blocks_per_sm, target)
    moments = problem.partial_sums(blocks)
    operands = problem.source, problem.weights, problem.geometry.shape()
    launch = Launch(
        "conv/grouped/fprop_dgrad_depthwise.cu",
        "fprop_dgrad_depthwise",
        problem.defines(target) | tiling.defines(target),
        (tiling.channel_blocks, blocks),
        (THREADS,),
        (*operands, *problem.epilogue.arguments, problem.epilogue.step, moments, tiling.argument()),
        flops=problem.flops,
    )
    return launch, moments


def wgrad(problem: WgradProblem, target: GpuTarget) -> list[Call]:
    op, geometry = problem.op, problem.geometry
    tiling = Tiling.of(geometry, target)
    split_threads = tiling.channel_blocks * tiling.block_packs * geometry.axes[1].size
    wave = tiling.blocks_per_sm * target.multiprocessors * THREADS
    splits = max(min(wave // split_threads, tiling.segments // MIN_SEGMENTS_PER_SPLIT), 1)
    workspace = problem.workspace(splits)
    launch = Launch(
        "conv/grouped/wgrad_depthwise.cu",
        "wgrad_depthwise",
        geometry.defines() | tiling.defines(target) | {"HAS_BIAS": op.d_bias is not None},
        (ceil_div(splits * split_threads, THREADS),),
        (THREADS,),
        (op.x, op.dy, geometry.shape(), workspace, np.int32(splits), tiling.argument()),
        flops=multiply_flops(op),
    )
    return [launch, problem.reduce(workspace)]
