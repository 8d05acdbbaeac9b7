"""Plans in which the 1 x 1 convolutions on either side of a wide map share their passes."""

from collections import Counter

import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import given, settings
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.layers.plan import TrainingPlan, folding
from cudacnn.layers.plan.fusion import back_to_back, residuals
from cudacnn.layers.plan.fusion.pairs import run_together
from tests.kernels.back_to_back import Pair
from tests.kernels.harness import backends
from tests.layers import contract
from tests.layers.cases import Case, conv, norm
from tests.layers.short_batches import (
    check_against_unfused,
    residual_graphs,
    results,
    short_batch,
)


@pytest.fixture(autouse=True, scope="module")
def widening_pays():
    def saving(conv, affine, precision):
        widens = conv.y.channels > conv.x.channels
        return np.inf if widens or not folding._takes_statistics(affine) else 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folding, "saving", saving)
        patch.setattr(residuals, "MIN_SHORTCUT_SIZE", 0)
        patch.setattr(back_to_back, "MIN_WIDE_SIZE", 0)
        yield


def unit(name, channels, options="", activation="identity"):
    return (
        f"{{name: {name}, type: Conv, channels: {channels}, kernel: 1, bias: false{options}}}, "
        f"{{name: {name}n, type: BatchNorm, activation: {activation}}}"
    )


def total(name, *inputs):
    return f"{{name: {name}, type: Combine, inputs: {list(inputs)}, mode: sum, activation: relu}}"


def bottlenecks(x, p):
    def unit(x, name, **options):
        return norm(conv(x, p, name, **options), p, f"{name}n")

    x = (unit(unit(x, "a").relu(), "b") + unit(x, "c")).relu()
    x = (unit(unit(x, "d").relu(), "e") + x).relu()
    return (unit(unit(x, "f").relu(), "g", stride=2) + unit(x, "h", stride=2)).relu()


def convnext(x, p):
    return x + conv(F.gelu(conv(x, p, "a")), p, "b") * p["gamma"][:, None, None]


BOTTLENECKS = Case(", ".join([
    unit("a", 8, activation="relu"), unit("b", 136), unit("c", 136, ", input: in"),
    total("first", "bn", "cn"),
    unit("d", 8, activation="relu"), unit("e", 136), total("second", "en", "first"),
    unit("f", 8, activation="relu"), unit("g", 144, ", stride: 2"),
    unit("h", 144, ", stride: 2, input: second"), total("third", "gn", "hn"),
]), bottlenecks)  # fmt: skip
CONVNEXT = Case(
    "{name: a, type: NIN, channels: 136, activation: gelu}, {name: b, type: NIN, channels: 5}, "
    "{name: gamma, type: ChannelScale}, {type: Combine, inputs: [gamma, in], mode: sum}",
    convnext,
)


def fused_pairs(program):
    kinds = Counter(type(getattr(op, "reader", op)) for op in program)
    return kinds[ops.BackToBackConvs], kinds[ops.BackToBackGradients]


@pytest.mark.parametrize("case, pairs", [(BOTTLENECKS, 2), (CONVNEXT, 1)])
def test_a_step_agrees_with_pytorch_and_a_short_one_with_the_unfused_plan(case, pairs):
    contract.check_against_pytorch(case)
    assert fused_pairs(check_against_unfused(case, 1e-9)) == (pairs, pairs)


def test_the_norms_a_shortcut_and_a_strided_addend_join_in():
    program = short_batch(BOTTLENECKS)[1].program
    later, earlier = (op.reader for op in program if isinstance(op, ops.NormGradientOnLoad))
    assert later.dgrad.addend_stride == 2 and earlier.shortcut_wgrad


@pytest.mark.parametrize("frozen, pairs", [("d.weight", 1), ("e.weight", 1), ("en", 2)])
def test_gradients_are_fused_only_where_both_layers_learn(frozen, pairs):
    batch = short_batch(BOTTLENECKS)[1]
    learning = [name for name in batch.state.network.parameters if not name.startswith(frozen)]
    assert fused_pairs(batch.plan.gradients(learning))[1] == pairs


def test_each_gradient_is_written_before_the_ranks_add_it_up():
    batch = short_batch(BOTTLENECKS)[1]
    plan = TrainingPlan(batch.state, batch.plan.source, replace(batch.plan.options, ranks=2))
    step = plan.phase(batch.state.network.parameters).step
    reduced = {t: i for i, op in enumerate(step) if type(op) is ops.AllReduce for t in op.writes()}
    fused = [(i, op) for i, op in enumerate(step) if isinstance(op, ops.NormGradientOnLoad)]
    assert fused and all(reduced[op.reader.wgrad.d_weights] > i for i, op in fused)


@pytest.mark.slow
def test_random_residual_graphs_have_the_unfused_gradients(monkeypatch):
    monkeypatch.setattr(back_to_back, "_is_wide", lambda x: True)
    monkeypatch.setattr(folding, "saving", lambda *_: np.inf)
    pairs = []

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(residual_graphs())
    def check(case):
        pairs.append(fused_pairs(check_against_unfused(case, 1e-8)))

    check()
    assert np.sum(pairs, 0).all()


def test_operations_between_the_parts_keep_what_they_depend_on():
    group = Pair().fprops()
    first, second = group.first, group.second
    reads_wide = ops.Pointwise(first.y, first.y.like("copy"))
    reads_copy = ops.Pointwise(reads_wide.y, first.y.like("another"))
    overwrites_input = ops.Pointwise(first.x.like("other"), first.x)
    makes_weights = ops.Merge(second.weights.like("master"), None, second.weights)
    program = [first, reads_wide, makes_weights, reads_copy, overwrites_input, second]
    expected = [makes_weights, group, reads_wide, reads_copy, overwrites_input]
    assert run_together(program, group) == expected
    needs_wide = [first, reads_wide, ops.Merge(reads_wide.y, None, second.weights), second]
    assert run_together(needs_wide, group) == needs_wide


@pytest.mark.slow
@pytest.mark.parametrize("case, tier", [(BOTTLENECKS, "wgmma"), (CONVNEXT, "mma-fp16")])
def test_a_step_on_cuda_is_that_of_separate_kernels(case, tier, monkeypatch):
    values, fused = short_batch(case, backends(tier)[-1])
    found = results(fused, values)
    assert all((again == found[key]).all() for key, again in results(fused, values).items())
    monkeypatch.setattr(back_to_back, "MIN_WIDE_SIZE", np.inf)
    separate = short_batch(case, backends(tier)[-1])[1]
    assert fused_pairs(separate.program) == (0, 0) != fused_pairs(fused.program)
    contract.assert_same_gradients(found, results(separate, values), 2e-3)
