"""The sparsity penalty, and the rarer steps before the update, in NumPy."""

import numpy as np

from cudacnn.kernels import ops
from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.tensor import Tensor


def _loss_scale(state: Tensor | None, memory: Memory) -> float:
    return float(memory.record(state)["scale"]) if state else 1.0


def _step_is_skipped(state: Tensor | None, memory: Memory) -> bool:
    return state is not None and bool(memory.record(state)["bad_steps"])


@run.register
def _sparsity_penalty(op: ops.SparsityPenalty, memory: Memory) -> None:
    step, p = memory.record(op.step), op.target
    values = memory[op.x][: step["live"]].reshape(-1, op.x.channels)
    count = max(len(values), 1)
    mean = (values.sum(0) / count).clip(1e-6, 1 - 1e-6)
    weight = op.weight * memory[op.targets]["weights"].sum(dtype=memory.real)
    divergence = p * np.log(p / mean) + (1 - p) * np.log((1 - p) / (1 - mean))
    memory[op.log][step["slot"]] = weight * divergence
    dx = np.zeros(op.x.shape, memory.real)
    dx[: step["live"]] = weight * ((1 - p) / (1 - mean) - p / mean) / count
    memory[op.dx] = dx * _loss_scale(op.loss_scale, memory)


@run.register
def _cast(op: ops.Cast, memory: Memory) -> None:
    for source, destination in zip(op.source.parts, op.destination.parts, strict=True):
        memory[destination] = memory[source]


@run.register
def _all_reduce(op: ops.AllReduce, memory: Memory) -> None:
    assert memory.world
    flat = np.concatenate([memory[part].ravel() for part in op.parts])
    memory.world.sum_in_place(flat)
    ends = np.cumsum([part.size for part in op.parts])
    for part, total in zip(op.parts, np.split(flat, ends[:-1]), strict=True):
        memory[part] = total


@run.register
def _unscale_gradients(op: ops.UnscaleGradients, memory: Memory) -> None:
    scale, good_steps, bad_steps, skipped_steps = memory.record(op.loss_scale).item()
    overflow = False
    for part in op.gradients.parts:
        finite = np.isfinite(memory[part])
        memory[part] = np.where(finite, memory[part] / scale, 0)
        overflow |= not finite.all()
    if overflow:
        state = max(scale / 2, ops.MIN_LOSS_SCALE), 0, bad_steps + 1, skipped_steps + 1
    elif good_steps + 1 >= ops.LOSS_SCALE_GROWTH_STEPS:
        state = min(scale * 2, ops.MAX_LOSS_SCALE), 0, 0, skipped_steps
    else:
        state = scale, good_steps + 1, 0, skipped_steps
    memory[op.loss_scale][0] = state


@run.register
def _dual_step(op: ops.DualStep, memory: Memory) -> None:
    if _step_is_skipped(op.loss_scale, memory):
        return
    gradient, dual = memory[op.gradient], memory[op.duals][memory.record(op.step)["batch"]]
    gradient += dual
    dual -= memory.record(op.rates, op.group)["rate"] * (op.pull * gradient)
