"""Batched Newton-Schulz against the CPU back end."""

import numpy as np
import pytest

from cudacnn.kernels.cuda.launch import calls
from tests.kernels.harness import TARGETS, compare
from tests.kernels.programs import orthogonalize
from tests.kernels.samples import require_registers_only

# Tall with padded inputs, wide, square and several tiles across, and depthwise.
SHAPES = ((1, 9, 13, 21), (1, 1, 20, 150), (1, 1, 72, 72), (1, 9, 1, 12))


# Each iteration rounds X, A and B to bf16, and can multiply an earlier error by up to 3.4.
@pytest.mark.parametrize("tier, iterations, in_arenas, noise", [
    ("plain", 3, True, 1e-4), ("mma", 1, False, 1e-2), ("mma", 5, True, 8e-2),
    ("mma-fp16", 5, True, 1e-2),
])  # fmt: skip
def test_directions(tier, iterations, in_arenas, noise):
    op, random = orthogonalize(SHAPES, iterations, in_arenas), np.random.default_rng(0)
    inputs = {tensor: random.standard_normal(tensor.shape) for tensor in op.writes()}
    compare([op], inputs, tier=tier, noise={matrix.gradient: noise for matrix in op.matrices})


def test_launches_do_not_grow_with_the_matrices():
    assert len(calls(orthogonalize(SHAPES * 10, 3), TARGETS[-1])) == 2 + 3 * 3


def test_compiles_without_spills():
    require_registers_only([orthogonalize(SHAPES, 1)], [TARGETS[0], TARGETS[-1]])
