"""Operations that are fused with a consumer, against their parts as the CPU runs them in turn."""

from unittest import mock

import numpy as np
import pytest

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.elementwise import pointwise
from cudacnn.kernels.cuda.gemm.tiles import SplitK, Tile
from cudacnn.kernels.cuda.launch import PRECISIONS, calls
from cudacnn.kernels.ops import IDENTITY, Function, Window
from cudacnn.layers.plan.fusion.consumers import fuse_consumers
from tests.kernels.consumers import (
    check_fused,
    conv_then_pool,
    dgrad_then_norm,
    dgrad_then_unpool,
    fused_with_inputs,
)
from tests.kernels.convolutions import MNIST, RESNET, SPEEDRUN, Layer
from tests.kernels.forced_tiles import (
    PING_PONG,
    forced_method,
    forced_on_hopper,
    forced_tile,
    wgmma_tile,
)
from tests.kernels.harness import HOPPER, TARGETS, bank_conflicts, compare
from tests.kernels.pointwise import GELU, POOL_3X3, RELU
from tests.kernels.samples import require_registers_only

ODD = Layer(3, (7, 5), 13, 21, 3, padding=1)
STRIDED = Layer(3, (7, 6), 24, 8, 3, stride=2, padding=1)
DENSE = Layer(5, (3, 2), 20, 10, (3, 2))
LONG = Layer(7, (13, 14), 72, 72, 1)  # persistent blocks take several tiles
POOLING_TILE = wgmma_tile(128, 128, 2, ping_pong=True)
LEAKY = Function("leaky_relu", 0.25)

POOLS = {
    "moments": lambda: conv_then_pool(ODD, moments=True),
    "alone": lambda: conv_then_pool(ODD),
    "activated": lambda: conv_then_pool(ODD, bias=True, function=LEAKY, dropout=0.25),
    "folded norm": lambda: conv_then_pool(STRIDED, scale=True, function=RELU),
    "volume": lambda: conv_then_pool(Layer(2, (3, 4, 5), 8, 8, (2, 1, 1))),
}
GRADIENTS = {
    "unpool": lambda: dgrad_then_unpool(ODD, (1, 1), function=RELU, dropout=0.25),
    "unpool a dense layer's": lambda: dgrad_then_unpool(DENSE, function=LEAKY),
    "residual": lambda: dgrad_then_norm(ODD, residual=True),
    "residual, strided": lambda: dgrad_then_norm(STRIDED, LEAKY, residual=True, dropout=0.25),
    "residual without a mask": lambda: dgrad_then_norm(ODD, Function("tanh"), residual=True),
    "norm between poolings": lambda: dgrad_then_norm(ODD, pools=POOL_3X3, after_pool=(0, 1)),
    "norm of a dense layer's": lambda: dgrad_then_norm(DENSE, GELU, after_pool=(1, 0)),
    "norm alone": lambda: dgrad_then_norm(STRIDED, IDENTITY),
    "norm with large windows": lambda: dgrad_then_norm(
        Layer(3, 2, 8, 8, 1), pools=Window((1, 4, 4), (1, 2, 2), (0, 1, 1))
    ),
}
PROGRAMS = POOLS | GRADIENTS
SLOW = pytest.mark.slow
# Each kind of pair runs in each tensor-core tier.
QUICK = {
    "mma": ("moments", "unpool", "residual, strided", "norm of a dense layer's"),
    "mma-fp16": ("activated", "unpool a dense layer's", "residual", "norm between poolings"),
    "wgmma": ("alone", "activated", "folded norm", "unpool", "residual", "norm between poolings"),
    "plain": (),
}


def cases():
    for name in PROGRAMS:
        for tier in PRECISIONS:
            if (name, tier) != ("volume", "wgmma"):
                yield pytest.param(name, tier, marks=() if name in QUICK[tier] else SLOW)


@pytest.mark.parametrize("name, tier", list(cases()))
def test_a_fused_pair_equals_its_parts(name, tier):
    tile = POOLING_TILE if name in POOLS else PING_PONG
    with forced_on_hopper(tier, tile):
        check_fused(PROGRAMS[name](), tier)


