"""Batch norms and channel scales that are folded into their convolutions, in training."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import given, settings

from cudacnn.kernels import ops
from cudacnn.layers.plan import folding
from cudacnn.layers.plan.fusion import residuals
from tests.kernels.harness import backends
from tests.layers import contract
from tests.layers.cases import Case, conv, norm
from tests.layers.short_batches import (
    check_against_unfused,
    residual_graphs,
    results,
    short_batch,
    unfused,
)


@pytest.fixture(autouse=True, scope="module")
def everything_pays():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folding, "saving", lambda *_: np.inf)
        patch.setattr(residuals, "MIN_SHORTCUT_SIZE", 0)
        yield


def bottlenecks(x, p, batch=True):
    def unit(x, name, **options):
        return norm(conv(x, p, name, **options), p, f"{name}n", batch)

    x = (unit(unit(x, "a", stride=2, padding=1).relu(), "b") + unit(x, "c", stride=2)).relu()
    return unit((unit(unit(x, "d").relu(), "e") + x).relu(), "f")


def bottleneck_layers(statistics):
    def unit(name, options, after=""):
        norm = f"{{name: {name}n, type: BatchNorm, statistics: {statistics}{after}}}"
        return f"{{name: {name}, type: Conv, {options}}}, {norm}"

    return ", ".join([
        unit("a", "channels: 8, kernel: 3, stride: 2, padding: 1", ", activation: relu"),
        unit("b", "channels: 16, kernel: 1"),
        unit("c", "channels: 16, kernel: 1, stride: 2, bias: false, input: in"),
        "{name: sum, type: Combine, inputs: [bn, cn], mode: sum, activation: relu}",
        unit("d", "channels: 5, kernel: 1, bias: false", ", activation: relu"),
        unit("e", "channels: 16, kernel: 1, bias: false", ", scale: false, bias: false"),
        "{type: Combine, inputs: [en, sum], mode: sum, activation: relu}",
        unit("f", "channels: 8, kernel: 1"),
    ])  # fmt: skip


def inverted_residual(x, p, batch=True):
    y = F.silu(norm(conv(x, p, "a"), p, "an", batch))
    y = F.hardswish(norm(conv(y, p, "b", padding=1, groups=24), p, "bn", batch))
    return x + conv(y, p, "c")


def inverted_residual_layers(statistics):
    return (
        "{name: a, type: NIN, channels: 24, bias: false}, "
        f"{{name: an, type: BatchNorm, activation: silu, statistics: {statistics}}}, "
        "{name: b, type: Conv, channels: 24, groups: 24, kernel: 3, padding: 1}, "
        f"{{name: bn, type: BatchNorm, activation: hard_swish, statistics: {statistics}}}, "
        "{name: c, type: NIN, channels: 5}, {type: Combine, inputs: [c, in], mode: sum}"
    )


def scaled_layers(drop_rate):
    return (
        "{name: a, type: NIN, channels: 12, activation: gelu}, {name: b, type: NIN, channels: 5}, "
        f"{{name: gamma, type: ChannelScale}}, {{name: path, type: DropPath, rate: {drop_rate}}}, "
        "{type: Combine, inputs: [path, in], mode: sum}"
    )


def scaled(x, p):
    return x + conv(F.gelu(conv(x, p, "a")), p, "b") * p["gamma"][:, None, None]


BOTTLENECKS = Case(bottleneck_layers("batch"), bottlenecks)
# Each case, with the number of batch statistics and of other scales that are folded in it.
CASES = {
    "bottlenecks": (BOTTLENECKS, 4, 0),
    "inverted residual": (Case(inverted_residual_layers("batch"), inverted_residual), 1, 0),
    "channel scale": (Case(scaled_layers(0), scaled), 0, 1),
    "bottlenecks on running statistics": (
        Case(bottleneck_layers("running"), partial(bottlenecks, batch=False)), 0, 6,
    ),
    "inverted residual on running statistics": (
        Case(inverted_residual_layers("running"), partial(inverted_residual, batch=False)), 0, 2,
    ),
    "first layer": (
        Case("{name: a, type: NIN, channels: 8}, {name: an, type: BatchNorm}",
             lambda x, p: norm(conv(x, p), p, "an"), first=True), 1, 0,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_folded_step_agrees_with_pytorch(name):
    case, *folded = CASES[name]
    kinds = Counter(map(type, short_batch(case)[1].program))
    assert [kinds[ops.ConvStatisticsGradient], kinds[ops.FoldedGradient]] == folded
    contract.check_against_pytorch(case)


@pytest.mark.parametrize("case", [*(case for case, *_ in CASES.values()), Case(scaled_layers(0.4))])
def test_a_short_batch_gives_the_unfused_gradients_and_running_statistics(case):
    check_against_unfused(case, 1e-9)


def test_freezing_other_parameters_leaves_a_gradient_as_it_was():
    (values, fused), plain = short_batch(BOTTLENECKS), unfused(BOTTLENECKS)
    expected, parameters = plain.gradients(values), fused.state.network.parameters
    for frozen in "bn.weight", "b.weight", "a", ("in", "a", "c"), ("in", "a", "b", "c", "d"):
        learning = [n for n in parameters if "running" in n or not n.startswith(frozen)]
        found = contract.partial_gradients(fused, values, learning)
        contract.assert_same_gradients(found, expected, 1e-9)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(residual_graphs())
def test_a_random_residual_graph_has_the_unfused_gradients(case):
    check_against_unfused(case, 1e-8)


def test_a_bottleneck_makes_no_element_wise_pass_over_its_wide_tensors():
    program = short_batch(BOTTLENECKS)[1].program
    parts = [part for op in program for part in op.unfused()]
    passes = [p for p in parts if isinstance(p, ops.Pointwise | ops.PointwiseGradient)]
    assert not [t.name for op in passes for t in op.reads() if t.shape[2:] == (4, 3, 16)]
    dgrads = [op for op in program if isinstance(op, ops.ConvInputGradient)]
    assert sum(bool(op.activation.mask) for op in dgrads) == 2
    assert sum(op.addend_stride == 2 for op in dgrads) == 1
    assert sum(bool(op.second_source) for op in program if isinstance(op, ops.Conv)) == 1


@pytest.mark.parametrize("name", [
    "bottlenecks",
    pytest.param("inverted residual", marks=pytest.mark.slow),
])  # fmt: skip
def test_a_folded_step_on_cuda_agrees_with_the_unfused_reference(name):
    values, fused = short_batch(CASES[name][0], backends("plain")[-1])
    exact = unfused(CASES[name][0])
    found = results(fused, values)
    contract.assert_same_gradients(found, results(exact, values), 3e-4)
    assert all((again == found[key]).all() for key, again in results(fused, values).items())


@pytest.mark.slow
@pytest.mark.parametrize("tier, tolerance", [("mma-fp16", 0.005), ("wgmma", 0.04)])
def test_a_folded_step_in_16_bits_is_close_to_the_reference(tier, tolerance):
    """With tanh, since rounding may flip a ReLU, which would move every earlier gradient."""
    case = Case(BOTTLENECKS.layers.replace("relu", "tanh"), shape=(1, 11, 9, 5))
    check_against_unfused(case, tolerance, backends(tier)[-1])


@pytest.mark.slow
def test_an_input_far_from_zero_costs_a_folded_step_no_more_than_an_unfused_one():
    """The covariance is then a small difference of large sums, and so is the input's gradient."""
    case = Case("{name: a, type: NIN, channels: 32}, {type: BatchNorm}", shape=(1, 20, 20, 8))
    errors = []
    for fused in True, False:
        values, batch = short_batch(case, backends("mma")[-1], fused)
        values["in.bias"] = 30 * np.ones_like(values["in.bias"])
        found, expected = results(batch, values), results(unfused(case), values)
        errors.append({key: np.linalg.norm(found[key] - expected[key]) for key in expected})
    assert [key for key in expected if not errors[0][key] <= 1.5 * errors[1][key]] == [], errors
