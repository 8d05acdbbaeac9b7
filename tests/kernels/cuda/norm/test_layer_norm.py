"""Layer norm, with a row to a thread, to a part of a warp and to a block."""

import pytest

from cudacnn.kernels import ops
from tests.kernels.samples import in_all_precisions, in_bf16_first, maps, normal, vectors

SHAPES = [
    (3, 9, 11, 96),
    (2, 5, 771),
    *(pytest.param(s, marks=pytest.mark.slow) for s in [(5, 41, 29, 13), (2, 7, 768), (3, 1)]),
]


@in_bf16_first
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_layer_norm_and_its_gradient(check, shape):
    x, y, dy, dx, addend = (maps(name, shape) for name in ("x", "y", "dy", "dx", "addend"))
    gamma, beta, d_gamma, d_beta = vectors("gamma beta d_gamma d_beta", x.channels)
    program = [
        ops.LayerNorm(x, gamma, beta, y, 1e-3),
        ops.LayerNormGradient(x, gamma, dy, dx, d_gamma, d_beta, 1e-3),
        ops.LayerNormGradient(x, gamma, dy, dx.like("sum"), None, None, 1e-3, addend),
    ]
    check(program, normal(x, dy, gamma, beta, addend))


@in_all_precisions
def test_a_large_mean_does_not_swamp_the_variance(check):
    x, y, dy, dx = (maps(name, (3, 5, 43)) for name in ("x", "y", "dy", "dx"))
    inputs = normal(x, dy)
    inputs[x] += 100
    gradient = ops.LayerNormGradient(x, None, dy, dx, None, None, 1e-6)
    check([ops.LayerNorm(x, None, None, y, 1e-6), gradient], inputs, noise=3e-5)
