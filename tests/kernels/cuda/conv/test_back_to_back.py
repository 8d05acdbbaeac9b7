"""The kernels that fuse a widening and a narrowing 1 x 1 convolution, against their parts."""

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.tensor import Real
from tests.emulator import CARD, cuda_backend
from tests.kernels.back_to_back import Pair
from tests.kernels.convolutions import random_inputs
from tests.kernels.harness import FP32_SUMS, TARGETS, bank_conflicts, compare
from tests.kernels.pointwise import GELU
from tests.kernels.samples import require_registers_only

(HOPPER,) = (target for target in TARGETS if target.tier == "wgmma")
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
    wide = op.unfused()[0].writes()
    inputs = {t: array for t, array in random_inputs(op.unfused()).items() if t not in wide}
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


@SLOW
@pytest.mark.parametrize("reverse", [False, True])
def test_a_block_goes_round_its_ring_several_times(reverse):
    lone = cuda_backend("wgmma", reverse=reverse, card=replace(CARD, multiprocessors=2))
    for pair in BOTTLENECKS, replace(BOTTLENECKS, stride=2), CONVNEXT:
        pair = replace(pair, size=(13, 14))
        check(pair.fprops(), on=[lone])
        check(pair.gradients(), on=[lone])


@SLOW
@pytest.mark.parametrize("tier", ["mma-fp16", "mma"])
def test_other_tiers_run_the_parts(tier):
    check(BOTTLENECKS.fprops(), tier)
    check(replace(BOTTLENECKS, shortcut=8, stride=2).gradients(), tier)


@SLOW
@pytest.mark.parametrize("op", [BOTTLENECKS.fprops(), BOTTLENECKS.gradients()], ids=type)
def test_there_are_no_bank_conflicts(op):
    conflicts = bank_conflicts([op], inputs_of(op), "wgmma", **tolerances(op))
    assert conflicts.get(calls(op, HOPPER)[0].kernel, 0) == 0


@SLOW
def test_nothing_spills():
    fprops = [pair.fprops() for pair in (BOTTLENECKS, WIDEST, CONVNEXT)]
    require_registers_only([*fprops, BOTTLENECKS.gradients(), CONVNEXT.gradients()], [HOPPER])
