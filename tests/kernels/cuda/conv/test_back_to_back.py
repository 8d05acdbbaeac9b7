"""The kernels that fuse a widening and a narrowing 1 x 1 convolution, against their parts."""

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.tensor import Real
from tests.emulator import CARD, cuda_backend
from tests.kernels.back_to_back import Pair
from tests.kernels.consumers import fused_with_inputs, noise
from tests.kernels.convolutions import random_inputs
from tests.kernels.harness import (
    FP32_SUMS,
    HOPPER,
    bank_conflicts,
    compare,
    planted_fault,
    require_close,
)
from tests.kernels.pointwise import GELU, RELU, batch_norm_program
from tests.kernels.samples import require_registers_only

SLOW = pytest.mark.slow
BOTTLENECKS = Pair()
CONVNEXT = Pair(96, 384, 96, function=GELU, stride=0)
WIDEST = Pair(128, 512, 256)
SHARING_KERNELS = [
    pytest.param(Pair(24, 200, 13, shortcut=37, stride=0), id="a shortcut, and padding"),
    pytest.param(Pair(100, 136, 128, stride=2), id="a strided addend, at odd sizes"),
    pytest.param(Pair(stride=2, size=(2, 140), batch=2), id="rows longer than a tile", marks=SLOW),
    pytest.param(Pair(128, 1024, 128, size=(3, 4)), id="one split", marks=SLOW),
]
OTHERS = [
    pytest.param(CONVNEXT, id="convnext", marks=SLOW),
    pytest.param(Pair(function=ops.IDENTITY), id="no function", marks=SLOW),
    pytest.param(
        Pair(5, 144, 5, function=ops.Function("silu"), size=(1, 50)), id="1-D", marks=SLOW
    ),
]


def tolerances(op):
    """The wide map is rounded on its way to the other parts, which the reference does not do."""
    is_fprop = isinstance(op, ops.BackToBackConvs)
    exact = op.first.writes() if is_fprop else op.dgrad.writes() + op.wgrad.writes()
    return {"noise": {t: FP32_SUMS if t in exact else 4e-3 for t in op.writes()}}


def inputs_of(op):
    """Multiples of 1 / 64 make exact sums, so the masks cannot differ."""
    wide = op.first.y if isinstance(op, ops.BackToBackConvs) else op.dgrad.dx
    inputs = {t: array for t, array in random_inputs(op.parts).items() if t is not wide}
    return {t: np.round(64 * a) / 64 if isinstance(t.dtype, Real) else a for t, a in inputs.items()}


def check(op, tier="wgmma", **options):
    compare([op], inputs_of(op), tier=tier, **tolerances(op), **options)


@pytest.mark.parametrize("pair", [*SHARING_KERNELS, *OTHERS, pytest.param(WIDEST, marks=SLOW)])
def test_fprops(pair):
    op = pair.fprops()
    assert calls(op, HOPPER)[0].kernel == "fprop_back_to_back"
    check(op)


@pytest.mark.parametrize("pair", SHARING_KERNELS + OTHERS)
def test_gradients(pair):
    op = pair.gradients()
    assert calls(op, HOPPER)[0].kernel == "gradients_back_to_back"
    check(op)


def through_norm(pair, function=ops.IDENTITY, bias=False):
    """A batch norm over all but the last image, and then its gradient fused into the pair's."""
    reader = pair.gradients()
    wgrad = pair.second.weight_gradient(bias=bias)
    *forward, norm = batch_norm_program(wgrad.dy.shape, pair.batch - 1, function=function)
    parts = {"dgrad": replace(reader.dgrad, dy=norm.dx), "wgrad": replace(wgrad, dy=norm.dx)}
    return [*forward, ops.NormGradientOnLoad(norm, replace(reader, **parts))]


