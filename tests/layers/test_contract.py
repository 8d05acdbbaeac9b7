"""Every layer is checked: the CPU against PyTorch and finite differences, then CUDA against it."""

import numpy as np
import pytest

from cudacnn.diagnostics.gradcheck import finite_differences
from cudacnn.layers import LAYER_TYPES
from tests.layers import contract
from tests.layers.cases import CASES

IN_TORCH = [name for name, case in CASES.items() if case.torch]
ON_EVERY_RUN = [
    "conv first", "conv fft", "cfm learned", "fc tied", "fc sparse", "conv norm relu pool",
    "residual block", "branch", "gru", "two heads", "convnext block",
    "squeeze and excitation",
]  # fmt: skip
ON_CUDA = [pytest.param(n, marks=() if n in ON_EVERY_RUN else pytest.mark.slow) for n in CASES]


def test_every_layer_type_has_a_case():
    covered = {type(layer).__name__ for case in CASES.values() for layer in case.build().layers}
    assert covered == set(LAYER_TYPES)


@pytest.mark.parametrize("name", IN_TORCH)
def test_agrees_with_pytorch(name):
    contract.check_against_pytorch(CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_finite_differences(name):
    contract.check_against_finite_differences(CASES[name])


@pytest.mark.parametrize("wrong", [lambda g: 1.01 * g, np.zeros_like, lambda g: g[::-1]])
def test_finite_differences_catch_a_wrong_gradient(wrong):
    values, batch = CASES["conv"].batch()
    gradients = {name: wrong(gradient) for name, gradient in batch.gradients(values).items()}
    assert all(each.error > 1e-3 for each in finite_differences(batch, values, gradients, 1e-5))


@pytest.mark.parametrize("name", CASES)
def test_fusion_changes_nothing(name):
    contract.check_fused_against_unfused(CASES[name])


@pytest.mark.parametrize("name", ON_CUDA)
def test_the_captured_step_agrees_with_the_cpu(name):
    contract.check_cuda_step(CASES[name])


@pytest.mark.parametrize("name", ON_CUDA)
def test_each_bf16_operation_agrees_with_the_cpu(name):
    contract.check_bf16_operations(CASES[name])
