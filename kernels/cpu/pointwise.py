"""Normalising, activating, pooling and merging, and their gradients."""

import numpy as np

from cudacnn.kernels.cpu.functions import activate, activation_backward
from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.cpu.pooling import pool, unpool
from cudacnn.kernels.ops import (
    FrozenStatistics,
    Merge,
    MergeGradient,
    Pointwise,
    PointwiseGradient,
    Response,
    ResponseNorm,
    ResponseNormGradient,
    Statistics,
)


def affine(
    x: np.ndarray,
    scale: np.ndarray | None,
    shift: np.ndarray | None,
    addend: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """x * scale + shift + addend; x itself where there is nothing to do."""
    if scale is not None:
        x = out = np.multiply(x, _spread(scale, x), out=out)
    if shift is not None:
        x = out = np.add(x, _spread(shift, x), out=out)
    return x if addend is None else np.add(x, addend, out=out)


def _spread(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Per-channel values, repeated along a row so that NumPy's inner loops are long."""
    if values.size > x.shape[4]:
        return values.reshape(x.shape[1:])
    return values.reshape(1, -1).repeat(x.shape[3], 0)


def channel_sums(a: np.ndarray, b: np.ndarray | None = None) -> np.ndarray:
    """Of a, or of a * b. Two stages keep float32's error small."""
    rows = a.reshape(-1, a.shape[3] * a.shape[4])
    if b is None:
        columns = np.ones(len(rows), a.dtype) @ rows
    else:
        columns = np.einsum("ij,ij->j", rows, b.reshape(rows.shape))
    return columns.reshape(a.shape[3:]).sum(0)


@run.register
def _statistics(op: Statistics, memory: Memory) -> None:
    x = memory[op.x][: memory.record(op.step)["live"]]
    count = x.size // op.x.channels
    mean = channel_sums(x) / max(count, 1)
    centred = affine(x, None, -mean)
    variance = channel_sums(centred, centred) / max(count, 1)
    if count > 1:
        unbiased = variance * count / (count - 1)
        for running, value in (op.running_mean, mean), (op.running_variance, unbiased):
            memory[running] += op.momentum * (value - memory[running])
    memory[op.mean] = mean
    _write_map(op, mean, variance, memory)


@run.register
def _frozen_statistics(op: FrozenStatistics, memory: Memory) -> None:
    _write_map(op, memory[op.mean], memory[op.variance], memory)


def _write_map(
    op: Statistics | FrozenStatistics, mean: np.ndarray, variance: np.ndarray, memory: Memory
) -> None:
    memory[op.inverse_std] = inverse_std = 1 / np.sqrt(variance + op.epsilon)
    memory[op.scale] = scale = inverse_std * (memory[op.gamma] if op.gamma else 1)
    memory[op.shift] = (memory[op.beta] if op.beta else 0) - mean * scale


def _affine_of(op: Pointwise | PointwiseGradient, memory: Memory) -> np.ndarray:
    assert op.x
    return affine(memory[op.x], memory.get(op.scale), memory.get(op.shift), memory.get(op.addend))


@run.register
def _pointwise(op: Pointwise, memory: Memory) -> None:
    values = _affine_of(op, memory)
    if op.pooling:
        if op.argmax:
            memory[op.argmax] = np.zeros(op.argmax.shape, memory.dtype(op.argmax))
        values = pool(values, op.pooling, op.y.shape, memory.get(op.argmax))
    memory[op.y] = activate(values, op.function, op.dropout, memory)
    if op.statistics:
        run(op.statistics, memory)


@run.register
def _pointwise_gradient(op: PointwiseGradient, memory: Memory) -> None:
    inputs = None if op.activation.function.backward_from_output else _affine_of(op, memory)
    g = activation_backward(memory[op.dy], op.activation, memory, inputs)
    if op.pooling:
        like_x = op.x or op.dx or op.d_addend
        assert like_x
        g = unpool(g, op.pooling, like_x.shape, memory.get(op.argmax))
    memory[op.d_addend] = g
    if op.d_shift or op.step:
        memory[op.d_shift] = d_shift = channel_sums(g)
    if op.d_scale or op.step:
        assert op.x
        centred = affine(memory[op.x], None, -memory[op.mean] if op.mean else None)
        inverse_std = memory[op.inverse_std] if op.inverse_std else 1
        memory[op.d_scale] = d_scale = channel_sums(g, centred) * inverse_std
    if op.dx and op.step:
        live = int(memory.record(op.step)["live"])
        count = max(live * g[0].size // op.dx.channels, 1)
        dx = affine(centred, -d_scale * inverse_std / count, -d_shift / count, g, out=centred)
        dx[live:] = 0
        memory[op.dx] = affine(dx, memory.get(op.scale), None, out=dx)
    elif op.dx:
        memory[op.dx] = affine(g, memory.get(op.scale), None)


@run.register
def _merge(op: Merge, memory: Memory) -> None:
    a = memory[op.a]
    if op.mode == "sum" or not op.b:
        memory[op.y] = op.weights[0] * a + (op.weights[1] * memory[op.b] if op.b else 0)
    else:
        combine = {"product": np.multiply, "max": np.maximum, "min": np.minimum}[op.mode]
        memory[op.y] = combine(a, memory[op.b])


@run.register
def _merge_gradient(op: MergeGradient, memory: Memory) -> None:
    a, b, dy = memory[op.a], memory[op.b], memory[op.dy]
    if op.mode == "product":
        memory[op.da], memory[op.db] = dy * b, dy * a
    else:
        b_wins = ~(np.isnan(a) | (a >= b if op.mode == "max" else a <= b))
        memory[op.da], memory[op.db] = dy * ~b_wins, dy * b_wins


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
