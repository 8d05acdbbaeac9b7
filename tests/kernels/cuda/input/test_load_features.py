"""Making a batch from cached features."""

import pytest

from tests.kernels.programs import load_features_of
from tests.kernels.samples import in_all_precisions


@in_all_precisions
@pytest.mark.parametrize("shape, column", [((3, 2, 3, 11), 5), ((50, 3, 3, 16), 0)])
def test_load_features(check, shape, column):
    check(*load_features_of(shape, column))
