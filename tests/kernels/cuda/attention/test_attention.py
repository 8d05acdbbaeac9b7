"""Attention's kernels, around the edges of their tiles and at the extremes of the softmax."""

import numpy as np
import pytest

from cudacnn.kernels.cuda.launch import calls
from tests.kernels.attention import attention_of
from tests.kernels.harness import ROUNDING, TARGETS, bank_conflicts, compare
from tests.kernels.samples import require_registers_only

slow = pytest.mark.slow
# The probabilities and their gradients are rounded once, as operands.
NOISE = {"plain": 1e-5, "mma": 2 * ROUNDING["bf16"], "mma-fp16": 2 * ROUNDING["fp16"]}
TIERS = ["mma", pytest.param("plain", marks=slow), pytest.param("mma-fp16", marks=slow)]
SHAPES = [  # images, tokens, heads, their size, and queries if fewer
    (2, 69, 2, 64),
    (2, 69, 2, 64, 1),
    *(pytest.param(s, marks=slow) for s in [(1, 261, 1, 64), (1, 64, 3, 64), (3, 1, 2, 24)]),
    pytest.param((1, 33, 1, 128), marks=slow),
]


def tolerances(program, tier):
    forward, gradient = program
    return {"noise": dict.fromkeys([forward.y, gradient.d_qkv], NOISE[tier])}


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention_and_its_gradient(shape, tier):
    program, inputs = attention_of(*shape)
    compare(program, inputs, tier=tier, **tolerances(program, tier))


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("queries", [37, 1])
def test_scores_past_the_range_of_exp(queries, sign, tier):
    program, inputs = attention_of(1, 37, 1, 64, queries)
    inputs[program[0].qkv][..., [0, 64]] = 40, 40 * sign  # adds 200 to each score, or takes it away
    results = compare(program, inputs, tier=tier, noise=10 * NOISE[tier])
    assert all(np.isfinite(result).all() for result in results.values())


def test_a_nan_stays_in_its_image_and_head():
    program, inputs = attention_of(2, 37, 2, 64)
    inputs[program[0].qkv][1, 0, 0, 0, 2 * 64] = np.nan  # in the first head's first key
    y = compare(program[:1], inputs, **tolerances(program, "mma"))[program[0].y]
    assert np.isnan(y[1, ..., :64]).all() and np.isnan(y).sum() == 37 * 64


def test_no_bank_conflicts():
    program, inputs = attention_of(1, 64, 1, 64)
    assert not any(bank_conflicts(program, inputs, **tolerances(program, "mma")).values())


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_memory_grows_with_the_tokens_and_not_with_their_square(target):
    program, _ = attention_of(1, 1374, 1, 128)
    for launch in (launch for op in program for launch in calls(op, target)):
        assert launch.shared_bytes <= target.shared_bytes
        assert max(getattr(each, "size", 0) for each in launch.arguments) == program[0].qkv.size


@slow
@pytest.mark.parametrize("size, targets", [(64, TARGETS[::3]), (128, TARGETS[4:7:2])])
def test_no_register_spills(size, targets):
    require_registers_only(attention_of(2, 149, 6, size)[0], targets)
