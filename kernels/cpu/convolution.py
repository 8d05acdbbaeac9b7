"""Convolution and its gradients: BLAS on patches or Winograd's tiles, or sparse ones tap by tap."""

import functools
import math
import operator

import numpy as np

from cudacnn.kernels.cpu import windows, winograd
from cudacnn.kernels.cpu.functions import activate, activation_backward
from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.cpu.pointwise import affine, channel_sums
from cudacnn.kernels.ops import (
    Conv,
    ConvInputGradient,
    ConvWeightGradient,
    MixWeights,
    MixWeightsGradient,
)
from cudacnn.kernels.tensor import Tensor

ROWS_A_PRODUCT = 1024  # enough to repay BLAS's packing of the weights, few enough for the cache
CACHED_ELEMENTS = 1 << 18  # thin layers take more rows, to spare Python's overhead


@run.register
def _forward(op: Conv, memory: Memory) -> None:
    y = _correlate(op, memory[op.x], memory[op.weights])
    y = affine(y, memory.get(op.scale), memory.get(op.bias), memory.get(op.addend), out=y)
    memory[op.y] = activate(y, op.function, op.dropout, memory)
    if op.statistics:
        run(op.statistics, memory)


def _correlate(op: Conv, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shape = op.y.shape
    if _suits_winograd(op, op.weights, op.y):
        return winograd.correlate(x, weights, op.window.padding, shape)
    y = np.empty(shape, x.dtype)
    for images in _runs(op.y, op.weights):
        padded = windows.pad(x[images], op.window, shape)
        if _is_dense(op.weights, op.groups):
            rows = windows.patch_matrix(padded, op.window, shape)
            np.matmul(rows, weights.reshape(-1, shape[4]), out=y[images].reshape(-1, shape[4]))
        else:
            pairs = zip(windows.taps(padded, op.window, shape), _filters(weights, op), strict=True)
            total = sum(_contract("npgi,pigo->npgo", _grouped(t, op.groups), w) for t, w in pairs)
            y[images] = np.reshape(total, y[images].shape)
    return y


@run.register
def _input_gradient(op: ConvInputGradient, memory: Memory) -> None:
    dx = _spread_back(op, memory[op.dy], memory[op.weights])
    memory[op.dx] = activation_backward(
        affine(dx, None, None, memory.get(op.addend)), op.activation, memory
    )


def _spread_back(op: ConvInputGradient, dy: np.ndarray, weights: np.ndarray) -> np.ndarray:
    dense, shape = _is_dense(op.weights, op.groups), op.dx.shape
    if _suits_winograd(op, op.weights, op.dy):
        return winograd.input_gradient(dy, weights, op.window.padding, shape)
    if dense and _is_one_window(op):
        return (dy.reshape(len(dy), -1) @ weights.reshape(-1, dy.shape[4]).T).reshape(shape)
    padded = windows.canvas(shape, op.window, dy.shape, dy.dtype)
    for images in _runs(op.dy, op.weights):
        targets = windows.taps(padded[images], op.window, dy.shape)
        for target, tap in zip(targets, _filters(weights, op), strict=True):
            if dense:
                share = dy[images].reshape(-1, dy.shape[4]) @ tap[0, :, 0].T
            else:
                share = _contract("npgo,pigo->npgi", _grouped(dy[images], op.groups), tap)
            target += share.reshape(target.shape)
    return windows.interior(padded, shape, op.window)


@run.register
def _weight_gradient(op: ConvWeightGradient, memory: Memory) -> None:
    x, dy, gradients = memory[op.x], memory[op.dy], {}
    if op.d_bias:
        shared = op.d_bias.size == dy.shape[4]
        gradients[op.d_bias] = channel_sums(dy) if shared else dy.sum(0)
    if op.d_weights and _suits_winograd(op, op.d_weights, op.dy):
        gradients[op.d_weights] = winograd.weight_gradient(x, dy, op.window.padding)
    elif op.d_weights:
        shares = (_weight_share(op, op.d_weights, x[n], dy[n]) for n in _runs(op.dy, op.d_weights))
        gradients[op.d_weights] = functools.reduce(operator.iadd, shares)
    for tensor, gradient in gradients.items():
        gradient = gradient.reshape(tensor.shape)
        memory[tensor] = memory[tensor] + gradient if op.accumulate else gradient


def _weight_share(
    op: ConvWeightGradient, weights: Tensor, x: np.ndarray, dy: np.ndarray
) -> np.ndarray:
    padded = windows.pad(x, op.window, dy.shape)
    if _is_dense(weights, op.groups):
        return windows.patch_matrix(padded, op.window, dy.shape).T @ dy.reshape(-1, dy.shape[4])
    formula = "npgi,npgo->igo" if weights.shape[0] == 1 else "npgi,npgo->pigo"
    taps = windows.taps(padded, op.window, dy.shape)
    shares = [_contract(formula, _grouped(t, op.groups), _grouped(dy, op.groups)) for t in taps]
    return np.stack(shares, axis=-4)


def _is_dense(weights: Tensor, groups: int) -> bool:
    return groups == weights.shape[0] == 1


def _suits_winograd(
    op: Conv | ConvInputGradient | ConvWeightGradient, weights: Tensor, y: Tensor
) -> bool:
    return _is_dense(weights, op.groups) and winograd.pays(op.window, weights.shape[2], y.shape)


def _is_one_window(op: ConvInputGradient) -> bool:
    plain = not any(op.window.padding) and op.window.span == op.window.size == op.dx.shape[1:4]
    return plain and op.dy.shape[1:4] == (1, 1, 1)


def _runs(y: Tensor, weights: Tensor) -> list[slice]:
    unshared = weights.shape[0] > 1
    rows = max(
        ROWS_A_PRODUCT, CACHED_ELEMENTS // (weights.shape[1] * weights.shape[2] + y.channels)
    )
    run = y.shape[0] if unshared else -(-rows // math.prod(y.shape[1:4]))
    return windows.image_runs(y.shape[0], run)


def _filters(weights: np.ndarray, op: Conv | ConvInputGradient) -> np.ndarray:
    """Taps x positions x inputs x groups x outputs of a group."""
    return weights.reshape(*weights.shape[:3], op.groups, -1).swapaxes(0, 1)


def _grouped(maps: np.ndarray, groups: int) -> np.ndarray:
    return maps.reshape(len(maps), -1, groups, maps.shape[4] // groups)


def _contract(formula: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # BLAS pays only where a group has a real matrix.
    return np.einsum(formula, a, b, optimize=min(a.shape[-1], b.shape[-1]) >= 4)


def _shares(connected: np.ndarray, mix: np.ndarray | None) -> np.ndarray:
    if mix is None:
        return connected
    logits = np.where(connected, mix, -np.inf)
    odds = np.exp(logits - logits.max(0))
    return odds / odds.sum(0) * connected.sum(0, dtype=mix.dtype)


@run.register
def _mix(op: MixWeights, memory: Memory) -> None:
    memory[op.mixed] = memory[op.weights] * _shares(memory[op.connected], memory.get(op.mix))


@run.register
def _mix_gradient(op: MixWeightsGradient, memory: Memory) -> None:
    connected, d_mixed = memory[op.connected], memory[op.d_mixed]
    shares = _shares(connected, memory.get(op.mix))
    memory[op.d_weights] = d_mixed * shares
    pull = shares * (d_mixed * memory[op.weights]).sum((0, 1))
    memory[op.d_mix] = pull - shares * pull.sum(0) / connected.sum(0)
