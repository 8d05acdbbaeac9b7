"""Local response normalisation, in NumPy."""

import numpy as np

from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.ops import Response, ResponseNorm, ResponseNormGradient


def _neighbours(channels: int, response: Response, dtype: np.dtype) -> np.ndarray:
    """[j, c] is alpha / size where channel j is in the window of channel c."""
    offsets = np.subtract.outer(np.arange(channels), np.arange(channels))
    inside = (offsets >= -((response.size - 1) // 2)) & (offsets <= response.size // 2)
    return inside * dtype.type(response.alpha / response.size)


@run.register
def _response_norm(op: ResponseNorm, memory: Memory) -> None:
    x = memory[op.x].reshape(-1, op.x.channels)
    energy = op.response.k + (x * x) @ _neighbours(op.x.channels, op.response, x.dtype)
    memory[op.y] = x * energy**-op.response.beta


@run.register
def _response_norm_gradient(op: ResponseNormGradient, memory: Memory) -> None:
    x, dy = (memory[tensor].reshape(-1, op.x.channels) for tensor in (op.x, op.dy))
    neighbours = _neighbours(op.x.channels, op.response, x.dtype)
    energy = op.response.k + (x * x) @ neighbours
    direct = dy * energy**-op.response.beta
    memory[op.dx] = direct - 2 * op.response.beta * x * ((direct * x / energy) @ neighbours.T)