@pytest.mark.parametrize("tile", [
    Tile(128, 128, 2, 2, 32, 3),
    pytest.param(Tile(64, 64, 2, 2, 32, 3, split_k=SplitK(2)), marks=SLOW),
    pytest.param(Tile(64, 16, 4, 1, 32, 3), marks=SLOW),
], ids=lambda tile: f"{tile.m}x{tile.n}")  # fmt: skip
def test_every_width_of_panel_is_right_and_free_of_bank_conflicts(tile):
    program = conv_then_pool(LONG, moments=True) + dgrad_then_norm(LONG)
    with forced_tile(tile):
        conflicts = check_fused(program, "mma", bank_conflicts)
    assert conflicts["fprop_dgrad"] == 0


@pytest.mark.slow
def test_halo_tiles_take_the_sums():
    with forced_method("halo"):
        check_fused(
            dgrad_then_norm(Layer(4, (19, 20), 40, 56, 3, padding=1), residual=True), "wgmma"
        )


def test_many_partial_sums_get_a_launch_of_their_own():
    unfused = dgrad_then_norm(ODD, residual=True)

    def kernels():
        return [call.kernel for call in calls(fuse_consumers(unfused)[-1], HOPPER)][1:]

    assert kernels() == ["pointwise_gradient"]
    with mock.patch.object(pointwise, "MAX_FINISHED_BYTES", 0):
        assert kernels() == ["finish_sums", "pointwise_gradient"]
        check_fused(unfused, "mma")


def test_pooling_in_the_epilogue_passes_on_a_nan():
    program, inputs = fused_with_inputs(conv_then_pool(Layer(1, 4, 8, 8, 1), function=RELU))
    inputs[program[0].x][0, 0, 1, 0, 3] = np.nan
    y = program[0].consumer.y
    assert np.isnan(compare(program, inputs, [y])[y]).sum() == 8


@pytest.mark.parametrize("layer, index", [
    (Layer(3, (19, 37), 24, 72, 3, padding=1), 0),
    (Layer(4, 15, 72, 24, 3, padding=1), -1),
    pytest.param(Layer(3, (12, 21), 32, 136, (5, 2), dilation=(1, 2)), 1, marks=SLOW),
])  # fmt: skip
def test_halo_tiles_pool(layer, index):
    with forced_method("halo", index):
        conflicts = check_fused(
            conv_then_pool(layer, bias=True, moments=True), "wgmma", bank_conflicts
        )
    assert conflicts["fprop_dgrad_halo"] == 0


def test_im2col_tiles_pool():
    with forced_tile(POOLING_TILE):
        conflicts = check_fused(conv_then_pool(LONG, moments=True), "wgmma", bank_conflicts)
    assert conflicts["fprop_dgrad_im2col"] == 0


@pytest.mark.parametrize("layer", [SPEEDRUN[0], SPEEDRUN[2], SPEEDRUN[3]])
def test_the_wgmma_kernels_pool_a_large_layer(layer):
    [conv] = fuse_consumers(conv_then_pool(layer))
    [launch] = calls(conv, HOPPER)
    assert launch.kernel.endswith(("halo", "im2col")) and launch.defines["POOLS"]


AS_TRAINED = {
    "mnist": lambda: conv_then_pool(MNIST[1], True, function=RELU) + dgrad_then_unpool(MNIST[1]),
    "speedrun": lambda: (
        conv_then_pool(SPEEDRUN[2], moments=True)
        + dgrad_then_norm(SPEEDRUN[1], GELU, after_pool=(1, 1))
    ),
    "resnet stem": lambda: dgrad_then_norm(RESNET[1], pools=POOL_3X3),
    "resnet block": lambda: dgrad_then_norm(RESNET[10], residual=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AS_TRAINED)
@pytest.mark.parametrize(
    "target",
    [target for target in TARGETS if target.tier != "plain" and target.capability != 89],
    ids=lambda target: f"sm_{target.capability}-{target.tier}",
)
def test_fused_pairs_stay_in_registers(name, target):
    pairs = [op for op in fuse_consumers(AS_TRAINED[name]()) if not isinstance(op, ops.Statistics)]
    require_registers_only(pairs, [target])
