import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops
from tests.kernels.folding import filters, gradient_of, statistics_gradient_of, statistics_of
from tests.kernels.forced_tiles import forced_on_hopper, wgmma_tile
from tests.kernels.harness import BF16_ROUNDING, TARGETS, bank_conflicts, compare
from tests.kernels.pointwise import RELU
from tests.kernels.samples import maps, normal, require_registers_only, vectors

OTHER_TIERS = [pytest.param(tier, marks=pytest.mark.slow) for tier in ("plain", "mma-fp16")]
in_each_tier = pytest.mark.parametrize("tier", ["mma", *OTHER_TIERS])


@in_each_tier
@pytest.mark.parametrize(
    "shape, outputs, live", [((5, 9, 13, 19), 43, 4), ((3, 10, 9, 140), 16, 3)]
)
def test_statistics_come_from_the_live_images(tier, shape, outputs, live):
    op, inputs = statistics_of(shape, outputs, live)
    inputs[op.x][live:] = np.nan
    compare([op], inputs, tier=tier, noise=1e-4)


@in_each_tier
def test_the_statistics_take_in_the_norm_and_relu_before_them(tier):
    op, inputs = statistics_of((5, 6, 7, 76), 16, 4)
    scale, shift = vectors("input_scale input_shift", 76)
    norm = ops.Pointwise(op.x.like("z"), op.x, scale, shift, function=RELU)
    del inputs[op.x]
    # The device takes them of x as it was rounded.
    noise = dict.fromkeys(op.writes(), BF16_ROUNDING)
    compare(
        [replace(op, producer=norm)], inputs | normal(norm.x, scale, shift), tier=tier, noise=noise
    )


@pytest.mark.parametrize("live", [0, 1])
def test_under_two_values_leave_the_running_statistics_alone(live):
    op, inputs = statistics_of((2, 19), 24, live)
    results = compare([op], inputs, [op.inverse_std, op.running_mean, op.running_variance])
    np.testing.assert_allclose(results[op.inverse_std], op.epsilon**-0.5, 1e-5)
    for running in op.running_mean, op.running_variance:
        np.testing.assert_array_equal(results[running], inputs[running].astype(np.float32))


def test_an_input_that_overflowed_leaves_the_running_statistics_alone():
    op, inputs = statistics_of((4, 3, 3, 8), 16, 4)
    inputs[op.x][1, 0, 2, 1, 5] = np.inf
    results = compare([op], inputs, [op.running_mean, op.running_variance], "mma-fp16")
    for running, found in results.items():
        np.testing.assert_array_equal(found, inputs[running].astype(np.float32))


@pytest.mark.parametrize("channels", [24, 72])
def test_the_gram_matrix_has_no_bank_conflicts(channels):
    op, inputs = statistics_of((2, 9, 9, channels), 8, 2)
    assert bank_conflicts([op], inputs, noise=1e-4)["gram"] == 0


@in_each_tier
@pytest.mark.parametrize("groups", [1, 21])
def test_a_scale_applies_to_the_weights_and_to_their_gradient(tier, groups):
    op, inputs = gradient_of(filters("weights", 21, 21, taps=9, groups=groups))
    bare = replace(op, bias=None, mean=None, inverse_std=None, d_bias=None, d_shift=None)
    compare(
        [ops.ScaleWeights((op.weights,), (op.scale,), op.weights.like("scaled")), op],
        inputs,
        tier=tier,
    )
    compare([bare], inputs, tier=tier)


@pytest.mark.parametrize("tier", ["mma", "wgmma"])
def test_a_convolution_reads_two_sources_through_stacked_weights(tier):
    x, second = maps("x", (3, 5, 7, 72)), maps("second", (3, 5, 7, 21))
    weights = filters("weights", 72, 40), filters("second_weights", 21, 40)
    scales, stacked = vectors("scale second_scale", 40), filters("stacked", 72 + 21, 40)
    conv = ops.Conv(x, stacked, maps("y", (3, 5, 7, 40)), ops.Window(), second_source=second)
    with forced_on_hopper(tier, wgmma_tile(64, 64, 1)):
        program = [ops.ScaleWeights(weights, tuple(scales), stacked), conv]
        compare(program, normal(x, second, *weights, *scales), tier=tier, noise=BF16_ROUNDING)


@in_each_tier
@pytest.mark.parametrize("channels, outputs", [(11, 24), (70, 200)])
def test_the_gradient_goes_through_the_statistics(tier, channels, outputs):
    op, inputs = statistics_gradient_of(channels, outputs)
    compare(
        [op],
        inputs,
        tier=tier,
        noise=dict.fromkeys([op.dgrad_weights, op.dgrad_bias], 2 * BF16_ROUNDING),
    )
    compare([replace(op, dgrad_weights=None, dgrad_bias=None)], inputs, tier=tier)


def test_the_dgrad_bias_cancels_the_means_for_the_weights_as_they_are_stored():
    op, inputs = statistics_gradient_of(11, 24)
    results = compare([op], inputs, noise=2 * BF16_ROUNDING)
    means = np.concatenate([inputs[op.raw_bias] / 150, inputs[op.input_mean]])
    products = results[op.dgrad_weights][0, 0] @ means
    np.testing.assert_allclose(results[op.dgrad_bias], -products, atol=1e-5 * abs(products).max())


@pytest.mark.slow
def test_no_kernel_spills():
    kinds = (75, "mma-fp16"), (89, "mma"), (90, "plain"), (90, "wgmma"), (120, "mma")
    targets = [target for target in TARGETS if (target.capability, target.tier) in kinds]
    narrow, wide = (statistics_of((2, 9, 9, channels), 16, 2)[0] for channels in (24, 72))
    require_registers_only([narrow, wide, statistics_gradient_of(11, 24)[0]], targets)
