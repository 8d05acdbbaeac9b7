"""The optimiser's launch."""

import pytest

from cudacnn.kernels import ops, records
from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.ops import Rule
from cudacnn.kernels.tensor import Real
from tests.kernels.harness import TARGETS
from tests.kernels.samples import arena, both_widths, normal, positive, record, step_of

RATES = {
    "rate": [0.1, 0.3],
    "momentum": [0.9, 0.5],
    "bias_correction1": [1.5, 2],
    "bias_correction2": [30, 40],
}


def update_of(rules, averages=False):
    gradients, values, first = map(arena, ("gradients", "values", "first"))
    second = arena("second") if any(rule.kind == "adamw" for rule in rules) else None
    average, working = arena("average") if averages else None, arena("working", Real.WORKING)
    rates, step = record("rates", records.RATE, (2,), **RATES), step_of(average=0.8)
    op = ops.Update(rules, rates, step, gradients, values, working, first, second, average)
    filled = [part for a in (gradients, values, first, working, average) if a for part in a.parts]
    return op, normal(*filled) | positive(*second.parts if second else ())


@both_widths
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
