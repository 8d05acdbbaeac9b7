"""Launches local response normalisation."""

from cudacnn.kernels.backend import TooLarge
from cudacnn.kernels.cuda.common.packs import PACK, THREADS, element_types
from cudacnn.kernels.cuda.launch import Call, Defines, GpuTarget, Launch, calls, stored_size
from cudacnn.kernels.ops import ResponseNorm, ResponseNormGradient
from cudacnn.kernels.tensor import Tensor, ceil_div

MAX_THREADS = 512


@calls.register
def _response_norm(op: ResponseNorm, target: GpuTarget) -> list[Call]:
    return [_launch("response_norm", op, op.y, None, target)]


@calls.register
def _response_norm_gradient(op: ResponseNormGradient, target: GpuTarget) -> list[Call]:
    return [_launch("response_norm_gradient", op, op.dy, op.dx, target)]


def _launch(
    kernel: str,
    op: ResponseNorm | ResponseNormGradient,
    y: Tensor,
    dx: Tensor | None,
    target: GpuTarget,
) -> Launch:
    response, channels, packs = op.response, y.channels, stored_size(y) // PACK
    before, after = (min(side // 2, channels - 1) for side in (response.size - 1, response.size))
    halo = ceil_div(after, PACK) * (2 if dx else 1)  # the gradient nests two window sums
    threads = THREADS if 4 * halo <= THREADS else MAX_THREADS
    if 2 * halo >= threads:
        raise TooLarge(f"{y.name}: a window of {response.size} channels is too wide for the GPU.")
    defines: Defines = {
        **element_types(target, x=op.x, y=y, dx=dx),
        "TOTAL_PACKS": packs,
        "CHANNELS": channels,
        "BEFORE": before,
        "AFTER": after,
        "HALO": halo,
        "THREADS": threads,
        "OFFSET": float(response.k),
        "ALPHA_OVER_SIZE": response.alpha / response.size,
        "BETA": float(response.beta),
    }
    grid, tensors = (ceil_div(packs, threads - 2 * halo),), (op.x, y, dx) if dx else (op.x, y)
    return Launch("norm/response_norm.cu", kernel, defines, grid, (threads,), tensors)
