"""Normalising, pooling and activating in one pass, its gradient, and batch statistics."""

from typing import get_args

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.ops import IDENTITY, Function, Pooling, Window
from cudacnn.kernels.tensor import Real
from tests.emulator import CARD, cuda_backend
from tests.kernels.harness import BF16_ROUNDING, FP32_SUMS, TARGETS, bank_conflicts, compare
from tests.kernels.pointwise import (
    GELU,
    POOL_2X2,
    POOL_3X3,
    RELU,
    batch_norm_program,
    layer,
    statistics_of,
)
from tests.kernels.samples import (
    in_all_precisions,
    in_bf16_first,
    maps,
    normal,
    positive,
    step_of,
)


def channel_inputs(op):
    return normal(op.gamma, op.beta, op.running_mean) | positive(op.running_variance)


def batch_norm(*arguments, **options):
    statistics, forward, backward = program = batch_norm_program(*arguments, **options)
    return program, channel_inputs(statistics) | normal(forward.x, forward.addend, backward.dy)


def function_case(name):
    default = name in ("leaky_relu", "gelu", "log")
    return pytest.param(name, marks=() if default else pytest.mark.slow)


@in_bf16_first
@pytest.mark.parametrize("name", [function_case(name) for name in get_args(ops.FunctionName)])
def test_functions_and_dropout(check, name):
    function = Function(name, a=0.25, b=0.75) if name != "identity" else IDENTITY
    forward, backward = layer((3, 2, 5, 11), function=function, dropout=0.3, dtype=Real.FULL)
    draw = positive if name in ("log", "sqrt", "reciprocal") else normal
    check([forward, backward], draw(forward.x) | normal(backward.dy))


POOLS = {
    "leftover row": ("max", POOL_2X2, (3, 5, 6, 9), (3, 2, 3, 9)),
    "overlapping": ("min", POOL_3X3, (2, 7, 6, 20), (2, 4, 4, 20)),
    "overlapping, unpadded": ("max", Window((1, 3, 3), (1, 2, 2)), (2, 9, 12, 8), (2, 4, 6, 8)),
    "padded pairs": (
        "average",
        Window((1, 2, 3), (1, 2, 2), (0, 1, 1)),
        (2, 2, 6, 9, 3),
        (2, 2, 4, 5, 3),
    ),
    "clipped volume": (
        "average",
        Window((2, 3, 2), (1, 2, 3), (1, 1, 1), (1, 2, 1)),
        (2, 3, 7, 6, 3),
        (2, 4, 3, 3, 3),
    ),
    "dilated": ("max", Window((1, 2, 3), dilation=(1, 3, 2)), (2, 9, 9, 5), (2, 6, 5, 5)),
    "global": ("sum", Window((1, 7, 5)), (2, 7, 5, 24), (2, 24)),
    "wide argmax": ("max", Window((1, 17, 16), padding=(0, 1, 0)), (1, 17, 16, 3), (1, 2, 1, 3)),
}


@in_bf16_first
@pytest.mark.parametrize("case", POOLS)
def test_pooling(check, case):
    mode, window, shape, pooled = POOLS[case]
    forward, backward = layer(shape, pooled, Pooling(mode, window), RELU, dropout=0.2)
    with_ties = np.round(2 * normal(forward.x)[forward.x]) + 2 * (mode == "min")
    check([forward, backward], {forward.x: with_ties} | normal(backward.dy))


@pytest.mark.parametrize("side", [2, 6])
def test_max_pooling_passes_on_a_nan(side):
    forward, _ = layer((1, side, side, 3), (1, 3), Pooling("max", Window((1, side, side))), RELU)
    inputs = normal(forward.x)
    inputs[forward.x][0, 0, 1, 0, 1] = np.nan
    assert np.isnan(compare([forward], inputs, [forward.y])[forward.y]).sum() == 1


NORMS = {
    "relu": ((5, 3, 4, 13), 4, None, None, RELU),
    "no live image": ((5, 3, 4, 13), 0, None, None, RELU),
    "gelu, two blocks wide": ((3, 2, 3, 150), 3, None, None, GELU),
    "whole rows of 32 packs": ((2, 2, 3, 256), 2, None, None, RELU),
    "stem": ((3, 6, 5, 10), 2, (3, 3, 3, 10), Pooling("max", POOL_3X3), RELU),
    "averaged volume": ((2, 2, 4, 4, 3), 2, (2, 2, 2, 2, 3), Pooling("average", POOL_2X2), RELU),
}


