"""Activation functions and their derivatives, on vectors."""

from collections.abc import Callable
from typing import NamedTuple

from cudacnn.kernels.cpu.jit import maths
from cudacnn.kernels.cpu.jit.values import Operand, Value, clamp, maximum, where
from cudacnn.kernels.ops import Function, FunctionName

TANH_HEIGHT, TANH_RATE = 1.7159, 2 / 3
CHEAP = "identity", "relu", "leaky_relu", "hard_sigmoid", "hard_swish", "clamp"


class Activation(NamedTuple):
    """An `ops.Function` as a kernel's argument: its name is a constant, its numbers are not."""

    name: FunctionName
    a: Operand
    b: Operand

    @classmethod
    def of(cls, function: Function) -> "Activation":
        return cls(function.name, float(function.a), float(function.b))

    def __call__(self, x: Value) -> Value:
        return FORMULAS[self.name].value(x, self)

    def derivative(self, at: Value) -> Operand:
        """`at` is the output where `Function.backward_from_output`, and otherwise the input."""
        return FORMULAS[self.name].derivative(at, self)

    def derivative_at_input(self, x: Value) -> Operand:
        from_output = Function(self.name).backward_from_output
        return self.derivative(self(x) if from_output else x)


class Formulas(NamedTuple):
    value: Callable[[Value, Activation], Value]
    derivative: Callable[[Value, Activation], Operand]


def _hard_sigmoid(x: Value) -> Value:
    return clamp(x * (1 / 6) + 0.5, 0, 1)


FORMULAS = {
    "identity": Formulas(lambda x, f: x, lambda y, f: 1),
    "relu": Formulas(lambda x, f: maximum(x, 0), lambda y, f: where(y > 0, 1.0, 0)),
    "leaky_relu": Formulas(
        lambda x, f: where(x > 0, x, f.a * x), lambda y, f: where(y > 0, 1, f.a)
    ),
    "tanh": Formulas(lambda x, f: maths.tanh(x), lambda y, f: 1 - y * y),
    "scaled_tanh": Formulas(
        lambda x, f: TANH_HEIGHT * maths.tanh(TANH_RATE * x),
        lambda y, f: TANH_RATE * TANH_HEIGHT - TANH_RATE / TANH_HEIGHT * y * y,
    ),
    "sigmoid": Formulas(lambda x, f: maths.sigmoid(x), lambda y, f: y * (1 - y)),
    "gelu": Formulas(lambda x, f: maths.gelu(x), lambda x, f: maths.gelu_slope(x)),
    "silu": Formulas(
        lambda x, f: x / (1 + maths.exp(-x)),
        lambda x, f: (s := maths.sigmoid(x)) * (1 + x * (1 - s)),
    ),
    "hard_sigmoid": Formulas(
        lambda x, f: _hard_sigmoid(x), lambda x, f: where(maths.absolute(x) < 3, 1 / 6, 0)
    ),
    "hard_swish": Formulas(
        lambda x, f: x * _hard_sigmoid(x),
        lambda x, f: where(x <= -3, 0, where(x >= 3, 1, x * (1 / 3) + 0.5)),
    ),
    "clamp": Formulas(
        lambda x, f: clamp(x, f.a, f.b), lambda x, f: where((x > f.a) & (x < f.b), 1.0, 0)
    ),
    "reciprocal": Formulas(lambda x, f: 1 / x, lambda x, f: -1 / (x * x)),
    "sqrt": Formulas(lambda x, f: maths.sqrt(x), lambda x, f: 0.5 / maths.sqrt(x)),
    "exp": Formulas(lambda x, f: maths.exp(x), lambda x, f: maths.exp(x)),
    "log": Formulas(lambda x, f: maths.log(x), lambda x, f: 1 / x),
    "sin": Formulas(
        lambda x, f: maths.from_c_library("sin", x), lambda x, f: maths.from_c_library("cos", x)
    ),
    "cos": Formulas(
        lambda x, f: maths.from_c_library("cos", x), lambda x, f: -maths.from_c_library("sin", x)
    ),
}
