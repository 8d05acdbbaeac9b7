"""Losses and their gradients."""

import pytest

from cudacnn.kernels import ops
from tests.kernels.programs import loss_of
from tests.kernels.samples import (
    generator,
    in_bf16_first,
    maps,
    normal,
    step_of,
    targets_of,
    unpadded,
)


@in_bf16_first
@pytest.mark.parametrize("classes", [2, 1001, 20_000])
def test_cross_entropy(check, classes):
    check(*loss_of(4, classes, smoothing=0.1, weight=0.3))


@in_bf16_first
def test_squared_error(check):
    check(*loss_of(4, 11, kind="mse", smoothing=0.1))


@in_bf16_first
@pytest.mark.parametrize("live", [3, 0])
def test_sparsity_penalty(check, live):
    x, log = maps("x", (4, 3, 5, 11)), unpadded("log", (3, 11))
    targets = targets_of(4, weights=[0.2, 0.05])
    op = ops.SparsityPenalty(x, targets, step_of(live=live, slot=2), x.like("dx"), log, 0.1, 3.0)
    check([op], {x: generator(x).random(x.shape)} | normal(log))
