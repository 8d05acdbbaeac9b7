"""Launches the second stage of a per-channel reduction; see partials.cuh."""

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.packs import PACK
from cudacnn.kernels.cuda.launch import Argument, Call, Defines, Launch
from cudacnn.kernels.tensor import Real, Tensor, ceil_div

THREADS = 512
# A block takes 288 partials for each trip to L2, and a launch costs about as much as six trips. So
# past this many, an extra launch with more blocks reduces them first.
MAX_PARTIALS = 2048
PARTIALS_PER_BLOCK = 256  # in that extra launch


def finish_sums(partials: Tensor, sums: Tensor | None, dots: Tensor | None) -> list[Call]:
    """Writes the totals of the two sums of each channel."""
    return finish_reduction("common/partials.cu", "finish_sums", {}, partials, sums, dots, None)


def finish_reduction(
    file: str, kernel: str, defines: Defines, partials: Tensor, *arguments: Argument
) -> list[Call]:
    """Launches kernel(partials, their count, *arguments), which calls `reduce_partials` itself."""
    count, _, channels = partials.shape
    if count <= MAX_PARTIALS:
        return [finish_in_one_launch(file, kernel, defines, partials, *arguments)]
    blocks = ceil_div(count, PARTIALS_PER_BLOCK)
    reduced = Tensor(f"{partials.name}.reduced", (blocks, 2, channels), Real.FULL)
    first = finish_in_one_launch(
        "common/partials.cu", "finish_sums", {}, partials, None, None, reduced
    )
    first = replace(first, grid=(*first.grid, blocks))
    return [first, *finish_reduction(file, kernel, defines, reduced, *arguments)]


def finish_in_one_launch(
    file: str, kernel: str, defines: Defines, partials: Tensor, *arguments: Argument
) -> Launch:
    """Like `finish_reduction`, with no extra launch however many partials there are."""
    grid, inputs = (ceil_div(partials.channels, PACK),), (partials, np.int32(partials.shape[0]))
    defines = {"THREADS": THREADS, **defines}
    return Launch(file, kernel, defines, grid, (THREADS,), (*inputs, *arguments))
