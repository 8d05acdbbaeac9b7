"""Convolution as a product of spectra."""

import math

import numpy as np
import pytest

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor
from tests.kernels.harness import require_cufft
from tests.kernels.samples import maps, normal, quickly_bf16, unpadded


def fft_conv_of(shape, output, window, grid):
    x, y = maps("x", shape), maps("y", output)
    weights = Tensor("weights", (1, window.taps, x.channels, y.channels), padded=(-2, -1))
    planes = {"x_spectrum": shape[0] * x.channels, "weight_spectrum": math.prod(weights.shape[2:])}
    spectra = [unpadded(k, ops.spectrum_shape(n, grid), np.complex64) for k, n in planes.items()]
    dy, dx, d_weights = y.like("dy"), x.like("dx"), weights.like("d_weights", Real.FULL)
    program = [
        ops.FftConv(x, weights, y, window, grid, *spectra),
        ops.FftConvGradient(*spectra, dy, dx, d_weights, window, grid),
    ]
    return program, normal(x, weights, dy)


IMAGES = ((5, 6, 7, 3), (5, 6, 7, 9), ops.Window((1, 3, 5), padding=(0, 1, 2)), (1, 8, 12))
VOLUMES = (
    (2, 4, 7, 6, 10),
    (2, 2, 3, 3, 2),
    ops.Window((2, 3, 2), (2, 2, 3), (0, 1, 1), (1, 2, 1)),
    (4, 9, 9),
)


@quickly_bf16
@pytest.mark.parametrize("case", [pytest.param(IMAGES, marks=pytest.mark.slow), VOLUMES])
def test_fft_conv(check, case):
    require_cufft()
    check(*fft_conv_of(*case))
