"""Convolution as a product of spectra."""

import pytest

from cudacnn.kernels import ops
from tests.kernels.harness import require_cufft
from tests.kernels.programs import FFT_IMAGES, fft_conv_of
from tests.kernels.samples import in_bf16_first

VOLUMES = (
    (2, 4, 7, 6, 10),
    (2, 2, 3, 3, 2),
    ops.Window((2, 3, 2), (2, 2, 3), (0, 1, 1), (1, 2, 1)),
    (4, 9, 9),
)


@in_bf16_first
@pytest.mark.parametrize("case", [pytest.param(FFT_IMAGES, marks=pytest.mark.slow), VOLUMES])
def test_fft_conv(check, case):
    require_cufft()
    check(*fft_conv_of(*case))
