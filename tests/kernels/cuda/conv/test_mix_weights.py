"""Sparse and learned mixing of feature maps."""

import pytest

from tests.kernels.programs import mixing_of
from tests.kernels.samples import in_bf16_first


@in_bf16_first
@pytest.mark.parametrize(("learned", "padded"), [(False, ()), (True, ()), (True, (-2, -1))])
def test_mixing(check, learned, padded):
    check(*mixing_of(learned, padded))
