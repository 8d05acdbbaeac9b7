"""Weights that a connection table masks, or that a learned softmax rescales."""

import numpy as np

from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.ops import MixWeights, MixWeightsGradient


def _factors(connected: np.ndarray, mix: np.ndarray | None) -> np.ndarray:
    if mix is None:
        return connected
    logits = np.where(connected, mix, -np.inf)
    exponentials = np.exp(logits - logits.max(0))
    return exponentials / exponentials.sum(0) * connected.sum(0, dtype=mix.dtype)


@run.register
def _mix(op: MixWeights, memory: Memory) -> None:
    memory[op.mixed] = memory[op.weights] * _factors(memory[op.connected], memory.get(op.mix))


@run.register
def _mix_gradient(op: MixWeightsGradient, memory: Memory) -> None:
    connected, d_mixed = memory[op.connected], memory[op.d_mixed]
    factors = _factors(connected, memory.get(op.mix))
    memory[op.d_weights] = d_mixed * factors
    weighted = factors * (d_mixed * memory[op.weights]).sum((0, 1))
    memory[op.d_mix] = weighted - factors * weighted.sum(0) / connected.sum(0)
