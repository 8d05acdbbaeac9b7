"""Plans the thread mapping of columns.cuh."""

import math
from dataclasses import dataclass

from cudacnn.kernels.cuda.common.packs import PACK, THREADS
from cudacnn.kernels.cuda.launch import Argument, Defines, GpuTarget, Launch, ceil_div
from cudacnn.kernels.tensor import Real, Tensor

MOST_LANES = 16  # two cache lines of a row; wider blocks would only write more partial sums
BYTES_IN_FLIGHT = 64  # for each thread and tensor

# Blocks for each multiprocessor. Each block of a summing kernel costs a row of partial sums.
SUMMING_BLOCKS, STREAMING_BLOCKS = 4, 12


@dataclass(frozen=True)
class Columns:
    """A sweep over the pixels of `tensor`, by a grid of `strips` x `parts` blocks."""

    tensor: Tensor
    defines: Defines
    strips: int
    parts: int

    def partials(self) -> Tensor:
        shape = (self.parts, 2, self.tensor.channels)
        return Tensor(f"{self.tensor.name}.partials", shape, Real.FULL)

    def launch(self, file: str, kernel: str, defines: Defines, *arguments: Argument) -> Launch:
        grid = (self.strips, self.parts)
        return Launch(file, kernel, {**self.defines, **defines}, grid, (THREADS,), arguments)


def columns(
    tensor: Tensor, target: GpuTarget, *, sums: bool, loads: int = 1, split: int = 1
) -> Columns:
    """A pixel takes `loads` packs from each input, and is shared by `split` threads."""
    rows, packs = tensor.size // tensor.channels, ceil_div(tensor.channels, PACK)
    strips = ceil_div(packs, min(MOST_LANES, THREADS // split))
    lanes = ceil_div(packs, strips)
    block_rows = THREADS // (lanes * split)
    blocks = target.multiprocessors * (SUMMING_BLOCKS if sums else STREAMING_BLOCKS)
    # A small tensor is better spread over more blocks than over more registers.
    spare = rows * strips // (block_rows * target.multiprocessors * 2)
    unroll = max(1, min(BYTES_IN_FLIGHT // (loads * PACK * target.storage(tensor).itemsize), spare))
    tiles = ceil_div(rows, block_rows * unroll)
    parts = ceil_div(tiles, ceil_div(tiles, max(1, blocks // strips)))  # of equal length
    defines = {
        "ROWS": rows,
        "PIXELS": math.prod(tensor.shape[1:-1]),
        "CHANNELS": tensor.channels,
        "THREADS": THREADS,
        "LANES": lanes,
        "SPLIT": split,
        "UNROLL": unroll,
    }
    return Columns(tensor, defines, strips, parts)
