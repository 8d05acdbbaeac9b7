"""Launches layer norm and its gradient."""

import numpy as np

from cudacnn.kernels.cuda.common.packs import PACK, THREADS, element_types
from cudacnn.kernels.cuda.common.partials import finish_sums
from cudacnn.kernels.cuda.launch import Call, Defines, GpuTarget, Launch, calls
from cudacnn.kernels.ops import LayerNorm, LayerNormGradient
from cudacnn.kernels.tensor import Real, Tensor, ceil_div

# The gradient holds five values for each of a thread's channels: 120 registers with three packs.
PACKS_PER_THREAD = 3
FORWARD_BLOCKS, GRADIENT_BLOCKS = 2, 1  # that fit on an SM; a grid is one wave


@calls.register
def _layer_norm(op: LayerNorm, target: GpuTarget) -> list[Call]:
    tensors = {"x": op.x, "gamma": op.gamma, "beta": op.beta, "y": op.y}
    return [_launch("layer_norm", op, _blocks(op.x, FORWARD_BLOCKS, target), tensors, target)]


@calls.register
def _layer_norm_gradient(op: LayerNormGradient, target: GpuTarget) -> list[Call]:
    blocks, partials = _blocks(op.x, GRADIENT_BLOCKS, target), None
    if op.d_gamma or op.d_beta:
        partials = Tensor(f"{op.dy.name}.partials", (blocks, 2, op.x.channels), Real.FULL)
    tensors = {"x": op.x, "gamma": op.gamma, "dy": op.dy, "addend": op.addend}
    tensors |= {"dx": op.dx, "partials": partials}
    launch = _launch("layer_norm_gradient", op, blocks, tensors, target)
    if not partials:
        return [launch]
    return [launch, *finish_sums(partials, op.d_beta, op.d_gamma)]


def _row_threads(x: Tensor) -> int:
    needed = ceil_div(x.channels, PACK * PACKS_PER_THREAD)
    return THREADS if needed > 32 else 1 << (needed - 1).bit_length()


def _blocks(x: Tensor, per_sm: int, target: GpuTarget) -> int:
    needed = ceil_div(x.size // x.channels * _row_threads(x), THREADS)
    return min(needed, per_sm * target.multiprocessors)


def _launch(
    kernel: str,
    op: LayerNorm | LayerNormGradient,
    blocks: int,
    tensors: dict[str, Tensor | None],
    target: GpuTarget,
) -> Launch:
    channels, row_threads = op.x.channels, _row_threads(op.x)
    defines: Defines = {
        **element_types(target, **tensors),
        "THREAD_PACKS": ceil_div(channels, PACK * row_threads),
        "EVEN": channels % (PACK * row_threads) == 0,
        "WIDE": row_threads == THREADS,
        "THREADS": THREADS,
    }
    sizes = map(np.int32, (op.x.size // channels, channels, row_threads))
    arguments = (*tensors.values(), *sizes, np.float32(op.epsilon))
    return Launch(f"norm/{kernel}.cu", kernel, defines, (blocks,), (THREADS,), arguments)
