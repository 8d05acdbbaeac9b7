"""The kernels for first layers, against the CPU back end."""

import pytest

from cudacnn.kernels.cuda.gemm.tiles import SplitK
from cudacnn.kernels.cuda.launch import GpuTarget, calls
from tests.emulator import CARD, cuda_backend
from tests.kernels.consumers import conv_then_pool
from tests.kernels.convolutions import MNIST, NIN, RESNET, Layer, check, random_inputs
from tests.kernels.cuda.conv.test_consumers import check as check_fused
from tests.kernels.forced_tiles import forced_method
from tests.kernels.harness import bank_conflicts
from tests.kernels.pointwise import RELU

SLOW = pytest.mark.slow
# Enough tiles that blocks take several, and a last one of each image that is short.
STEM = Layer(5, (37, 40), 21, 52, (7, 1), (2, 1), (3, 0))


@pytest.mark.parametrize("layer", [
    STEM,
    Layer(3, (13, 21), 5, 72, (2, 3), (1, 2), (1, 2), (3, 2)),
    pytest.param(Layer(4, (12, 7), 12, 24, (4, 1), (4, 1)), marks=SLOW),
    pytest.param(Layer(2, (3, 250), 32, 128, (2, 3), padding=(2, 1)), marks=SLOW),
], ids=["stem", "dilated", "patches", "wide"])  # fmt: skip
def test_fused_passes(layer):
    forward, _, weight_gradient = layer.fused()
    with forced_method("few_channels"):
        check([forward, weight_gradient], "mma")


def test_moments_and_a_wgrad_without_a_bias_are_free_of_bank_conflicts():
    program = [STEM.forward(moments=True), STEM.weight_gradient()]
    with forced_method("few_channels"):
        check(program, "mma")
        conflicts = bank_conflicts(program, random_inputs(program), noise=4e-3)
    assert conflicts["fprop_few_channels"] == conflicts["wgrad_few_channels"] == 0


@SLOW
def test_fp16():
    with forced_method("few_channels"):
        program = [STEM.forward(bias=True), STEM.weight_gradient(bias=True)]
        check(program, "mma-fp16", on=[cuda_backend("mma-fp16", card=CARD)])


def test_a_second_launch_can_add_up_the_splits():
    with forced_method("few_channels", split_k=SplitK(4, separate_reduce=True)):
        check([STEM.weight_gradient(bias=True, accumulate=True)], "mma")


def test_pooling():
    layer = Layer(3, (27, 23), 5, 32, (5, 1))
    with forced_method("few_channels"):
        check_fused(conv_then_pool(layer, bias=True, moments=True, function=RELU), "mma")


@pytest.mark.parametrize("tier", ["mma", "wgmma"])
@pytest.mark.parametrize("layer", [MNIST[0], NIN[0], RESNET[0]], ids=["mnist", "nin", "resnet"])
def test_first_layers_get_them(layer, tier):
    target = GpuTarget(90, 132, 227 * 1024, tier)
    kernels = [calls(op, target)[0].kernel for op in (layer.forward(), layer.weight_gradient())]
    assert kernels == ["fprop_few_channels", "wgrad_few_channels"]
