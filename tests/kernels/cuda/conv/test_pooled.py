"""A 1 x 1 convolution fused with the max pooling after it, against the parts and PyTorch."""

from collections import Counter

import pytest
import torch.nn.functional as F

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.launch import PRECISIONS
from cudacnn.layers.plan.fusion.pooled import fuse_pooled_convs
from tests.kernels.harness import ROUNDING, TARGETS, bank_conflicts, compare
from tests.kernels.pooled import conv_and_pool
from tests.kernels.samples import generator, require_registers_only
from tests.layers import contract
from tests.layers.cases import Case, conv

SLOW = pytest.mark.slow
PADDED = {"size": (11, 7), "inputs": 45, "outputs": 72, "padding": 1}
SHAPES = {
    "nin": {"size": (14, 16)},
    "padded, after a ReLU": PADDED | {"function": ops.IDENTITY, "bias": False},
    "one window high": {"size": (3, 4), "inputs": 5},
}


def check(shape, tier, run=compare):
    """x has so few values that windows often tie, and then the first of equals must be chosen."""
    program = fuse_pooled_convs(conv_and_pool(**shape))
    assert list(map(type, program)) == [ops.PooledConv, ops.PooledGradients]
    forward, backward = program
    given = [*forward.reads(), backward.unpool.dy]
    inputs = {tensor: generator(tensor).integers(-2, 3, tensor.shape) / 4 for tensor in given}
    inputs[backward.unpool.dy] = generator(backward.unpool.dy).standard_normal(forward.pool.y.shape)
    noise = dict.fromkeys(backward.writes(), 1e-5 + ROUNDING[PRECISIONS[tier]])  # of the link
    return run(program, inputs, tier=tier, noise=noise)


@pytest.mark.parametrize("name, tier", [
    ("padded, after a ReLU", "mma"),
    pytest.param("nin", "wgmma", marks=SLOW),
    pytest.param("one window high", "mma", marks=SLOW),
    pytest.param("nin", "mma-fp16", marks=SLOW),
    pytest.param("padded, after a ReLU", "plain", marks=SLOW),
])  # fmt: skip
def test_both_directions(name, tier):
    check(SHAPES[name], tier)


@SLOW
@pytest.mark.parametrize("name", ["nin", "padded, after a ReLU"])
def test_there_are_no_bank_conflicts_or_spills(name):
    conflicts = check(SHAPES[name], "mma", bank_conflicts)
    assert conflicts["fprop_pooled"] == conflicts["gradients_pooled"] == 0
    targets = {target.capability: target for target in TARGETS if target.tier != "plain"}
    program = fuse_pooled_convs(conv_and_pool(**SHAPES[name]))
    require_registers_only(program, [targets[75], targets[90], targets[120]])


def test_a_fused_step_agrees_with_pytorch():
    case = Case(
        "{name: a, type: NIN, channels: 6, activation: relu}, "
        "{name: b, type: NIN, channels: 64, activation: relu}, "
        "{type: Pooling, size: 3, stride: 2, ceil: true}",
        lambda x, p: F.max_pool2d(conv(conv(x, p).relu(), p, "b").relu(), 3, 2, ceil_mode=True),
    )
    _, batch = case.batch()
    kinds = Counter(map(type, batch.program))
    assert kinds[ops.PooledConv] == kinds[ops.PooledGradients] == 1
    frozen = batch.plan.gradients(batch.state.network.parameters.keys() - {"b.weight"})
    assert ops.PooledGradients not in map(type, frozen)
    contract.check_against_pytorch(case)
