"""Losses and their gradients."""

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import constant
from tests.kernels.harness import BF16_ROUNDING, TARGETS
from tests.kernels.programs import loss_of, small_head_of
from tests.kernels.samples import (
    generator,
    in_bf16_first,
    maps,
    normal,
    require_registers_only,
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
@pytest.mark.parametrize(
    "inputs, classes, function, dropout", [(603, 10, "relu", 0.5), (19, 32, "identity", 0)]
)
def test_a_small_head_gives_what_its_parts_give(check, inputs, classes, function, dropout):
    (op,), values = small_head_of(inputs, classes, ops.Function(function), dropout)
    check([op], values, noise={op.dgrad.dx: BF16_ROUNDING})  # dgrad reads d_logits as rounded


def with_target_table(classes, kind):
    """Image 0 is right and image 1 is wrong. Some logits would overflow a naive sigmoid."""
    (op,), inputs = loss_of(4, classes, kind=kind, smoothing=0.1, weight=0.3)
    rng = generator(op.logits)
    logits = rng.normal(0, 4, (4, classes)) * [[1], [1], [40], [1]]
    if kind == "cross_entropy":
        table = rng.dirichlet(np.ones(classes), 5)
        logits[:2] = 5 * table[4], -5 * table[2]
    else:
        table = (rng.random((5, classes)) < 0.4).astype(float)
        logits[:2] = (table[[4, 2]] - 0.5) * abs(logits[:2])
        logits[1, -1] *= -1
    labels = np.array([[4, 1], [2, 2], [0, 3], [1, 4]])
    targets = targets_of(4, labels=labels, weights=[0.2, 0.05])
    op = replace(op, targets=targets, target_table=constant("target_table", table, (-1,)))
    return op, inputs | {op.logits: logits.reshape(op.logits.shape)}


@in_bf16_first
@pytest.mark.parametrize("kind", ["cross_entropy", "binary_cross_entropy"])
@pytest.mark.parametrize("classes", [3, 301])
def test_target_table(check, kind, classes):
    op, inputs = with_target_table(classes, kind)
    if (results := check([op], inputs)) is None:  # it was only compiled, and checked for spills
        return
    x = inputs[op.logits].reshape(4, 1, classes)
    rows = op.target_table.initial[op.targets.initial["labels"]]
    if kind == "cross_entropy":
        wanted, log_p = 0.9 * rows + 0.1 / classes, x - np.logaddexp.reduce(x, 2, keepdims=True)
        losses = -wanted * log_p
    else:
        wanted, log_p = 0.9 * rows + 0.05, -np.logaddexp(0, -x)
        losses = -wanted * log_p + (1 - wanted) * np.logaddexp(0, x)
    shares = 0.3 * np.array([0.2, 0.05])
    log, gradient = results[op.log][1], results[op.d_logits].reshape(4, classes)
    np.testing.assert_allclose(log[:, 0], losses.sum(2) @ shares, 1e-4)
    np.testing.assert_allclose(gradient, shares @ (np.exp(log_p) - wanted), 1e-2, 1e-6)
    assert log[:2, 1].tolist() == [1, 0]


def test_a_target_table_compiles_without_spills():
    kinds = "cross_entropy", "binary_cross_entropy"
    program = [with_target_table(301, kind)[0] for kind in kinds]
    require_registers_only(program, [TARGETS[0], TARGETS[-1]])


@in_bf16_first
@pytest.mark.parametrize("live", [3, 0])
def test_sparsity_penalty(check, live):
    x, log = maps("x", (4, 3, 5, 11)), unpadded("log", (3, 11))
    targets = targets_of(4, weights=[0.2, 0.05])
    op = ops.SparsityPenalty(x, targets, step_of(live=live, slot=2), x.like("dx"), log, 0.1, 3.0)
    check([op], {x: generator(x).random(x.shape)} | normal(log))
