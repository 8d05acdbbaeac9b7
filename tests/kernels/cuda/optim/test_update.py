"""The optimiser's launch."""

import pytest

from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.ops import Rule
from tests.kernels.harness import TARGETS
from tests.kernels.programs import update_of
from tests.kernels.samples import in_all_precisions


@in_all_precisions
@pytest.mark.parametrize(
    ("rules", "averages"),
    [
        ((Rule("adamw", 1, 0.2, 0.9), Rule("none"), Rule("descend", 0, 0.1)), True),
        ((Rule("nesterov", 1, 0.2), Rule("sgd", 0, 0.1), Rule("none")), False),
    ],
)
def test_rules(check, rules, averages):
    op, inputs = update_of(rules, averages)
    check([op], inputs)


def test_frozen_parts_get_no_block():
    (launch,) = calls(update_of((Rule(), Rule("sgd"), Rule()))[0], TARGETS[0])
    assert launch.grid == (1,)
    assert not calls(update_of((Rule(),) * 3)[0], TARGETS[0])
