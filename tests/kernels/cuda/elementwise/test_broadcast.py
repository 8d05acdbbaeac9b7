"""Broadcasts and reductions, over each kind of axis."""

import pytest

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor
from tests.kernels.samples import in_bf16_first, normal

LARGE = (3, 2, 5, 7, 19)
SMALL = {
    "a gate for each channel": (3, 1, 1, 1, 19),
    "a mask for each image": (3, 1, 1, 1, 1),
    "a map for each position": (1, 2, 5, 7, 19),
    "a value for each pixel": pytest.param((3, 2, 5, 7, 1), marks=pytest.mark.slow),
    "alternate axes": pytest.param((1, 2, 1, 7, 1), marks=pytest.mark.slow),
    "one number": pytest.param((1, 1, 1, 1, 1), marks=pytest.mark.slow),
    "the same shape": pytest.param(LARGE, marks=pytest.mark.slow),
}


@in_bf16_first
@pytest.mark.parametrize("shape", SMALL.values(), ids=SMALL)
def test_broadcast_and_reduce(check, shape):
    small = Tensor("small", shape, Real.FULL if shape[0] == 1 else Real.WORKING)
    large, addend, y, repeated = (Tensor(name, LARGE) for name in ("large", "addend", "y", "copy"))
    program = [
        ops.Broadcast(small, y, large, addend, 0.5),
        ops.Broadcast(small, repeated),
        ops.Reduce(large, small.like("dot"), addend, 0.5),
        ops.Reduce(large, small.like("sum")),
    ]
    check(program, normal(small, large, addend))
