"""What a launch asks of each part of a GPU, with the padding that its tiles add.

It is worked out from the launch's record alone, so a profile stays usable after the plans change.
A kernel that no rule here knows is taken at its word: its bytes, and its FLOPs with no padding.
"""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from benchmarks.counts.convolutions import Convolution
from benchmarks.counts.profiles import Record
from cudacnn.kernels.cuda.conv.algorithms import DIAGONAL_BLOCK
from cudacnn.kernels.cuda.launch import Defines
from cudacnn.kernels.tensor import ceil_div

Unit = Literal["wgmma", "mma.sync", "fp32"]
GATHERING_KERNELS = ("fprop_dgrad", "wgrad")  # their threads find each pixel's window themselves
ATTENTION_PRODUCTS = {
    "attention": 2,
    "attention_query_gradient": 3,
    "attention_key_value_gradient": 4,
}
ACTIVATION_INSTRUCTIONS = {"identity": 0, "relu": 16}  # for a pack; any other counts as SiLU
# A warp's instructions outside the kernel's loop and inside it, by the kernel and its TILE_IN.
POOLED_INSTRUCTIONS = {
    ("fprop_pooled", 32): (366, 63),
    ("fprop_pooled", 64): (371, 75),
    ("gradients_pooled", 32): (330, 533),
    ("gradients_pooled", 64): (410, 737),
}


class Work(Struct, frozen=True):
    unit: Unit  # that multiplies
    bytes: float
    flops: float
    tiles: int  # each is one SM's job, so a part of a wave leaves some SMs idle
    instructions: float = 0  # of all warps; counted only for kernels that they may limit
    softmax_scores: float = 0  # that attention computes
    # The rest is for GEMMs.
    copied_bytes: float = 0  # from L2 to shared memory
    gathers: float = 0  # of one tap of one pixel
    accumulators: float = 0
    epilogue_bytes: float = 0  # that it moves besides the output
    hides_epilogue: bool = True  # whether an SM has another tile to multiply meanwhile
    reduction_levels: int = 0  # of split-K's tree


def work_of(record: Record) -> Work:
    work = Work(_unit(record.defines), record.bytes, record.flops, math.prod(record.grid))
    conv = Convolution.parse(record.conv) if record.conv and record.flops else None
    if record.kernel.startswith("attention"):
        return replace(work, softmax_scores=_scores(record))
    if record.kernel.endswith("_pooled"):
        return _pooled(work, record)
    if conv and record.kernel.endswith("_depthwise") and "BANDS" in record.defines:
        return _depthwise(work, record.defines, conv, record.grid)
    if conv and record.kernel.endswith("_block_diagonal"):
        return _block_diagonal(work, record.defines, conv)
    if record.flops and {"TILE_M", "TILE_N", "TILE_K"} <= record.defines.keys():
        is_dense = conv is not None and conv.groups == 1
        return _gemm(_implicit_gemm(work, record, conv) if is_dense else work, record)
    return work


def _unit(defines: Defines) -> Unit:
    if "CONSUMERS" in defines or defines.get("WGMMA"):
        return "wgmma"
    has_mmas = "TURING" in defines or "WARPS_M" in defines
    return "mma.sync" if has_mmas and _element_bytes(defines) == 2 else "fp32"


def _element_bytes(defines: Defines) -> int:
    return 4 if defines.get("WORKING_TYPE") == "float" else 2


def _taps(defines: Defines) -> int:
    """The filter's taps, as the kernel sees them: a first layer's may have become channels."""
    return math.prod(int(defines.get(f"AXIS_{axis}", "1").split(",")[0]) for axis in "DHW")


def _scores(record: Record) -> float:
    return record.flops / (2 * record.defines["HEAD_SIZE"] * ATTENTION_PRODUCTS[record.kernel])


def _gemm(work: Work, record: Record) -> Work:
    defines = record.defines
    m, n, is_halo = defines["TILE_M"], defines["TILE_N"], record.kernel.endswith("_halo")
    # Each step along K copies a column of one operand and a row of the other, unless they stay.
    copied = m / (_taps(defines) if is_halo else 1) + n * (not defines.get("WEIGHT_STATIONARY"))
    reduces = defines.get("SPLIT_K") and not defines.get("SEPARATE_REDUCE")
    levels = math.log(math.prod(record.grid[1:]), defines["FAN_IN"]) if reduces else 0
    return replace(
        work,
        copied_bytes=work.flops / (2 * m * n) * copied * _element_bytes(defines),
        accumulators=work.tiles * m * n,
        hides_epilogue=defines.get("BLOCKS_PER_SM", 1) > 1
        or is_halo
        or defines.get("PING_PONG", 0),
        reduction_levels=math.ceil(round(levels, 6)),
    )


