"""Python's operators on a kernel's run-time values."""

import operator

import numpy as np
import pytest

from cudacnn.kernels.cpu.jit import compiler
from cudacnn.kernels.cpu.jit.target import host_target
from cudacnn.kernels.cpu.jit.values import Value

COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge


@pytest.mark.parametrize("numbers", [np.array([-1, 0, 1]), np.array([-1, 0, 1, np.nan])])
def test_comparisons_agree_with_numpy(numbers):
    def body(words, index, results):
        x = words.viewed_as(numbers.dtype)[index]
        for column, compare in enumerate(COMPARISONS):
            results[2 * column], results[2 * column + 1] = compare(x, 0), compare(0, x)

    run = compiler.python_function(body, host_target(np.dtype(np.float64)))
    for index, x in enumerate(numbers):
        found = np.empty((len(COMPARISONS), 2), np.uint8)
        run(numbers.ctypes.data, index, found.ctypes.data)
        assert found.tolist() == [[compare(x, 0), compare(0, x)] for compare in COMPARISONS]


def test_python_cannot_branch_on_a_value():
    with pytest.raises(TypeError, match="use `when` or `where`"):
        bool(Value("%number", "i1"))
