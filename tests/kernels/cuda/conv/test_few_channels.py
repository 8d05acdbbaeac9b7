"""The kernels for first layers, against the CPU back end."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.conv.few_channels import tiles as few_channels
from cudacnn.kernels.cuda.gemm.tiles import SplitK
from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.ops import IDENTITY
from cudacnn.layers.plan.fusion.norm_on_load import fuse_norms_into_readers
from tests.emulator import CARD, cuda_backend
from tests.engines import step_of
from tests.kernels.consumers import check_fused, conv_then_pool, fused_with_inputs, noise, unpooling
from tests.kernels.convolutions import MNIST, NIN, RESNET, Layer, check
from tests.kernels.forced_tiles import forced_method
from tests.kernels.harness import HOPPER, TARGETS, bank_conflicts, compare
from tests.kernels.pointwise import GELU, POOL_2X2, POOL_3X3, RELU, batch_norm_program
from tests.kernels.samples import require_registers_only
from tests.kernels.toys import Given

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
        check(program, "mma")  # on a GPU, if there is one
        conflicts = check(program, "mma", run=bank_conflicts)
    assert conflicts["fprop_few_channels"] == conflicts["wgrad_few_channels"] == 0


@SLOW
def test_fp16():
    with forced_method("few_channels"):
        program = [STEM.forward(bias=True), STEM.weight_gradient(bias=True)]
        check(program, "mma-fp16", on=cuda_backend("mma-fp16", card=CARD))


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
    target = replace(HOPPER, tier=tier)
    kernels = [calls(op, target)[0].kernel for op in (layer.forward(), layer.weight_gradient())]
    assert kernels == ["fprop_few_channels", "wgrad_few_channels"]


def norm_then_wgrad(layer, function=RELU, pools=None, pooled_first=False):
    """A first layer's batch norm with its gradient, and a max pooling before or after it."""
    shape = pooled = layer.y.shape
    if pools:
        plane = ((length + 2 * pools.padding[1] - pools.size[1]) // 2 + 1 for length in shape[2:4])
        pooled = *shape[:2], *plane, shape[4]
    after = ops.Pooling("max", pools) if pools and not pooled_first else None
    normalised = pooled if pooled_first else shape
    program = batch_norm_program(normalised, layer.batch - 1, pooled, after, function)
    if pooled_first:
        program.append(unpooling(program[-1].dx, (shape[2] % 2, shape[3] % 2)))
    return [*program, replace(layer.weight_gradient(bias=True), dy=program[-1].dx)]


ODD = Layer(4, (13, 11), 21, 52, 3, padding=1)
NORMS = {
    "activated": lambda: norm_then_wgrad(Layer(4, (21, 9), 9, 24, (3, 1), (2, 1), (1, 0)), GELU),
    "pooled after": lambda: norm_then_wgrad(STEM, pools=POOL_3X3),
    "pooled before": lambda: norm_then_wgrad(ODD, pools=POOL_2X2, pooled_first=True),
    "unpadded windows": lambda: norm_then_wgrad(ODD, pools=replace(POOL_3X3, padding=(0, 0, 0))),
    "small windows": lambda: norm_then_wgrad(ODD, IDENTITY, POOL_2X2),
}


def norm_cases():
    quick = ("pooled after", "wgmma"), ("pooled before", "mma")
    for case in itertools.product(NORMS, ["mma", "wgmma"]):
        yield pytest.param(*case, marks=() if case in quick else SLOW)


@pytest.mark.parametrize("name, tier", list(norm_cases()))
def test_wgrad_computes_dy_from_the_batch_norms_gradient(name, tier, monkeypatch):
    monkeypatch.setattr(few_channels, "MANY_PIXELS", 0)
    program, inputs = fused_with_inputs(NORMS[name]())
    program = fuse_norms_into_readers(program)
    launches = calls(program[-1], CARD.target(tier))
    assert [launch.kernel for launch in launches[1:3]] == ["finish_sums", "wgrad_few_channels"]
    compare(program, inputs, tier=tier, noise=noise(program, tier))


def test_rounding_dy_keeps_the_small_terms_of_the_norms_gradient(monkeypatch):
    """They cancel the mean of g, so a bias before the norm has no gradient."""
    monkeypatch.setattr(few_channels, "MANY_PIXELS", 0)
    layer = replace(ODD, batch=8)
    program, inputs = fused_with_inputs(norm_then_wgrad(layer, IDENTITY, POOL_2X2, True))
    norm, d_bias = program[-2], program[-1].d_bias
    halves = np.random.default_rng(0).uniform(1, 2, (layer.batch, 1, 3, 5, layer.outputs))
    inputs[norm.dy] = np.concatenate([halves, -halves], 2)
    inputs[norm.dy][:, 0, 0, 0] += 1 / 16  # a mean of about a quarter of bf16's last place
    inputs[norm.dy][-1] = 0  # that image is not live
    inputs[norm.x][:, :, 3:] = inputs[norm.x][:, :, :3]  # so that the variance's term is small too
    outputs = d_bias, norm.d_shift, norm.scaling.scale
    found = compare(fuse_norms_into_readers(program), inputs, outputs, noise=1e30)  # see below
    uncancelled = found[norm.d_shift] * found[norm.scaling.scale]
    assert abs(found[d_bias] @ uncancelled) < 0.1 * uncancelled @ uncancelled


@SLOW
def test_unpooling_in_fp16(monkeypatch):
    monkeypatch.setattr(few_channels, "MANY_PIXELS", 0)
    program, inputs = fused_with_inputs(NORMS["pooled after"]())
    program, on = fuse_norms_into_readers(program), cuda_backend("mma-fp16", card=CARD)
    assert calls(program[-1], on.target)[2].defines["THROUGH_NORM"]
    compare(program, inputs, tier="mma-fp16", noise=noise(program, "mma-fp16"), on=on)


@SLOW
@pytest.mark.parametrize("name, tier", [("pooled before", "plain"), ("pooled after", "mma-fp16")])
def test_other_gpus_store_dy(name, tier):
    program, inputs = fused_with_inputs(NORMS[name]())
    program = fuse_norms_into_readers(program)
    assert isinstance(program[-1], ops.NormGradientOnLoad)
    compare(program, inputs, tier=tier, noise=noise(program, tier))


@SLOW
@pytest.mark.parametrize("name", ["speedrun", "resnet18", "efficientnet_b0"])
def test_the_benchmarks_first_layers_compute_dy_in_registers(name):
    [op] = [op for op in step_of(name) if isinstance(op, ops.NormGradientOnLoad)]
    for target in TARGETS:
        if target.tier != "plain" and not target.is_turing:
            [launch] = [call for call in calls(op, target) if call.defines.get("THROUGH_NORM")]
            require_registers_only([Given((), (), [launch])], [target])
