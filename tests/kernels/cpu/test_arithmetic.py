"""Float32 kernels against float64 ones, where rounding and special values are hardest."""

import math
from typing import get_args

import numpy as np
import pytest

from cudacnn.diagnostics.gradcheck import FixedBatch
from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from tests.kernels.convolutions import Layer, random_inputs
from tests.kernels.cpu.running import VECTOR_UNITS, backend_for, run_program
from tests.layers.cases import CASES
from tests.layers.contract import assert_same_gradients

TINY, SPECIAL = (
    np.logspace(-20, 0, 200),
    [0, 100, -100, 1e30, -1e30, 1e-40, np.inf, -np.inf, np.nan],
)
VALUES = np.concatenate([np.linspace(-80, 80, 4001), TINY, -TINY, SPECIAL]).astype(np.float32)


def activate(name, precision):
    x = Tensor("x", (1, 1, 1, 1, len(VALUES)))
    program = [ops.Pointwise(x, x.like("y"), function=ops.Function(name, 0.25, 6))]
    [y] = run_program(program, {x: VALUES}, backend_for(precision)).values()
    return y.ravel()


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "silu", "gelu"])
def test_the_vectorised_functions_are_as_close_as_the_c_librarys(name):
    with np.errstate(over="ignore"):
        expected = activate(name, "fp64").astype(np.float32)
    np.testing.assert_allclose(
        activate(name, "fp32"), expected, 1e-6, 1.5e-7 if name == "gelu" else 1e-37
    )


def test_gelus_slope_is_accurate_in_its_tail():
    """Adam scales up the tiny gradients of a unit that is nearly dead."""
    x, values = Tensor("x", (1, 1, 1, 1, 81)), np.linspace(-7, -2, 81)
    backward, dy = ops.ActivationBackward(ops.Function("gelu")), x.like("dy")
    program = [ops.PointwiseGradient(dy, backward, ops.Preactivation(x), dx=x.like("dx"))]
    [slopes] = run_program(program, {x: values, dy: np.ones(x.shape)}, backend_for()).values()
    cdf = np.array([math.erfc(-value / 2**0.5) / 2 for value in values])
    expected = cdf + values * np.exp(-(values**2) / 2) / math.sqrt(2 * math.pi)
    np.testing.assert_allclose(slopes.ravel(), expected, 0.03)


@pytest.mark.parametrize("name", get_args(ops.FunctionName))
def test_nan_stays_nan(name):
    assert np.isnan(activate(name, "fp32")[-1])


def test_the_variance_survives_a_large_mean():
    statistics = Layer(9, 40, 1, 20, 1).forward(moments=True).statistics
    inputs = random_inputs([statistics]) | {statistics.running_mean: np.zeros(20)}
    x = inputs[statistics.x] = (inputs[statistics.x] + 1e4).astype(np.float32)
    found = run_program([statistics], inputs, backend_for())[statistics.inverse_std]
    variance = x[:-1].var((0, 1, 2, 3), np.float64)  # the last image is not live
    np.testing.assert_allclose(found, (variance + statistics.epsilon) ** -0.5, 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("unit", VECTOR_UNITS)
@pytest.mark.parametrize("name", list(CASES)[::4])
def test_layers_give_the_same_gradients_with_every_vector_unit(name, unit):
    network, values, images, labels = CASES[name].problem()
    found, expected = (
        FixedBatch(network, backend, images, labels).gradients(values)
        for backend in (backend_for(unit=unit), backend_for("fp64"))
    )
    assert_same_gradients(found, expected, 1e-3)