@in_bf16_first
@pytest.mark.parametrize("case", NORMS)
def test_batch_norm(check, case):
    check(*batch_norm(*NORMS[case]))


@in_all_precisions
@pytest.mark.parametrize("function", [RELU, pytest.param(GELU, marks=pytest.mark.slow)])
def test_batch_norm_with_a_residual(check, function):
    program, inputs = batch_norm((4, 3, 5, 21), 3, function=function, residual=True)
    check(program, inputs, noise={program[-1].dx: BF16_ROUNDING})  # made from the stored d_addend


def test_an_addend_that_needs_no_gradient_still_counts_in_the_derivative():
    (*forward, backward), inputs = batch_norm((4, 3, 5, 21), 3, function=RELU, residual=True)
    compare([*forward, replace(backward, d_addend=None)], inputs)


def test_sums_have_no_bank_conflicts():
    assert not any(bank_conflicts(*batch_norm((4, 8, 8, 64), 3, function=RELU)).values())


@pytest.mark.parametrize("tier", ["plain", "mma"])
def test_blocks_that_loop_over_several_unrolled_tiles(tier):
    program, inputs = batch_norm((9, 11, 9, 120), 7, function=RELU)
    backend = cuda_backend(tier, card=replace(CARD, multiprocessors=1))
    for op in program:
        launch = calls(op, backend.target)[0]
        _, _, tiles, *_ = launch.arguments
        assert launch.grid[1] < tiles and (launch.defines["UNROLL"] > 1 or tier == "plain")
    compare(program, inputs, tier=tier, on=backend)


@in_bf16_first
def test_batch_norm_without_gamma_or_beta(check):
    (statistics, forward, backward), inputs = batch_norm((5, 3, 4, 13), 4, function=RELU)
    statistics = replace(statistics, gamma=None, beta=None)
    backward = replace(backward, scaling=replace(backward.scaling, d_scale=None), d_shift=None)
    check([statistics, forward, backward], inputs)


@in_bf16_first
def test_frozen_batch_norm_takes_one_pass(check):
    (statistics, forward, backward), inputs = batch_norm((5, 3, 4, 13), 4, function=RELU)
    given = (statistics.gamma, statistics.beta, statistics.mean, statistics.running_variance)
    made = (statistics.inverse_std, statistics.scale, statistics.shift)
    backward = replace(backward, scaling=replace(backward.scaling, step=None))
    assert len(calls(backward, TARGETS[0])) == 2
    program = [ops.FrozenStatistics(*given, *made, epsilon=1e-3), forward, backward]
    check(program, inputs | normal(statistics.mean))


@in_bf16_first
@pytest.mark.parametrize(("pooled", "window"), [((3, 3), POOL_2X2), ((1, 1), Window((1, 6, 6)))])
def test_moments_of_the_pooled_output(check, pooled, window):
    forward, _ = layer((4, 6, 6, 19), (4, *pooled, 19), Pooling("max", window))
    statistics = statistics_of(forward.y, step_of(live=3))
    inputs = channel_inputs(statistics)
    check(
        [replace(forward, statistics=statistics)], inputs | normal(forward.x), noise=FP32_SUMS * 4
    )


def test_moments_are_those_of_the_stored_values():
    forward, _ = layer((4, 2, 2, 5), function=Function("sigmoid"))
    statistics = statistics_of(forward.y, step_of(live=3))
    inputs = channel_inputs(statistics)
    outputs = [forward.y, statistics.mean]
    program, inputs = [replace(forward, statistics=statistics)], inputs | normal(forward.x)
    y, mean = compare(program, inputs, outputs, noise=BF16_ROUNDING).values()
    np.testing.assert_allclose(mean, y[:3].mean((0, 1, 2, 3)), FP32_SUMS)


@in_bf16_first
def test_statistics_of_one_value_leave_the_running_ones(check):
    x = maps("x", (3, 5))
    statistics = statistics_of(x, step_of(live=1))
    inputs = channel_inputs(statistics) | normal(x)
    inputs[x][1:] = np.nan  # in images that are not live
    check([statistics], inputs)


def test_thousands_of_partial_sums_get_an_extra_stage():
    x = maps("x", (2100, 4, 4, 128), Real.FULL)
    statistics = statistics_of(x, step_of(live=2090))
    inputs = channel_inputs(statistics)
    backend = cuda_backend("plain", card=replace(CARD, multiprocessors=2000))
    assert "finish_sums" in [call.kernel for call in calls(statistics, backend.target)]
    compare([statistics], inputs | normal(x), tier="plain", on=backend)
