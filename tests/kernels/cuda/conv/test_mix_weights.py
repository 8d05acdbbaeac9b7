"""Sparse and learned mixing of feature maps."""

import numpy as np
import pytest

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor
from tests.kernels.samples import generator, normal, quickly_bf16, unpadded


def mixing_of(learned, padded=(-1,)):
    weights = Tensor("weights", (1, 6, 37, 11), Real.FULL, (-2, -1))
    connected = unpadded("connected", (37, 11), np.uint8)
    mix = Tensor("mix", connected.shape, Real.FULL, padded) if learned else None
    d_mixed, d_weights, d_mix = *map(weights.like, ("d_mixed", "d_weights")), mix and mix.like("d")
    program = [
        ops.MixWeights(weights, connected, mix, weights.like("mixed", Real.WORKING)),
        ops.MixWeightsGradient(weights, connected, mix, d_mixed, d_weights, d_mix),
    ]
    table = generator(connected).random(connected.shape) < 0.6
    return program, normal(weights, mix, d_mixed) | {connected: table}


@quickly_bf16
@pytest.mark.parametrize(("learned", "padded"), [(False, ()), (True, ()), (True, (-2, -1))])
def test_mixing(check, learned, padded):
    check(*mixing_of(learned, padded))