def _implicit_gemm(work: Work, record: Record, conv: Convolution) -> Work:
    """What follows from the shape of a dense convolution."""
    defines, size = record.defines, _element_bytes(record.defines)
    m, n, taps = defines["TILE_M"], defines["TILE_N"], _taps(defines)
    height, width, channels = conv.destination
    pixels, is_wgrad = conv.batch * height * width, conv.direction == "wgrad"
    rows = conv.taps * conv.inputs if is_wgrad else pixels
    k = ceil_div(record.flops // (2 * rows * channels), 16) * 16
    k = defines.get("GEMM_K", k)
    if "HALO_TILES" in defines:
        rows = defines["HALO_TILES"] * m
    elif "HALO_ROWS" in defines:  # whole rows of an image make a tile, with their padding
        halos = conv.batch * ceil_div(height, defines["HALO_ROWS"])
        k, rows = (halos * defines["TILE_K"], rows) if is_wgrad else (k, halos * m)
    # A kernel may put the channels along either side of its tile.
    tiles = min(ceil_div(rows, a) * ceil_div(channels, b) for a, b in ((m, n), (n, m)))

    x = size * conv.batch * math.prod(conv.plane) * conv.inputs
    y = size * conv.batch * math.prod(conv.output_plane) * conv.outputs
    y //= 4 if defines.get("POOLS") else 1
    operands = x + y + size * conv.taps * conv.inputs * conv.outputs
    # A stride that is longer than the filter leaves some of x unread.
    unread = x * max(1 - conv.taps / math.prod(conv.stride), 0) * (conv.direction != "dgrad")
    gathers = record.kernel in GATHERING_KERNELS and taps > 1
    return replace(
        work,
        bytes=max(work.bytes - unread, y),
        flops=2 * tiles * m * n * k,
        tiles=tiles * math.prod(record.grid[1:]),
        gathers=gathers * pixels * taps / conv.phases * ceil_div(channels, n),
        epilogue_bytes=max(work.bytes - operands, 0) * (conv.direction == "dgrad"),
    )


def depthwise_step(defines: Defines, conv: Convolution) -> tuple[float, float]:
    """A warp's FMAs and other instructions in a step of depthwise.cuh, as its SASS has them."""
    tile_w, (stride_h, stride_w) = defines["TILE_W"], conv.stride
    if conv.direction == "dgrad":
        source_rows, columns, finished_rows = 1, (tile_w + conv.kernel[1]) // stride_w, stride_h
    else:
        source_rows, columns, finished_rows = stride_h, (tile_w - 1) * stride_w + conv.kernel[1], 1
    fmas = tile_w * conv.taps / (stride_w if conv.direction == "dgrad" else 1)
    reading = 17 + source_rows * (columns + 6 * ceil_div(columns, 8))
    if conv.direction == "wgrad":  # it reads a row of dy too, and moves its window
        return fmas, reading + 20 + tile_w * (defines["TILE_H"] + defines["HAS_BIAS"])
    function = ACTIVATION_INSTRUCTIONS.get(defines["FUNCTION"], 48)
    if "ACTIVATES_X" in defines:  # both gradients at once
        return 2 * fmas, reading + finished_rows * (50 + 2 * function)
    loads = sum(defines[f"HAS_{name}"] for name in ("ADDEND", "ACTIVATED"))
    function = function + 40 if function and conv.direction == "dgrad" else function
    epilogue = 24 + 8 * defines["HAS_BIAS"] + 20 * loads + 26 * defines["SUMS"] + function
    return fmas, reading + finished_rows * epilogue


def _depthwise(work: Work, defines: Defines, conv: Convolution, grid: Sequence[int]) -> Work:
    """Each band takes the steps that fill its window too. Below the image they have no FMAs."""
    fmas, others = depthwise_step(defines, conv)
    extra = ceil_div(conv.kernel[0], conv.stride[0]) - 1
    inside = conv.output_plane[0] + extra * (defines["BANDS"] - 1)
    strips = grid[0] * defines["BAND_TILES"] * defines["THREADS"] / 32  # of a warp, in a band
    steps = strips * (inside + extra / 2)
    starts = 150 * strips * defines["BANDS"] + 6 * conv.taps * work.tiles * defines["THREADS"] / 32
    instructions = strips * inside * fmas + steps * others + starts
    return replace(work, unit="fp32", flops=64 * strips * inside * fmas, instructions=instructions)


def _pooled(work: Work, record: Record) -> Work:
    """See conv/pooled. Its pooling is bound by instructions, which are counted from its SASS."""
    defines, warps = record.defines, record.block[0] / 32
    once, in_loop = POOLED_INSTRUCTIONS[record.kernel, defines["TILE_IN"]]
    if record.kernel == "fprop_pooled":  # each of a block's 16 windows computes its own 9 pixels
        flops = 2 * work.tiles * 16 * 9 * defines["TILE_IN"] * 128
        return replace(work, flops=flops, instructions=work.tiles * warps * (once + 9 * in_loop))
    steps = record.flops / (4 * defines["IN_C"] * defines["OUT_C"]) / 64  # of 64 pixels
    return replace(work, instructions=warps * (work.tiles * once + steps * in_loop))


def _block_diagonal(work: Work, defines: Defines, conv: Convolution) -> Work:
    """See block_diagonal.cuh. It multiplies the zeros between the groups too."""
    height, width, channels = conv.destination
    products = conv.batch * height * width * conv.taps / conv.phases
    flops = 2 * products * ceil_div(channels, DIAGONAL_BLOCK) * DIAGONAL_BLOCK**2
    skips_half = conv.direction != "wgrad" and defines["GROUP_SIZE"] <= 4
    return replace(work, flops=flops / (1 + skips_half))
