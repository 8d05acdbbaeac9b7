"""Layer norm over each pixel's channels, and its gradient."""

import numpy as np

from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.ops import LayerNorm, LayerNormGradient


def _standardized(op: LayerNorm | LayerNormGradient, memory: Memory) -> tuple[np.ndarray, ...]:
    """Returns pixels x channels, and each pixel's 1 / standard deviation."""
    x = memory[op.x].reshape(-1, op.x.channels)
    z = x - x.mean(1, keepdims=True)
    inverse_std = 1 / np.sqrt(np.einsum("pc,pc->p", z, z)[:, None] / op.x.channels + op.epsilon)
    z *= inverse_std
    return z, inverse_std


@run.register
def _layer_norm(op: LayerNorm, memory: Memory) -> None:
    y, _ = _standardized(op, memory)
    if op.gamma:
        y *= memory[op.gamma].ravel()
    if op.beta:
        y += memory[op.beta].ravel()
    memory[op.y] = y


@run.register
def _layer_norm_gradient(op: LayerNormGradient, memory: Memory) -> None:
    z, inverse_std = _standardized(op, memory)
    dy = memory[op.dy].reshape(z.shape)
    if op.d_gamma:
        memory[op.d_gamma] = np.einsum("pc,pc->c", dy, z)
    if op.d_beta:
        memory[op.d_beta] = dy.sum(0)
    if op.dx:
        dz = dy * memory[op.gamma].ravel() if op.gamma else dy
        projection = np.einsum("pc,pc->p", dz, z)[:, None] / op.x.channels
        memory[op.dx] = (dz - dz.mean(1, keepdims=True) - z * projection) * inverse_std
