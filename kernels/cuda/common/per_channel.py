"""Plans the grid of the kernels that use per_channel.cuh's thread mapping."""

import math

import numpy as np
from msgspec import Struct

from cudacnn.kernels.cuda.common.packs import PACK, THREADS
from cudacnn.kernels.cuda.launch import Argument, Defines, GpuTarget, Launch
from cudacnn.kernels.tensor import Real, Tensor, ceil_div

MAX_BLOCK_PACKS = 16  # two cache lines of a row; wider blocks would only write more partial sums
MIN_BLOCK_PACKS = 4  # 64 bytes of a row, which DRAM delivers at once
BYTES_IN_FLIGHT = 64  # for each thread, which at four blocks is 64 KB for each SM
MAX_BLOCKS_PER_SM = 4

# A reducing kernel gets fewer blocks, since each one writes a row of partial sums.
REDUCING_BLOCKS_PER_SM, STREAMING_BLOCKS_PER_SM = 4, 12
STREAMING_WAVES = 4  # of a per-image grid; with fewer, the last is a long tail


class PerChannelGrid(Struct, frozen=True):
    """One pass over the pixels of `tensor`. x is along the channels, and y the rows."""

    tensor: Tensor
    defines: Defines
    grid: tuple[int, ...]
    block: tuple[int, int]
    tiles: int

    def partials(self) -> Tensor:
        """A buffer for the two sums that each block leaves for each of its channels."""
        shape = (self.grid[1], 2, self.tensor.channels)
        return Tensor(f"{self.tensor.name}.partials", shape, Real.FULL)

    def launch(self, file: str, kernel: str, defines: Defines, *arguments: Argument) -> Launch:
        images, *extent, channels = self.tensor.shape
        pixels = math.prod(extent)
        sizes = images * pixels, PACK * ceil_div(channels, PACK), self.tiles, pixels
        arguments = (*map(np.int32, sizes), *arguments)
        return Launch(file, kernel, {**self.defines, **defines}, self.grid, self.block, arguments)


def per_channel_grid(
    tensor: Tensor,
    target: GpuTarget,
    *,
    reduces: bool,
    loads: int = 1,
    threads_per_pack: int = 1,
    blocks_per_sm: int = MAX_BLOCKS_PER_SM,
    narrow: bool = False,
) -> PerChannelGrid:
    """`loads` is how many packs the kernel reads for one pack of `tensor`.

    `blocks_per_sm` is how many fit on an SM, given the registers that the kernel needs. `narrow`
    blocks suit a kernel that starts with some work for each of its channels.
    """
    rows, packs = tensor.size // tensor.channels, ceil_div(tensor.channels, PACK)
    # Summing needs 16 threads for each pack. Other passes take whole rows of up to twice as many.
    limit = MAX_BLOCK_PACKS if reduces or packs > 2 * MAX_BLOCK_PACKS else packs
    limit = MIN_BLOCK_PACKS if narrow else limit
    block_packs = _block_packs(packs, min(limit, THREADS // threads_per_pack))
    channel_blocks = ceil_div(packs, block_packs)
    if threads_per_pack > 1:  # they exchange by shuffles, which need whole warps
        block_packs = 1 << (block_packs - 1).bit_length()
    block_rows = THREADS // (block_packs * threads_per_pack)

    unroll = _unroll(tensor, loads, target)
    if rows * channel_blocks < unroll * block_rows * target.multiprocessors:
        unroll = 1  # a small tensor needs the blocks more

    tiles = ceil_div(rows, block_rows * unroll)
    waves = (REDUCING_BLOCKS_PER_SM if reduces else STREAMING_BLOCKS_PER_SM) // blocks_per_sm
    max_row_blocks = max(1, target.multiprocessors * blocks_per_sm * waves // channel_blocks)
    defines = _defines(tensor, blocks_per_sm, unroll, threads_per_pack)
    grid = channel_blocks, ceil_div(tiles, ceil_div(tiles, max_row_blocks))
    return PerChannelGrid(
        tensor, defines, grid, (block_packs * threads_per_pack, block_rows), tiles
    )


def per_image_grid(
    tensor: Tensor, target: GpuTarget, *, reduces: bool, loads: int, blocks_per_sm: int
) -> PerChannelGrid:
    """A grid with per_channel.cuh's mapping within each image, and the images along z.

    A block's constants and sums cost as much as several of a thread's pixels. So a kernel that
    `reduces` runs in one wave, and its blocks take all of an image's pixels and share out the
    channels. The blocks of any other take as many channels as they can, and share out the pixels.
    """
    images, *extent, channels = tensor.shape
    pixels, packs = math.prod(extent), ceil_div(channels, PACK)
    unroll, waves = _unroll(tensor, loads, target), 1 if reduces else STREAMING_WAVES
    per_image = max(waves * blocks_per_sm * target.multiprocessors // images, 1)
    share = max(ceil_div(packs, per_image), MIN_BLOCK_PACKS) if reduces else packs
    block_packs = _block_packs(packs, min(share, THREADS // 2))
    channel_blocks, block_rows = ceil_div(packs, block_packs), min(THREADS // block_packs, pixels)
    tiles = ceil_div(pixels, block_rows * unroll)
    row_blocks = min(max(per_image // channel_blocks, 1), ceil_div(pixels, 4 * block_rows))
    grid = channel_blocks, 1 if reduces else row_blocks, images
    image = tensor.with_shape((1, *extent, channels))
    defines = _defines(tensor, blocks_per_sm, unroll)
    return PerChannelGrid(image, defines, grid, (block_packs, block_rows), tiles)


def _block_packs(packs: int, limit: int) -> int:
    """Divides a row evenly among blocks, but never within a 32-byte sector, which is two packs."""
    blocks = ceil_div(packs, limit)
    return packs if blocks == 1 else 2 * ceil_div(packs, 2 * blocks)


def _unroll(tensor: Tensor, loads: int, target: GpuTarget) -> int:
    return ceil_div(BYTES_IN_FLIGHT, loads * PACK * target.itemsize(tensor))


def _defines(tensor: Tensor, blocks_per_sm: int, unroll: int, threads_per_pack: int = 1) -> Defines:
    return {
        "LAST_PACK_CHANNELS": (tensor.channels - 1) % PACK + 1,
        "THREADS": THREADS,
        "BLOCKS_PER_SM": blocks_per_sm,
        "THREADS_PER_PACK": threads_per_pack,
        "UNROLL": unroll,
    }
