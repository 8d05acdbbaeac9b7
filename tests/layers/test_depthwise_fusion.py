"""Which depthwise convolutions get the fused passes, and that their gradients stay right."""

import pytest
import torch.nn.functional as F

from cudacnn.kernels import ops
from tests.layers import contract
from tests.layers.cases import Case, conv, norm


def expansion(activation, name="a"):
    return (
        f"{{name: {name}, type: Conv, input: in, channels: 6, kernel: 1, activation: {activation}}}"
    )


def depthwise(name="b", source="a", kernel=3, bias=False):
    window = f"kernel: {kernel}, padding: {kernel // 2}, groups: 6, bias: {str(bias).lower()}"
    return f", {{name: {name}, type: Conv, input: {source}, channels: 6, {window}}}"


def filtered(x, p, name="b"):
    return conv(x, p, name, padding="same", groups=6)


def summed(inputs):
    return f", {{type: Combine, inputs: [{inputs}], mode: sum}}"


# Each case, and how many of its forward and of its backward passes are fused.
CASES = {
    "efficientnet": (
        expansion("silu") + depthwise() + ", {name: c, type: BatchNorm}",
        lambda x, p: norm(filtered(F.silu(conv(x, p)), p), p, "c"),
        (1, 1),
    ),
    "relu": (
        expansion("relu") + depthwise(kernel=5),
        lambda x, p: filtered(conv(x, p).relu(), p),
        (0, 1),
    ),
    "not zero at zero": (
        expansion("hard_sigmoid") + depthwise(),
        lambda x, p: filtered(F.hardsigmoid(conv(x, p)), p),
        (0, 0),
    ),
    "with a bias": (
        expansion("silu") + depthwise(bias=True),
        lambda x, p: filtered(F.silu(conv(x, p)), p),
        (0, 0),
    ),
    "branches with one dy": (
        f"{expansion('silu')}{depthwise()}, {expansion('gelu', 'c')}{depthwise('d', 'c')}"
        + summed("b, d"),
        lambda x, p: filtered(F.silu(conv(x, p)), p) + filtered(F.gelu(conv(x, p, "c")), p, "d"),
        (0, 1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_pytorch(name):
    *arguments, expected = CASES[name]
    kinds = [type(op) for op in Case(*arguments).batch()[1].program]
    assert (kinds.count(ops.ActivatedDepthwise), kinds.count(ops.DepthwiseGradients)) == expected
    contract.check_against_pytorch(Case(*arguments))


@pytest.mark.slow
def test_on_cuda():
    contract.check_cuda_step(Case(*CASES["efficientnet"][:2]))
