"""Dynamic loss scaling: the scale's rules, and what a skipped step leaves alone."""

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops, records
from cudacnn.kernels.tensor import Arena, Real, Tensor
from tests.kernels.harness import compare
from tests.kernels.pointwise import statistics_of
from tests.kernels.programs import loss_of, orthogonalize, update_of
from tests.kernels.samples import (
    arena,
    generator,
    loss_scale_of,
    maps,
    normal,
    positive,
    record,
    step_of,
    targets_of,
    unpadded,
    vectors,
)

LAST_GOOD_STEP = ops.LOSS_SCALE_GROWTH_STEPS - 1
FP16 = {"tier": "mma-fp16"}


# States are (scale, good steps, bad steps, skipped steps).
@pytest.mark.parametrize("before, gradient, after", [
    ((8, 5, 2, 3), 1, (8, 6, 0, 3)),
    ((8, LAST_GOOD_STEP, 0, 3), 1, (16, 0, 0, 3)),
    ((2**32, LAST_GOOD_STEP, 0, 0), 1, (2**32, 0, 0, 0)),
    ((8, LAST_GOOD_STEP, 0, 3), np.inf, (4, 0, 1, 4)),
    ((1, 0, 2, 3), np.nan, (1, 0, 3, 4)),
])  # fmt: skip
def test_the_scale_follows_the_overflows(before, gradient, after):
    gradients = Arena([*vectors("short", 3), *vectors("long", 30_001)])
    state, long = loss_scale_of(), gradients.parts[1]
    inputs = normal(*gradients.parts) | {state: np.array([before], records.LOSS_SCALE)}
    inputs[long][-1] = gradient
    results = compare([ops.UnscaleGradients(gradients, state)], inputs, **FP16)
    assert results[state].item() == after
    expected = np.nan_to_num(inputs[long], posinf=0) / before[0]
    np.testing.assert_array_equal(results[long], expected.astype(np.float32))


def test_the_scale_multiplies_gradients_but_not_the_logged_losses():
    (loss,), inputs = loss_of(4, 11)
    x, log = maps("x", (4, 3, 5, 11)), unpadded("log", (3, 11))
    targets = targets_of(4, weights=[0.2, 0.05])
    penalty = ops.SparsityPenalty(x, targets, step_of(live=3), x.like("dx"), log, 0.1, 3.0)
    inputs |= {x: generator(x).random(x.shape)} | normal(log)
    plain, scaled = (
        compare([replace(op, loss_scale=state) for op in (loss, penalty)], inputs, tier="plain")
        for state in (None, loss_scale_of(1024))
    )
    for tensor, factor in (loss.d_logits, 1024), (penalty.dx, 1024), (loss.log, 1), (log, 1):
        np.testing.assert_array_equal(scaled[tensor], factor * plain[tensor])


@pytest.mark.parametrize("bad_steps", [0, 1])
def test_only_a_step_without_an_overflow_changes_the_state(bad_steps):
    state = loss_scale_of(bad_steps=bad_steps)
    update, inputs = update_of((ops.Rule("adamw", 1, 0.2),) * 3, averages=True)
    muon, gradient = orthogonalize([(1, 9, 13, 21)], 1), arena("sdca").parts[0]
    duals = Tensor("duals", (3, *gradient.shape), Real.FULL, gradient.padded)
    rates = record("rates", records.RATE, (2,), rate=0.1, momentum=0.5, renormalize=1)
    dual = ops.DualStep(gradient, duals, step_of(batch=1), rates, 1, 0.7)
    program = [replace(op, rates=rates, loss_scale=state) for op in (update, muon, dual)]
    inputs |= normal(gradient, duals, *muon.writes())
    watched = [*update.writes(), muon.matrices[0].value, muon.matrices[0].velocity, duals]
    results = compare(program, inputs, watched, tier="plain")
    unchanged = {np.array_equal(results[t], inputs[t].astype(np.float32)) for t in watched}
    assert unchanged == {bool(bad_steps)}


def test_a_channel_that_overflowed_keeps_its_running_statistics():
    x = maps("x", (4, 3, 3, 5))
    op = statistics_of(x, step_of(live=4))
    running = [op.running_mean, op.running_variance]
    inputs = normal(x, op.gamma, op.beta) | positive(*running)
    inputs[x][1, 0, 2, 2, 3] = np.inf
    results = compare([op], inputs, running, **FP16)
    for tensor in running:
        assert list(results[tensor] == inputs[tensor].astype(np.float32)) == [0, 0, 0, 1, 0]
