"""Gradient accumulation, clipping, dual-free SDCA and the all-reduce."""

import numpy as np
import pytest

from cudacnn.kernels import ops, records
from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.tensor import Arena, Real, Tensor
from tests.kernels.harness import TARGETS
from tests.kernels.samples import arena, in_bf16_first, normal, record, step_of, vectors


@in_bf16_first
@pytest.mark.parametrize("keep", [0, 1])
def test_accumulate(check, keep):
    gradients, totals = arena("gradients"), arena("totals")
    inputs = normal(*gradients.parts, *totals.parts)
    inputs[totals.parts[0]].flat[0] = np.nan  # which a new sum must forget
    check([ops.Accumulate(gradients, totals, step_of(keep=keep))], inputs)


@in_bf16_first
@pytest.mark.parametrize(("norm", "exactly"), [(2, False), (500, False), (500, True)])
def test_clip_grad_norm(check, norm, exactly):
    gradients = Arena([*vectors("long", 30_001), *vectors("short", 3)])
    check([ops.ClipGradNorm(gradients, norm, exactly)], normal(*gradients.parts))


@in_bf16_first
def test_dual_step(check):
    gradient = arena("gradients").parts[0]
    duals = Tensor("duals", (3, *gradient.shape), Real.FULL, gradient.padded)
    rates = record("rates", records.RATE, (2,), rate=[0.1, 0.3])
    check([ops.DualStep(gradient, duals, step_of(batch=1), rates, 1, 0.7)], normal(gradient, duals))


def test_all_reduce_spans_its_parts_and_the_gap_between():
    _, bias, filters = arena("gradients").parts
    (collective,) = calls(ops.AllReduce((bias, filters)), TARGETS[0])
    assert (collective.first, collective.count) == (bias, 128 + 8 * 8)
