"""Batched Newton-Schulz against the NumPy back end."""

import numpy as np
import pytest

from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.ops import MuonMatrix, Orthogonalize
from cudacnn.kernels.records import RATE
from cudacnn.kernels.tensor import Arena, Real, Tensor
from tests.kernels.harness import TARGETS, compare, compile_everywhere

# Tall with padded inputs, wide, square and several tiles across, and depthwise.
SHAPES = ((1, 9, 13, 21), (1, 1, 20, 150), (1, 1, 72, 72), (1, 9, 1, 12))


def orthogonalize(shapes, iterations, in_arenas=True):
    kinds = [
        [Tensor(name, shape, Real.FULL, (-2, -1) if shape[2] > 1 else (-1,)) for shape in shapes]
        for name in ("value", "gradient", "velocity")
    ]
    if in_arenas:
        for offset, tensors in enumerate(kinds):
            Arena([Tensor("other", (200 * offset + 1,), Real.FULL), *tensors])
    matrices = (
        MuonMatrix(*three, i % 2, i < 2) for i, three in enumerate(zip(*kinds, strict=True))
    )
    return Orthogonalize(tuple(matrices), Tensor("rates", (2,), RATE, ()), iterations)


# Each iteration rounds X, A and B to bf16, and can multiply an earlier error by up to 3.4.
@pytest.mark.parametrize("tier, iterations, in_arenas, noise", [
    ("plain", 3, True, 1e-4), ("mma", 1, False, 1e-2), ("mma", 5, True, 8e-2),
])  # fmt: skip
def test_directions(tier, iterations, in_arenas, noise):
    op, random = orthogonalize(SHAPES, iterations, in_arenas), np.random.default_rng(0)
    inputs = {tensor: random.standard_normal(tensor.shape) for tensor in op.writes()}
    inputs[op.rates] = np.array([(0.1, 0.6, 1, 1), (0.1, 0.9, 1, 1)], RATE)
    compare([op], inputs, tier=tier, noise={matrix.gradient: noise for matrix in op.matrices})


def test_launches_do_not_grow_with_the_matrices():
    assert len(calls(orthogonalize(SHAPES * 10, 3), TARGETS[-1])) == 2 + 3 * 3


def test_compiles_without_spills():
    usages = compile_everywhere([orthogonalize(SHAPES, 1)], [TARGETS[0], TARGETS[-1]])
    assert usages and not any(usage.stack_bytes for usage in usages)
