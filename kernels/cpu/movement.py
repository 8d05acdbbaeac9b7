"""Taking the next batch's records, and gathering elements by table."""

import numpy as np

from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.ops import Gather, NextBatch


@run.register
def _next_batch(op: NextBatch, memory: Memory) -> None:
    for queue, current in zip(op.queues, op.currents, strict=True):
        memory[current] = memory[queue][memory[op.cursor]]
    memory[op.cursor] += 1


@run.register
def _gather(op: Gather, memory: Memory) -> None:
    count, table = op.y.shape[0], op.table.ravel()
    rows = [memory[source].reshape(count, -1) for source in op.sources]
    if table.min() < 0:
        rows.append(np.zeros((count, 1), memory.real))  # what index -1 finds
    y = (np.hstack(rows) if len(rows) > 1 else rows[0]).take(table, axis=1)
    memory[op.y] = y + memory[op.addend].reshape(count, -1) if op.addend else y
