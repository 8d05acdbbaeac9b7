"""Element-wise merges and casts."""

import numpy as np
import pytest

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real
from tests.kernels.samples import arena, in_all_precisions, in_bf16_first, maps, normal

SHAPE = (3, 7, 9, 13)


@in_all_precisions
def test_weighted_sums_across_dtypes(check):
    a, b = maps("a", SHAPE), maps("b", SHAPE, Real.FULL)
    both = ops.Merge(a, b, a.like("y"), weights=(0.5, -2))
    check([both, ops.Merge(a, None, b.like("wide"), weights=(3, 1))], normal(a, b))


@in_bf16_first
@pytest.mark.parametrize("mode", ["product", "max", "min"])
def test_merges_and_their_gradients(check, mode):
    a = maps("a", SHAPE)
    b, y, dy, da, db = map(a.like, ("b", "y", "dy", "da", "db"))
    inputs = {tensor: np.round(2 * values) for tensor, values in normal(a, b, dy).items()}
    inputs[a].flat[5] = inputs[b].flat[9] = np.nan
    check([ops.Merge(a, b, y, mode), ops.MergeGradient(a, b, dy, da, db, mode)], inputs)


@in_bf16_first
def test_cast(check):
    source = arena("source")
    check([ops.Cast(source, arena("destination", Real.WORKING))], normal(*source.parts))
