"""Taking the next batch's records or cached features, and gathering elements by table."""

import numpy as np

from cudacnn.kernels.cpu import sums
from cudacnn.kernels.cpu.grid import Grid
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.simd import splat
from cudacnn.kernels.cpu.jit.values import Value
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower
from cudacnn.kernels.ops import Gather, LoadFeatures, NextBatch
from cudacnn.kernels.tensor import ceil_div

WORD = np.dtype(np.int32)


@lower.register
def _lower_next_batch(op: NextBatch, context: Context) -> list[Step]:
    sizes = [current.size for current in op.currents]
    return [_next_batch(1, op.cursor, tuple(zip(op.queues, op.currents, sizes, strict=True)))]


@kernel
def _next_batch(
    task: Value, cursor: Pointer, rows: tuple[tuple[Pointer, Pointer, Value], ...]
) -> None:
    for queue, current, size in rows:
        source, target = (queue + cursor[0] * size).viewed_as(WORD), current.viewed_as(WORD)
        sums.copy(source, target, size * current.dtype.itemsize // WORD.itemsize)
    cursor[0] += 1


@lower.register
def _lower_load_features(op: LoadFeatures, context: Context) -> list[Step]:
    size = op.y.size // op.y.shape[0]
    images, stride = Chunks.of_rows(op.y.shape[0], size), op.table.shape[1]
    return [_load_features(images.tasks, op.table, op.views, op.y, stride, op.column, size, images)]


@kernel
def _load_features(
    task: Value,
    table: Pointer,
    views: Pointer,
    y: Pointer,
    stride: Value,
    column: Value,
    size: Value,
    images: Chunks,
) -> None:
    for image in images.items(task):
        row = (views + image).field("image")[0]
        sums.copy(table + (row * stride + column), y + image * size, size)


@lower.register
def _lower_gather(op: Gather, context: Context) -> list[Step]:
    """One launch for each source, and one for the zeros, copies runs of neighbouring elements."""
    table, rows, steps = op.table.ravel().astype(np.int64), op.y.shape[0], list[Step]()
    first = -1
    for source in None, *op.sources:
        size = source.size // rows if source else 1
        places = np.flatnonzero((table >= first) & (table < first + size))
        if places.size:
            runs = _runs(places, table[places] - first if source else places)
            chunks = Chunks.of_rows(rows * len(runs), ceil_div(places.size, len(runs)) + 8)
            arguments = source, size, op.addend, op.y, table.size, runs, len(runs), chunks
            steps.append(_copy_runs(chunks.tasks, *arguments))
        first += size
    return steps


def _runs(targets: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """A row for each run: where it starts in the target and in the source, and its length."""
    starts = np.append(0, 1 + np.flatnonzero((np.diff(targets) != 1) | (np.diff(sources) != 1)))
    return np.column_stack([targets[starts], sources[starts], np.diff(starts, append=len(targets))])


@kernel
def _copy_runs(
    task: Value,
    x: Pointer | None,
    x_size: Value,
    addend: Pointer | None,
    y: Pointer,
    y_size: Value,
    runs: Pointer,
    run_count: Value,
    chunks: Chunks,
) -> None:
    for line in Grid(1, 1, run_count).lines(*chunks.bounds(task)):
        for number in loop(line.start, line.stop):
            target, source, length = (runs[3 * number + i] for i in range(3))
            target, source = line.image * y_size + target, line.image * x_size + source
            with when(length == 1):
                element = x[source] if x else 0.0
                y[target] = element + addend[target] if addend else element
            with when(length > 1):
                for i in vectors(length):
                    vector = x.load(source + i) if x else splat(0)
                    y.store(
                        target + i,
                        vector + addend.load(target + i) if addend else vector,
                        length - i,
                    )
