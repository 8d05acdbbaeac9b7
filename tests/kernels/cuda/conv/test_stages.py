"""The epilogue's stages that a folded batch norm needs, against NumPy."""

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.ops.convolution import ThroughStatistics
from cudacnn.kernels.records import STEP
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers.plan.fusion.residuals import mask_of
from tests.kernels.convolutions import Layer, random_inputs
from tests.kernels.forced_tiles import forced_on_hopper, wgmma_tile
from tests.kernels.harness import PRECISIONS, ROUNDING, as_stored, backends, require_close, run_on
from tests.kernels.pointwise import RELU

TIERS = ["mma", "wgmma", pytest.param("mma-fp16", marks=pytest.mark.slow)]


def run(op, inputs, tier):
    """What the operation writes. `inputs` are rounded in place, as the device stores them."""
    inputs |= {tensor: as_stored(tensor, array, tier) for tensor, array in inputs.items()}
    with forced_on_hopper(tier, wgmma_tile(64, 64, 1)):
        return run_on(backends(tier)[0], [op], inputs, op.writes()).values()


@pytest.mark.parametrize("tier", TIERS)
def test_fprop_saves_a_mask(tier):
    layer = Layer(3, (5, 7), 16, 76, 1)
    op = layer.forward(addend=layer.y.like("addend"), function=RELU, mask=mask_of(layer.y))
    y, mask = run(op, random_inputs([op]), tier)
    assert (mask == np.packbits(y > 0, -1, "little")).all() and 0.4 < (y > 0).mean() < 0.6


@pytest.mark.parametrize("tier", TIERS)
def test_dgrad_with_a_second_source_a_subsampled_addend_and_a_mask(tier):
    layer = Layer(3, (5, 7), 20, 72, 1)
    step, bias = Tensor("step", (1,), STEP, ()), Tensor("bias", (20,), Real.FULL)
    op = replace(
        layer.input_gradient(addend=Tensor("addend", (3, 1, 3, 4, 20)), addend_stride=2),
        weights=Tensor("weights", (1, 1, 20, 72 + 20), padded=(-2, -1)),
        activation=ops.ActivationBackward(RELU, mask=mask_of(layer.x)),
        through_statistics=ThroughStatistics(layer.x, bias, step),
    )
    rng = np.random.default_rng(0)
    inputs = {t: rng.standard_normal(t.shape) for t in op.reads() if isinstance(t.dtype, Real)}
    positive = rng.random(layer.x.shape) < 0.5
    inputs[op.activation.mask] = np.packbits(positive, -1, "little")
    inputs[step] = np.zeros(1, STEP)
    inputs[step]["live"] = 2
    [dx] = run(op, inputs, tier)

    both = np.concatenate([inputs[op.dy], inputs[layer.x]], -1)
    expected = both @ inputs[op.weights][0, 0].T + inputs[bias]
    expected[:, :, ::2, ::2] += inputs[op.addend]
    expected[2:] = 0
    require_close("dx", dx, expected * positive, ROUNDING[PRECISIONS[tier]], 1e-5)
