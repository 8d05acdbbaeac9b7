"""Convolutions and their gradients, in the plain and mma tiers, against the NumPy back end."""

import pytest

from tests.kernels.convolutions import Layer, random_inputs
from tests.kernels.harness import compare

AWKWARD = {
    "odd channels": Layer(3, (7, 5), 13, 21, 3, padding=1),
    "strided": Layer(2, (9, 8), 8, 24, 3, stride=2, padding=1),
    "strided past its taps": Layer(2, (7, 8), 16, 8, (1, 2), stride=(2, 3)),
    "dilated and strided": Layer(2, (11, 13), 8, 8, 3, (2, 3), (2, 4), (2, 2)),
    "volume": Layer(2, (5, 4, 6), 5, 9, (3, 2, 3), (2, 1, 2), (1, 0, 2), (1, 2, 1)),
    "unfolded stem": Layer(2, (14, 6), 21, 16, (7, 1), (2, 1), (3, 0)),
    "long filter": Layer(2, (1, 50), 3, 4, (1, 37), padding=(0, 9)),
    "padded past the filter": Layer(2, 3, 8, 8, 1, padding=2),
    "fully connected": Layer(5, (3, 2), 20, 10, (3, 2)),
}
SPARSE = {
    "depthwise": Layer(3, (7, 6), 12, 12, 3, padding=1, groups=12),
    "strided depthwise": Layer(3, (9, 8), 16, 16, 3, stride=2, padding=1, groups=16),
    "multiplied depthwise": Layer(2, 5, 5, 15, 2, groups=5),
    "wide groups": Layer(2, 5, 6, 32, 3, stride=2, padding=1, groups=2),
    "unshared": Layer(3, (5, 4), 3, 10, 3, stride=(2, 1), padding=1, unshared=True),
    "unshared depthwise": Layer(70, 3, 9, 9, 2, groups=9, unshared=True),
}


def check(program, tier, **options):
    return compare(program, random_inputs(program), tier=tier, **options)


@pytest.mark.parametrize("tier", ["plain", "mma"])
@pytest.mark.parametrize("name", AWKWARD | SPARSE)
def test_fused(name, tier):
    check((AWKWARD | SPARSE)[name].fused(), tier)


@pytest.mark.parametrize("tier", ["plain", "mma"])
@pytest.mark.parametrize("name", AWKWARD | SPARSE)
def test_bare(name, tier):
    check((AWKWARD | SPARSE)[name].bare(), tier)
