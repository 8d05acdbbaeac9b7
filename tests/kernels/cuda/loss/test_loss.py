"""Losses and their gradients."""

import numpy as np
import pytest

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real
from tests.kernels.samples import (
    generator,
    maps,
    normal,
    quickly_bf16,
    step_of,
    targets_of,
    unpadded,
)


def loss_of(count, classes, **options):
    logits = maps("logits", (count, classes), Real.FULL)
    values = 30 + 4 * normal(logits)[logits].reshape(count, classes)
    values[0, -1] = values[0].max()  # a tie, which the first wins
    labels = np.stack([values.argmax(1), np.arange(count) % classes], axis=1)
    labels[1, 0] = values[1].argmin()
    weights = np.where(np.arange(count)[:, None] < count - 1, [0.2, 0.05], 0)
    targets, log = targets_of(count, labels=labels, weights=weights), unpadded("log", (3, count, 2))
    d_logits = logits.like("d_logits", Real.WORKING)
    op = ops.Loss(logits, targets, step_of(slot=1), d_logits, log, **options)
    return [op], {logits: values.reshape(logits.shape)} | normal(log)


@quickly_bf16
@pytest.mark.parametrize("classes", [2, 1001, 20_000])
def test_cross_entropy(check, classes):
    check(*loss_of(4, classes, smoothing=0.1, weight=0.3))


@quickly_bf16
def test_squared_error(check):
    check(*loss_of(4, 11, kind="mse", smoothing=0.1))


@quickly_bf16
@pytest.mark.parametrize("live", [3, 0])
def test_sparsity_penalty(check, live):
    x, log = maps("x", (4, 3, 5, 11)), unpadded("log", (3, 11))
    targets = targets_of(4, weights=[0.2, 0.05])
    op = ops.SparsityPenalty(x, targets, step_of(live=live, slot=2), x.like("dx"), log, 0.1, 3.0)
    check([op], {x: generator(x).random(x.shape)} | normal(log))
