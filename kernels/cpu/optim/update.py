"""The optimisers' update, and the other sweeps over all parameters."""

from collections.abc import Sequence

import numpy as np

from cudacnn.kernels import ops
from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.control import loop, when
from cudacnn.kernels.cpu.jit.kernel import kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.values import Value, Variable, constant, lanes, real, where
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, lower, workspace
from cudacnn.kernels.cpu.sums import sum_of_row
from cudacnn.kernels.tensor import Tensor


def step_is_taken(loss_scale: Pointer | None) -> Value:
    """Dynamic loss scaling skips a step whose gradients overflowed."""
    return loss_scale.field("bad_steps")[0] == 0 if loss_scale else constant(True)


@lower.register
def _lower_update(op: ops.Update, context: Context) -> list[Step]:
    steps: list[Step] = []
    arenas = op.gradients, op.values, op.working, op.momentum, op.second_moment, op.average
    for index, rule in enumerate(op.rules):
        if rule.kind != "none" or op.average:
            chunks = Chunks.of_elements(op.values.parts[index].size)
            parts = (arena.parts[index] if arena else None for arena in arenas)
            numbers = rule.group, float(rule.decay), float(rule.beta2), 1.0 - rule.beta2
            records = op.rates, op.step, op.loss_scale
            steps.append(_update(chunks.tasks, *parts, *records, *numbers, chunks, kind=rule.kind))
    return steps


@kernel
def _update(
    task: Value,
    gradients: Pointer,
    values: Pointer,
    working: Pointer | None,
    firsts: Pointer,
    seconds: Pointer,
    averages: Pointer | None,
    rates: Pointer,
    step: Pointer,
    loss_scale: Pointer | None,
    group: Value,
    decay: Value,
    beta2: Value,
    beta2_complement: Value,
    chunks: Chunks,
    *,
    kind: str,
) -> None:
    names = "rate", "momentum", "bias_correction1", "bias_correction2"
    rate, momentum, correction1, correction2 = ((rates + group).field(name)[0] for name in names)
    new_share = 1 - step.field("average")[0]
    start, stop = chunks.bounds(task)
    for index in loop(start, where(step_is_taken(loss_scale), stop, start), lanes()):
        value, direction, count = values.load(index), gradients.load(index), chunks.total - index
        if kind in ("sgd", "nesterov"):
            gradient = direction + decay * value
            firsts.store(index, first := momentum * firsts.load(index) + gradient, count)
            direction = gradient + momentum * first if kind == "nesterov" else first
        elif kind == "adamw":
            first = momentum * firsts.load(index) + (1 - momentum) * direction
            second = beta2 * seconds.load(index) + beta2_complement * direction * direction
            firsts.store(index, first, count)
            seconds.store(index, second, count)
            direction = first * correction1 / (maths.sqrt(second * correction2) + ops.ADAM_EPSILON)
        if kind in ("descend", "adamw"):
            value *= 1 - rate * decay
        if kind != "none":
            values.store(index, value := value - rate * direction, count)
            if working:
                working.store(index, value, count)
        if averages:
            average = averages.load(index)
            averages.store(index, average + new_share * (value - average), count)


@lower.register
def _lower_accumulate(op: ops.Accumulate, context: Context) -> list[Step]:
    return [
        _accumulate((chunks := Chunks.of_elements(total.size)).tasks, part, total, op.step, chunks)
        for part, total in zip(op.gradients.parts, op.totals.parts, strict=True)
    ]


@kernel
def _accumulate(
    task: Value, gradients: Pointer, totals: Pointer, step: Pointer, chunks: Chunks
) -> None:
    restarts = step.field("keep")[0] == 0
    for index in chunks.vectors(task):
        total = gradients.load(index) + where(restarts, 0, totals.load(index))
        totals.store(index, total, chunks.total - index)


@lower.register
def _lower_clip(op: ops.ClipGradNorm, context: Context) -> list[Step]:
    return scale_to_norm(op.gradients.parts, op.norm, 1e-6, only_down=not op.exactly)


def scale_to_norm(
    tensors: Sequence[Tensor],
    norm: float,
    epsilon: float,
    only_down: bool = False,
    enabled: Tensor | None = None,
) -> list[Step]:
    """Multiplies them by norm / (their joint norm + epsilon), unless `enabled` holds a 0."""
    parts = [(tensor, Chunks.of_elements(tensor.size)) for tensor in tensors]
    starts = np.cumsum([0, *(chunks.tasks for _, chunks in parts)]).tolist()
    squares, factor = workspace(starts[-1]), workspace(1)
    return [
        *(
            _sum_squares(chunks.tasks, part, chunks, squares, start)
            for (part, chunks), start in zip(parts, starts, strict=False)
        ),
        _norm_ratio(1, squares, starts[-1], float(norm), float(epsilon), factor),
        *(_scale(chunks.tasks, part, chunks, factor, only_down, enabled) for part, chunks in parts),
    ]


@kernel
def _sum_squares(task: Value, x: Pointer, chunks: Chunks, squares: Pointer, start: Value) -> None:
    first, last = chunks.bounds(task)
    squares[start + task] = sum_of_row(
        last - first, lambda i: x.load(first + i) * x.load(first + i)
    )


@kernel
def _norm_ratio(
    task: Value, squares: Pointer, count: Value, norm: Value, epsilon: Value, factor: Pointer
) -> None:
    total = Variable(constant(0, "double"))
    for index in loop(count):
        total += squares[index].to("double")
    factor[0] = norm / (maths.sqrt(total.value).to(real()) + epsilon)


@kernel
def _scale(
    task: Value,
    x: Pointer,
    chunks: Chunks,
    factor: Pointer,
    only_down: bool,
    enabled: Pointer | None,
) -> None:
    is_enabled = enabled[0] > 0 if enabled else constant(True)
    with when(is_enabled & (factor[0] < 1 if only_down else True)):
        for index in chunks.vectors(task):
            x.store(index, x.load(index) * factor[0], chunks.total - index)
