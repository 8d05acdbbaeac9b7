"""The operations of a folded plan (see kernels/ops/folding.py), as the reference for a GPU.

The CPU's own plans do not fold. Its element-wise passes are a small part of a step, and the extra
arithmetic takes as long as they did.
"""

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.cpu.lowering import Context, Step, lower
from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.tensor import Tensor

lower.register(ops.ConvStatistics, lower.dispatch(ops.Op))  # not by the kernels of its base class


@run.register
def _statistics(op: ops.ConvStatistics, memory: Memory) -> None:
    x = memory[op.x][: memory.record(op.step)["live"]].reshape(-1, op.x.channels)
    count, weights = len(x), _matrix(op.weights, memory)
    input_mean = x.sum(0) / max(count, 1)
    centred = x - input_mean
    covariance = centred.T @ centred / max(count, 1) @ weights
    mean, variance = input_mean @ weights, np.maximum((weights * covariance).sum(0), 0)
    inverse_std = 1 / np.sqrt(variance + op.epsilon)
    scale = inverse_std * _vector(op.gamma, memory, 1)
    memory[op.input_mean], memory[op.covariance] = input_mean, covariance
    memory[op.mean], memory[op.inverse_std] = mean, inverse_std
    memory[op.scale], memory[op.shift] = scale, _vector(op.beta, memory) - mean * scale
    if count > 1:
        batch = mean + _vector(op.bias, memory), variance * (count / (count - 1))
        for running, value in zip((op.running_mean, op.running_variance), batch, strict=True):
            old = memory[running]
            memory[running] = np.where(
                np.isfinite(variance), old + op.momentum * (value - old), old
            )


def _vector(tensor: Tensor | None, memory: Memory, default: float = 0) -> np.ndarray | float:
    return memory[tensor].ravel() if tensor else default


def _matrix(tensor: Tensor, memory: Memory) -> np.ndarray:
    return memory[tensor].reshape(-1, tensor.channels)


@run.register
def _scale_weights(op: ops.ScaleWeights, memory: Memory) -> None:
    pairs = zip(op.weights, op.scales, strict=True)
    memory[op.scaled] = np.vstack([_matrix(w, memory) * _vector(s, memory) for w, s in pairs])


@run.register
def _folded_gradient(op: ops.FoldedGradient, memory: Memory) -> None:
    _write_gradients(op, memory)


def _write_gradients(op: ops.FoldedGradient, memory: Memory) -> np.ndarray:
    """Returns d_scale, even if the operation does not store it."""
    raw, weights = _matrix(op.raw, memory), _matrix(op.weights, memory)
    raw_bias, scale = memory[op.raw_bias].ravel(), _vector(op.scale, memory)
    offset = _vector(op.bias, memory) - _vector(op.mean, memory)
    d_scale = ((weights * raw).sum(0) + offset * raw_bias) * _vector(op.inverse_std, memory, 1)
    memory[op.d_weights] = raw * scale
    memory[op.d_bias], memory[op.d_scale], memory[op.d_shift] = raw_bias * scale, d_scale, raw_bias
    return d_scale


@run.register
def _statistics_gradient(op: ops.ConvStatisticsGradient, memory: Memory) -> None:
    weights, raw_bias = _matrix(op.weights, memory), memory[op.raw_bias].ravel()
    scale, input_mean = _vector(op.scale, memory), memory[op.input_mean].ravel()
    slope = scale * _vector(op.inverse_std, memory, 1) * _write_gradients(op, memory)
    through_mean = np.outer(input_mean, raw_bias * scale)
    memory[op.d_weights] -= through_mean + memory[op.covariance] * slope
    memory[op.d_bias] = np.zeros_like(raw_bias)
    count = max(int(memory.record(op.step)["live"]) * op.pixels, 1)
    dgrad_weights = np.hstack([weights * scale, weights * (-slope / count) @ weights.T])
    memory[op.dgrad_weights] = dgrad_weights
    memory[op.dgrad_bias] = -dgrad_weights @ np.concatenate([raw_bias / count, input_mean])


def dgrad_through_statistics(
    op: ops.ConvInputGradient, through: ops.ThroughStatistics, context: Context
) -> list[Step]:
    """Two GEMMs: that of x gives the addend for that of dy."""
    inputs, outputs, addend = op.dx.channels, op.dy.channels, op.dx.like("addend")
    of_dy = Tensor("weights of dy", (1, 1, inputs, outputs))
    of_x = Tensor("weights of x", (1, 1, inputs, inputs))

    def split_weights(memory: Memory) -> None:
        both = _matrix(op.weights, memory)
        memory[of_dy], memory[of_x] = both[:, :outputs], both[:, outputs:].T

    def clear_filler_images(memory: Memory) -> None:
        memory[op.dx][memory.record(through.step)["live"] :] = 0

    first = ops.Conv(through.x, of_x, addend, ops.Window(), bias=through.bias, addend=op.addend)
    second = replace(op, weights=of_dy, addend=addend, through_statistics=None)
    return [split_weights, *lower(first, context), *lower(second, context), clear_filler_images]


def conv_of_two_sources(op: ops.Conv, second: Tensor, context: Context) -> list[Step]:
    both = Tensor("sources", (*op.x.shape[:-1], op.x.channels + second.channels))

    def concatenate(memory: Memory) -> None:
        memory[both] = np.concatenate([memory[op.x], memory[second]], -1)

    return [concatenate, *lower(replace(op, x=both, second_source=None), context)]
