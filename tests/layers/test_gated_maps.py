"""Which networks get the fused squeeze and excitation, and that their gradients stay right."""

import pytest
import torch.nn.functional as F

from cudacnn.kernels import ops
from tests.layers import contract
from tests.layers.cases import Case, conv, norm

EXCITED = "{name: se, type: SqueezeExcite, channels: 5, squeezed: 3}"


def excited(x, p):
    squeezed = conv(x.mean((2, 3), True), p, "se.conv_reduce").relu()
    return x * conv(squeezed, p, "se.conv_expand").sigmoid()


def normalised(activation):
    return f"{{name: a, type: BatchNorm, activation: {activation}}}, {EXCITED}"


def summed(inputs, activation="identity"):
    return f", {{type: Combine, inputs: [{inputs}], mode: sum, activation: {activation}}}"


# Each case, and whether its map is computed again rather than stored.
CASES = {
    "efficientnet": (Case(normalised("silu"), lambda x, p: excited(F.silu(norm(x, p)), p)), True),
    "mobilenet": (Case(normalised("relu"), lambda x, p: excited(norm(x, p).relu(), p)), True),
    "se-resnet": (
        Case(
            normalised("identity") + summed("se, in", "relu"),
            lambda x, p: (excited(norm(x, p), p) + x).relu(),
        ),
        True,
    ),
    "activated twice": (
        Case(
            normalised("hard_swish") + summed("in, se", "relu"),
            lambda x, p: (excited(F.hardswish(norm(x, p)), p) + x).relu(),
        ),
        True,
    ),
    "after a pooling": (
        Case(
            "{type: Pooling}, " + normalised("silu"),
            lambda x, p: excited(F.silu(norm(F.max_pool2d(x, 2), p)), p),
        ),
        True,
    ),
    "after a convolution": (
        Case(
            "{name: a, type: Conv, channels: 5, kernel: 3, activation: relu}, " + EXCITED,
            lambda x, p: excited(conv(x, p).relu(), p),
        ),
        False,
    ),
    "added to its own map": (
        Case(
            normalised("silu") + summed("se, a"),
            lambda x, p: (lambda a: excited(a, p) + a)(F.silu(norm(x, p))),
        ),
        False,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_pytorch_and_the_unfused_plan(name):
    case, recomputes = CASES[name]
    program = case.batch()[1].program
    sources = [op.source for op in program if isinstance(op, ops.SqueezeExciteGradient)]
    assert any(source.scale for source in sources) == recomputes
    contract.check_against_pytorch(case)
    contract.check_fused_against_unfused(case)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["efficientnet", "se-resnet", "after a pooling"])
def test_on_cuda(name):
    contract.check_cuda_step(CASES[name][0])
    contract.check_bf16_operations(CASES[name][0])