@pytest.mark.parametrize("program, on_load", [
    pytest.param(through_norm(Pair(24, 136, 100, stride=2)), True, id="padded"),
    pytest.param(through_norm(Pair(size=(20, 21))), True, id="many tiles", marks=SLOW),
    pytest.param(through_norm(BOTTLENECKS, bias=True), False, id="a bias", marks=SLOW),
    pytest.param(through_norm(BOTTLENECKS, RELU), False, id="an activation", marks=SLOW),
])  # fmt: skip
def test_gradients_apply_a_batch_norms_as_they_load_if_they_can(program, on_load):
    kernels = [launch.kernel for launch in calls(program[-1], HOPPER)]
    assert kernels.count("pointwise_gradient") == (1 if on_load else 2)
    compare(*fused_with_inputs(program), tier="wgmma", noise=noise(program, "wgmma"))


@SLOW
def test_applying_it_on_load_changes_only_the_order_of_sums():
    (*forward, op), inputs = fused_with_inputs(through_norm(Pair(24, 136, 100, stride=2)))
    fused, separate = (
        compare(forward + last, inputs, op.writes(), "wgmma", noise=noise([op], "wgmma"))
        for last in ([op], op.unfused())
    )
    for tensor in op.writes():
        require_close(tensor.name, fused[tensor], separate[tensor], 0, FP32_SUMS)


@SLOW
def test_a_block_goes_round_its_ring_several_times():
    lone = cuda_backend("wgmma", card=replace(CARD, multiprocessors=2))
    for pair in BOTTLENECKS, replace(BOTTLENECKS, stride=2), CONVNEXT:
        pair = replace(pair, size=(13, 14))
        check(pair.fprops(), on=lone)
        check(pair.gradients(), on=lone)


@SLOW
@pytest.mark.parametrize("kind, barrier", [
    ("fprop", "join_consumers();\n    Output"),
    ("fprop", "__syncwarp();  // every lane"),
    ("fprop", "wgmma_wait<0>();\n        fence_accumulators(narrow);"),
    ("gradients", "join_warpgroup(consumer);"),
    ("gradients", "fence_async_proxy();  // later"),
    ("gradients", "wgmma_wait<1>();"),
    ("gradients", "wgmma_wait<0>();"),
    ("through a norm", "fence_async_proxy();\n        join"),
    ("through a norm", "join_consumers();"),
])  # fmt: skip
def test_the_emulator_sees_a_missing_barrier(kind, barrier, tmp_path):
    """Each case removes the first statement of its text."""
    pair = replace(CONVNEXT if kind == "fprop" else BOTTLENECKS, size=(13, 14))
    lone = cuda_backend("wgmma", card=replace(CARD, multiprocessors=2))
    file = f"conv/sm90/{'fprop' if kind == 'fprop' else 'gradients'}_back_to_back.cu"
    with planted_fault(tmp_path, file, barrier, barrier.partition(";")[2]):
        if kind == "through a norm":
            program, inputs = fused_with_inputs(through_norm(pair))
            compare(program, inputs, tier="wgmma", noise=noise(program, "wgmma"), on=lone)
        else:
            check(pair.fprops() if kind == "fprop" else pair.gradients(), on=lone)


@SLOW
def test_other_tiers_run_the_parts():
    check(BOTTLENECKS.fprops(), "mma-fp16")
    check(replace(BOTTLENECKS, shortcut=8, stride=2).gradients(), "mma-fp16")


@SLOW
def test_there_are_no_bank_conflicts():
    op = BOTTLENECKS.fprops()
    forward = bank_conflicts([op], inputs_of(op), "wgmma", **tolerances(op))
    program, inputs = fused_with_inputs(through_norm(BOTTLENECKS))
    backward = bank_conflicts(program, inputs, "wgmma", noise=noise(program, "wgmma"))
    assert forward["fprop_back_to_back"] == backward["gradients_back_to_back"] == 0


@SLOW
def test_nothing_spills():
    fprops = [pair.fprops() for pair in (BOTTLENECKS, WIDEST, CONVNEXT)]
    gradients = BOTTLENECKS.gradients(), CONVNEXT.gradients(), through_norm(BOTTLENECKS)[-1]
    require_registers_only([*fprops, *gradients], [HOPPER])
