"""Broadcasting and reduction."""

import numpy as np

from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.ops import Broadcast, Reduce


@run.register
def _broadcast(op: Broadcast, memory: Memory) -> None:
    x = op.scale * memory[op.x]
    y = x * memory[op.factor] if op.factor else np.broadcast_to(x, op.y.shape)
    memory[op.y] = y + memory[op.addend] if op.addend else y


@run.register
def _reduce(op: Reduce, memory: Memory) -> None:
    kept = [axis for axis, length in enumerate(op.y.shape) if length > 1]
    operands = [item for t in (op.x, op.factor) if t for item in (memory[t], range(5))]
    memory[op.y] = op.scale * np.einsum(*operands, kept)
