"""Element-wise functions, their slopes, and dropout."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cudacnn.kernels import random
from cudacnn.kernels.cpu.memory import Memory
from cudacnn.kernels.ops import IDENTITY, ActivationBackward, Dropout, Function

TANH_HEIGHT, TANH_RATE = 1.7159, 2 / 3
BLOCK = 1 << 14

Formula = Callable[[np.ndarray, Function], np.ndarray]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    if x.dtype == np.float64:
        return 0.5 * np.vectorize(math.erfc)(-x / math.sqrt(2))
    # NumPy has no erf. Abramowitz and Stegun's 26.2.17 is as close as float32 can tell.
    t = 1 / (1 + 0.2316419 * np.abs(x))
    tail = 1.330274429 * t
    for coefficient in -1.821255978, 1.781477937, -0.356563782, 0.319381530:
        tail += coefficient
        tail *= t
    return 0.5 + np.copysign(0.5 - tail * _normal_density(x), x)


def _normal_density(x: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5


def _leaky_relu(x: np.ndarray, f: Function) -> np.ndarray:
    return (np.maximum if f.a <= 1 else np.minimum)(x, f.a * x)


class Formulas(NamedTuple):
    value: Formula
    slope: Formula  # from the output if monotonic


FORMULAS = {
    "relu": Formulas(lambda x, f: np.maximum(x, 0), lambda y, f: y > 0),
    "leaky_relu": Formulas(_leaky_relu, lambda y, f: (y > 0) * y.dtype.type(1 - f.a) + f.a),
    "tanh": Formulas(lambda x, f: np.tanh(x), lambda y, f: 1 - y * y),
    "scaled_tanh": Formulas(
        lambda x, f: TANH_HEIGHT * np.tanh(TANH_RATE * x),
        lambda y, f: TANH_RATE * (TANH_HEIGHT - y * y / TANH_HEIGHT),
    ),
    "sigmoid": Formulas(lambda x, f: _sigmoid(x), lambda y, f: y * (1 - y)),
    "gelu": Formulas(
        lambda x, f: x * _normal_cdf(x), lambda x, f: _normal_cdf(x) + x * _normal_density(x)
    ),
    "silu": Formulas(
        lambda x, f: x * _sigmoid(x), lambda x, f: (s := _sigmoid(x)) * (1 + x * (1 - s))
    ),
    "clamp": Formulas(lambda x, f: np.clip(x, f.a, f.b), lambda x, f: (x > f.a) & (x < f.b)),
    "reciprocal": Formulas(lambda x, f: 1 / x, lambda x, f: -1 / (x * x)),
    "sqrt": Formulas(lambda x, f: np.sqrt(x), lambda x, f: 0.5 / np.sqrt(x)),
    "log": Formulas(lambda x, f: np.log(x), lambda x, f: 1 / x),
    "sin": Formulas(lambda x, f: np.sin(x), lambda x, f: np.cos(x)),
    "cos": Formulas(lambda x, f: np.cos(x), lambda x, f: -np.sin(x)),
}


def _blockwise(formula: Formula, x: np.ndarray, function: Function) -> np.ndarray:
    """A formula of many passes is several times quicker on blocks that stay in the cache."""
    if function.name == "relu" or x.size <= BLOCK:
        return formula(x, function)
    flat, result = x.ravel(), np.empty(x.size, x.dtype)
    for start in range(0, x.size, BLOCK):
        result[start : start + BLOCK] = formula(flat[start : start + BLOCK], function)
    return result.reshape(x.shape)


def activate(
    x: np.ndarray, function: Function, dropout: Dropout | None, memory: Memory
) -> np.ndarray:
    y = x if function == IDENTITY else _blockwise(FORMULAS[function.name].value, x, function)
    return y * _dropout_factors(dropout, x.shape, memory) if dropout else y


def activation_backward(
    dy: np.ndarray, activation: ActivationBackward, memory: Memory, inputs: np.ndarray | None = None
) -> np.ndarray:
    """`inputs` are the function's, for one that is not monotonic."""
    if activation.dropout:
        dy = dy * _dropout_factors(activation.dropout, dy.shape, memory)
    if activation.y is not None:
        inputs = (
            memory[activation.y] * (1 - activation.dropout.rate)
            if activation.dropout
            else memory[activation.y]
        )
    if inputs is None:
        return dy
    return dy * _blockwise(FORMULAS[activation.function.name].slope, inputs, activation.function)


def _dropout_factors(dropout: Dropout, shape: tuple[int, ...], memory: Memory) -> np.ndarray:
    keys = memory[dropout.targets]["key"][:, None]
    draws = random.uniform(keys, dropout.salt, np.arange(math.prod(shape[1:])))
    kept = draws.reshape(shape) >= np.float32(dropout.rate)
    return kept * memory.real.type(1 / (1 - dropout.rate))
