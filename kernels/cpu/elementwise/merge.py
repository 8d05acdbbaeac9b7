"""Combining two tensors element by element."""

from cudacnn.kernels.cpu.jit.kernel import kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.values import Value, where
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower
from cudacnn.kernels.ops import Merge, MergeGradient, MergeMode


def _first_wins(a: Value, b: Value, mode: MergeMode) -> Value:
    return a.is_nan() | (a >= b if mode == "max" else a <= b)


@lower.register
def _lower_merge(op: Merge, context: Context) -> list[Step]:
    chunks, weights = Chunks.of_elements(op.y.size), tuple(map(float, op.weights))
    return [_merge(chunks.tasks, op.a, op.b, op.y, weights, chunks, mode=op.mode)]


@kernel
def _merge(
    task: Value,
    a: Pointer,
    b: Pointer | None,
    y: Pointer,
    weights: tuple[Value, Value],
    chunks: Chunks,
    *,
    mode: MergeMode,
) -> None:
    for index in chunks.vectors(task):
        first = a.load(index)
        if not b:
            result = weights[0] * first
        elif mode == "sum":
            result = weights[0] * first + weights[1] * b.load(index)
        elif mode == "product":
            result = first * b.load(index)
        else:
            result = where(_first_wins(first, b.load(index), mode), first, b.load(index))
        y.store(index, result, chunks.total - index)


@lower.register
def _lower_gradient(op: MergeGradient, context: Context) -> list[Step]:
    chunks = Chunks.of_elements(op.dy.size)
    return [_gradient(chunks.tasks, op.a, op.b, op.dy, (op.da, op.db), chunks, mode=op.mode)]


@kernel
def _gradient(
    task: Value,
    a: Pointer,
    b: Pointer,
    dy: Pointer,
    outputs: tuple[Pointer | None, Pointer | None],
    chunks: Chunks,
    *,
    mode: MergeMode,
) -> None:
    for index in chunks.vectors(task):
        factors = b.load(index), a.load(index)
        if mode != "product":
            first = where(_first_wins(a.load(index), b.load(index), mode), 1.0, 0)
            factors = first, 1 - first
        for output, factor in zip(outputs, factors, strict=True):
            if output:
                output.store(index, dy.load(index) * factor, chunks.total - index)
