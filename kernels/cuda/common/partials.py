"""Launches the kernels that finish a sum over pixels; see partials.cuh."""

from cudacnn.kernels.cuda.common.packs import PACK
from cudacnn.kernels.cuda.launch import Argument, Call, Defines, Launch, ceil_div
from cudacnn.kernels.tensor import Real, Tensor

THREADS = 512
MOST_PARTS = 1536  # more than one wave of a convolution leaves; past it, a block a pack is too few
PARTS_A_SLICE = 256


def finish(
    file: str, kernel: str, defines: Defines, partials: Tensor, *arguments: Argument
) -> list[Call]:
    """Runs kernel(partials, *arguments)."""
    parts, _, channels = partials.shape
    packs = ceil_div(channels, PACK)
    shape = {"PARTS": parts, "CHANNELS": channels, "THREADS": THREADS, "SLICES": 1}
    if parts <= MOST_PARTS:
        grid = (packs,)
        return [
            Launch(file, kernel, {**shape, **defines}, grid, (THREADS,), (partials, *arguments))
        ]
    shape["SLICES"] = slices = ceil_div(parts, PARTS_A_SLICE)
    folded = Tensor(f"{partials.name}.folded", (slices, 2, channels), Real.FULL)
    fold = Launch(
        "common/partials.cu",
        "fold_partials",
        shape,
        (packs, slices),
        (THREADS,),
        (partials, folded),
    )
    return [fold, *finish(file, kernel, defines, folded, *arguments)]
