"""Taking the next batch's records, and gathering by table."""

import numpy as np
import pytest

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.tensor import Real, Tensor
from tests.kernels.harness import TARGETS
from tests.kernels.programs import concatenation, next_batch_of
from tests.kernels.samples import (
    generator,
    in_all_precisions,
    in_bf16_first,
    maps,
    normal,
)


@in_bf16_first
@pytest.mark.parametrize("lengths", [(5, 8, 35, 17_001), (1, 2, 3, 4, 5)])
def test_next_batch(check, lengths):
    check(*next_batch_of(lengths))


@in_bf16_first
@pytest.mark.parametrize(
    ("channels", "whole_packs"), [((8, 16, 5), 1), ((5, 8), 0), (tuple(range(1, 11)), 0)]
)
def test_concatenation(check, channels, whole_packs):
    op = concatenation(channels)
    assert calls(op, TARGETS[0])[0].defines["WHOLE_PACKS"] == whole_packs
    check([op], normal(*op.sources))


@in_bf16_first
def test_a_slice_does_not_leak_into_padding(check):
    x, y = maps("x", (2, 3, 1, 8)), maps("y", (2, 3, 1, 5))
    check([ops.Gather((x,), y, np.arange(24).reshape(3, 8)[:, :5])], normal(x))


@in_all_precisions
def test_weights_with_holes_and_an_addend(check):
    source = Tensor("source", (1, 4, 3, 10), Real.FULL, (-2, -1))
    y = Tensor("y", (1, 5, 9, 6), Real.WORKING, (-2, -1))
    table, addend = generator(y).integers(-20, source.size, y.size).clip(-1), y.like("addend")
    check([ops.Gather((source,), y, table, addend)], normal(source, addend))


@in_bf16_first
def test_slices_add_in_place_with_one_kernel(check):
    y, rows = maps("y", (2, 3, 1, 11), Real.FULL), [maps(f"row{i}", (2, 11)) for i in range(2)]
    tables = [np.where(np.arange(3)[:, None] == i, np.arange(11), -1) for i in range(2)]
    program = [ops.Gather((row,), y, table, y) for row, table in zip(rows, tables, strict=True)]
    first, second = (calls(op, TARGETS[1])[0] for op in program)
    assert first.defines == second.defines
    check(program, normal(y, *rows))
