"""Launches the copy of a batch's records."""

from cudacnn.kernels.cuda.common.packs import listed, padded_with_none
from cudacnn.kernels.cuda.launch import Call, GpuTarget, Launch, calls, ceil_div
from cudacnn.kernels.ops import NextBatch

QUEUES = 4  # the most that one launch takes
MAX_THREADS = 1024


@calls.register
def _next_batch(op: NextBatch, target: GpuTarget) -> list[Call]:
    launches: list[Call] = []
    for first in range(0, len(op.queues), QUEUES):
        queues, currents = op.queues[first : first + QUEUES], op.currents[first : first + QUEUES]
        words = [target.bytes(current) // 4 for current in currents]
        threads = min(MAX_THREADS, 32 * ceil_div(sum(words), 32))
        defines: dict[str, int | str] = {
            "LENGTHS": listed(*words),
            "WORDS": sum(words),
            "THREADS": threads,
            "ADVANCES": int(first + QUEUES >= len(op.queues)),
        }
        arguments = (
            op.cursor,
            *padded_with_none(queues, QUEUES),
            *padded_with_none(currents, QUEUES),
        )
        launches.append(
            Launch("input/next_batch.cu", "next_batch", defines, (1,), (threads,), arguments)
        )
    return launches
