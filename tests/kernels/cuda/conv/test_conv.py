"""Convolutions and their gradients, in every tier, against the CPU back end."""

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.cuda import device_count
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.options import wgrad_options
from cudacnn.kernels.cuda.conv.sm90 import im2col
from cudacnn.kernels.cuda.conv.sm90.wgrad_tiles import WGRAD_SHAPES
from cudacnn.kernels.cuda.gemm import tiles
from cudacnn.kernels.cuda.gemm.tiles import SplitK, Tile
from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.cuda.runtime import compiler
from cudacnn.kernels.cuda.runtime.survey import H100
from tests.emulator import CARD, TURING, cuda_backend
from tests.kernels.convolutions import (
    MNIST,
    NIN,
    RESNET,
    SPEEDRUN,
    Layer,
    as_trained,
    check,
    random_inputs,
)
from tests.kernels.forced_tiles import (
    PING_PONG,
    forced_method,
    forced_on_hopper,
    forced_tile,
    wgmma_tile,
)
from tests.kernels.harness import (
    as_stored,
    backends,
    bank_conflicts,
    planted_fault,
    run_on,
)

HOPPER = CARD.target("wgmma")  # with so few SMs that a small layer fills them
IMAGES = {
    "odd channels": Layer(3, (7, 5), 13, 21, 3, padding=1),
    "strided": Layer(2, (9, 8), 8, 24, 3, stride=2, padding=1),
    "strided past its taps": Layer(2, (7, 8), 16, 8, (1, 2), stride=(2, 3)),
    "dilated and strided": Layer(2, (11, 13), 8, 8, 3, (2, 3), (2, 4), (2, 2)),
    "unfolded stem": Layer(2, (14, 6), 21, 16, (7, 1), (2, 1), (3, 0)),
    "long filter": Layer(2, (1, 50), 3, 4, (1, 37), padding=(0, 9)),
    "padded past the filter": Layer(2, 3, 8, 8, 1, padding=2),
    "fully connected": Layer(5, (3, 2), 20, 10, (3, 2)),
}
OTHERS = {
    "volume": Layer(2, (5, 4, 6), 5, 9, (3, 2, 3), (2, 1, 2), (1, 0, 2), (1, 2, 1)),
    "dilated depthwise": Layer(3, (7, 6), 12, 12, 3, padding=1, dilation=2, groups=12),
    "depthwise at stride 3": Layer(3, (9, 8), 16, 16, 3, stride=3, padding=1, groups=16),
    "multiplied depthwise": Layer(2, 5, 5, 15, 2, groups=5),
    "uneven groups": Layer(2, 5, 6, 32, 3, stride=2, padding=1, groups=2),
    "unshared": Layer(3, (5, 4), 3, 10, 3, stride=(2, 1), padding=1, unshared=True),
    "unshared depthwise": Layer(70, 3, 9, 9, 2, groups=9, unshared=True),
}
LAYERS = IMAGES | OTHERS
# Enough work that every stage, staging buffer and persistent block is reused. No size divides
# evenly into tiles.
LONG = Layer(9, (13, 14), 40, 56, 2, padding=1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("tier", ["mma", slow("mma-fp16"), slow("plain")])
@pytest.mark.parametrize("name", LAYERS)
def test_fused_passes(name, tier):
    check(LAYERS[name].fused(), tier)


@pytest.mark.parametrize("name", ["strided", "fully connected", "dilated depthwise", "unshared"])
def test_unfused_passes_in_fp32(name):
    check(LAYERS[name].unfused(), "plain")


@pytest.mark.parametrize("name", ["strided", "fully connected"])
def test_fp16_on_turing(name):
    check(LAYERS[name].fused(), "mma-fp16")


@pytest.mark.parametrize("tier, card", [("mma-fp16", CARD), ("plain", TURING)])
def test_fp16_past_turing_and_fp32_on_it(tier, card):
    check(LAYERS["odd channels"].fused(), tier, on=cuda_backend(tier, card=card))


@pytest.mark.parametrize("name", IMAGES)
def test_fused_passes_on_hopper(name):
    with forced_tile(PING_PONG):
        check(IMAGES[name].fused(), "wgmma")


@pytest.mark.parametrize("name, tier", [
    ("odd channels", "mma"), ("fully connected", "mma-fp16"), ("strided", "wgmma"),
    slow("strided", "mma"), slow("volume", "plain"), slow("odd channels", "wgmma"),
])  # fmt: skip
def test_epilogues_save_and_read_a_preactivation(name, tier):
    with forced_on_hopper(tier, wgmma_tile(64, 64, 1)):
        check(LAYERS[name].with_preactivations(), tier)


@pytest.mark.parametrize("layer", [
    Layer(2, (6, 9), 20, 20, 3, padding=1, groups=20),
    slow(Layer(2, (6, 9), 40, 40, 3, padding=1, groups=10)),
    slow(OTHERS["uneven groups"]),
    slow(OTHERS["unshared"]),
])  # fmt: skip
def test_grouped_dgrads_read_a_preactivation(layer):
    check(layer.with_preactivations(ops.Function("silu"))[1:], "mma")


def test_training_and_inference_share_the_kernel_that_can_save_a_preactivation():
    training = LONG.with_preactivations()[0]
    inference = replace(training, preactivation=None)
    assert len({compiler.Variant.of(calls(op, HOPPER)[0]) for op in (training, inference)}) == 1
    check([inference], "mma")


def random_layer(seed):
    """Axes of length 1, and windows that are mostly padding, are drawn often."""
    rng = np.random.default_rng(seed)
    kernel, stride, dilation = (rng.choice(n, 3) for n in ([1, 1, 2, 3], [1, 1, 2, 3], [1, 1, 2]))
    padding, span = rng.choice([0, 0, 1, 2], 3), (kernel - 1) * dilation + 1
    size = np.maximum(rng.choice([1, 1, 2, 5, 8], 3), span - 2 * padding)
    axes = [
        tuple(each.tolist()[seed % 4 > 0 :]) for each in (size, kernel, stride, padding, dilation)
    ]
    inputs, outputs, groups = [
        (5, 12, 1), (64, 64, 1), (72, 136, 1), (24, 24, 24), (40, 40, 10), (32, 64, 2), (6, 9, 3),
    ][seed % 7]  # fmt: skip
    return Layer(int(rng.integers(2, 6)), axes[0], inputs, outputs, *axes[1:], groups)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(56))
def test_random_windows(seed):
    layer = random_layer(seed)
    check(layer.fused(), "mma")
    if layer.groups == 1 and seed % 4:
        with forced_tile(PING_PONG if seed % 3 else wgmma_tile(64, 64, 1)):
            check(layer.fused(), "wgmma")


def test_wgmma_is_chosen_for_a_wide_layer():
    program = Layer(6, 12, 64, 128, 3, padding=1).unfused()
    assert all(calls(op, HOPPER)[0].kernel.endswith(("im2col", "halo")) for op in program)
    check(program, "wgmma")


@pytest.mark.parametrize("layer", [
    OTHERS["volume"], Layer(2, 20, 64, 64, 2, stride=9), Layer(2, 4, 64, 64, 3, 1, 130, 130),
])  # fmt: skip
def test_wgmma_refuses_windows_that_tma_cannot_describe(layer):
    for dgrad in False, True:
        assert not im2col.supports(Geometry.of(layer.x, layer.y, layer.window, dgrad), HOPPER)


@pytest.mark.parametrize("layer, index", [
    (Layer(4, (19, 20), 40, 56, 3, padding=1), 0),
    (Layer(3, (9, 17), 24, 20, 3, padding=(2, 0)), 1),
    (Layer(2, (12, 11), 64, 64, 3, padding=(1, 4), dilation=(1, 2)), -1),
    slow(Layer(2, (5, 56), 64, 64, 3, padding=1), 0),
    slow(Layer(9, (2, 1), 8, 8, 3, padding=1), -1),
])  # fmt: skip
def test_halo_tiles(layer, index):
    program = [
        layer.forward(moments=True),
        layer.fused()[1],
        layer.weight_gradient(bias=True, accumulate=True),
    ]
    with forced_method("halo", index):
        check(program, "wgmma")


def test_halo_tiles_are_free_of_bank_conflicts():
    layer = Layer(2, 14, 64, 64, 3, padding=1)
    program = [layer.forward(bias=True), *layer.unfused()[1:]]  # staged in fp32, and in bf16
    with forced_method("halo", 0):
        conflicts = bank_conflicts(program, random_inputs(program), "wgmma")
    assert conflicts == {"fprop_dgrad_halo": 0, "wgrad_halo": 0}


def test_halo_tiles_over_several_blocks_of_channels():
    with forced_method("halo", -1):
        check([Layer(2, 6, 72, 136, 3, padding=1).weight_gradient(bias=True)], "wgmma")
        check([Layer(7, 6, 16, 136, 3, padding=1).fused()[0]], "wgmma")


@pytest.mark.parametrize("layer, index", [
    (Layer(7, (9, 8), 136, 72, 3, padding=1), -1),
    (Layer(5, (7, 9), 72, 72, (2, 1), padding=(1, 0)), 0),
    slow(Layer(4, 12, 128, 64, 5, padding=2), 0),
])  # fmt: skip
def test_halo_tiles_stream_the_weights_of_many_channels(layer, index):
    """An odd number of blocks of channels starts every other tile in the second halo buffer."""
    with forced_method("halo", index):
        program = [layer.forward(moments=True), layer.fused()[1]]
        assert not calls(program[0], HOPPER)[0].defines["WEIGHT_STATIONARY"]
        check(program, "wgmma")


@pytest.mark.parametrize("layer", [
    Layer(130, (3, 2), 72, 72, 3, padding=1),
    Layer(3, (4, 5), 72, 72, (2, 3), padding=(3, 2), dilation=(1, 2)),  # some windows have no taps
    slow(Layer(3, (16, 9), 72, 72, 3, (1, 2), 1)),
])  # fmt: skip
def test_tiles_of_one_position_skip_the_padding(layer):
    program = [layer.forward(moments=True), layer.fused()[1]]
    with forced_method("im2col", -1):
        assert calls(program[0], HOPPER)[0].defines["BY_POSITION"]
        check(program, "wgmma")


def every_tile():
    quick = {(128, 128), (192, 64), (256, 32), (64, 16)}
    for tier, shapes, k_sizes in (
        ("mma", tiles.MMA_SHAPES, (64, 32)),
        ("plain", tiles.PLAIN_SHAPES, (16,)),
    ):
        for shape in shapes:
            for k in k_sizes:
                case = tier, Tile(*shape, k, 3)
                wanted = shape[:2] in quick and (k == 64) == (shape[1] >= 64) and tier == "mma"
                yield case if wanted or shape[:2] == (32, 32) else slow(*case)
    for shape in tiles.MMA_SHAPES:
        case = "mma-fp16", Tile(*shape, 32, tiles.TURING_STAGES)
        yield case if shape[:2] == (256, 128) else slow(*case)
    wgrad_tiles = (wgmma_tile(m, n, m // 64) for m, n in WGRAD_SHAPES)
    for tile in dict.fromkeys((*im2col.FPROP_TILES, *wgrad_tiles)):
        case = "wgmma", replace(tile, stages=3)
        yield case if 256 in (tile.m, tile.n) else slow(*case)


def label(value):
    return f"{value.m}x{value.n}x{value.k}" if isinstance(value, Tile) else None


@pytest.mark.parametrize("tier, tile", list(every_tile()), ids=label)
def test_tile_is_right_and_free_of_bank_conflicts(tier, tile):
    layer = Layer(3, (10, 9), 72, 136, (1, 2), padding=(0, 1))
    activation = ops.ActivationBackward(ops.Function("relu"), None, layer.x.like("activated"))
    program = [
        layer.forward(),
        layer.input_gradient(activation=activation),
        layer.weight_gradient(bias=True),
    ]
    with forced_tile(tile):
        conflicts = bank_conflicts(program, random_inputs(program), tier)
        assert not any(conflicts.values())
        if (
            device_count()
            and tile.pipeline_bytes(gpu := backends(tier)[0].target) <= gpu.shared_bytes
        ):
            check(program, tier)


@pytest.mark.slow
@pytest.mark.skipif(not device_count(), reason="needs a GPU")
@pytest.mark.parametrize("tier", ["mma", "wgmma"])
@pytest.mark.parametrize("layer", [
    *MNIST, *NIN, *(replace(layer, batch=layer.batch // 16) for layer in SPEEDRUN + RESNET)
])  # fmt: skip
def test_real_layers_with_concurrent_blocks(layer, tier):
    """Tensor cores round towards zero as they accumulate, which adds up over a long K."""
    check(as_trained(layer), tier, accumulation_error=1e-4)


@pytest.mark.parametrize("tier, tile", [
    ("plain", Tile(64, 32, 2, 2, 16, 3)),
    ("mma", Tile(128, 64, 2, 2, 32, 4)),
    ("mma-fp16", Tile(64, 64, 2, 2, 64, 2)),
    ("mma", Tile(128, 128, 2, 2, 64, 3, split_k=SplitK(2))),
    ("wgmma", wgmma_tile(128, 128, 2, ping_pong=True)),
    ("wgmma", replace(PING_PONG, stages=4)),
], ids=label)  # fmt: skip
def test_moments_are_of_the_live_images_as_stored(tier, tile):
    op = LONG.forward(moments=True, bias=tile.m == 128 and tile.n == 64)
    with forced_tile(tile):
        results = check([op], tier)
    live = results[op.y][:-1].reshape(-1, LONG.outputs).astype(float)
    assert results[op.statistics.mean] == pytest.approx(live.mean(0), abs=1e-5)
    assert results[op.statistics.inverse_std] == pytest.approx((live.var(0) + 1e-5) ** -0.5, 1e-5)


def test_moments_after_a_direct_kernel():
    check([OTHERS["multiplied depthwise"].forward(moments=True)], "mma")


@pytest.mark.parametrize("splits", [3, 10, slow(65)])
def test_split_k(splits):
    """10 splits leave a node short of children, and 65 one with a single child. Some get no K."""
    with forced_tile(Tile(32, 32, 2, 2, 32, 3, split_k=SplitK(splits))):
        check(Layer(2, (9, 8), 24, 40, 3, stride=2, padding=1).fused(), "mma")


@pytest.mark.parametrize("splits", [3, 10, 37])
def test_split_k_with_a_separate_reduction(splits):
    with forced_tile(Tile(32, 32, 2, 2, 32, 3, split_k=SplitK(splits, separate_reduce=True))):
        check([Layer(9, 8, 8, 20, 3, padding=1).weight_gradient(bias=True, accumulate=True)], "mma")


def test_split_k_on_hopper():
    with forced_tile(wgmma_tile(192, 64, 3, splits=10)):
        check([LONG.weight_gradient(bias=True), LONG.weight_gradient(accumulate=True)], "wgmma")


def test_all_filters_share_a_wgmma_wgrad_kernel():
    uneven = Layer(2, (11, 13), 72, 16, (2, 3), stride=(3, 2), padding=(2, 1), dilation=(3, 2))
    program = [layer.weight_gradient() for layer in (uneven, Layer(2, 7, 64, 16, 1))]
    with forced_tile(wgmma_tile(192, 64, 3)):
        check(program, "wgmma")
        assert len({compiler.Variant.of(calls(op, HOPPER)[0]) for op in program}) == 1


def test_three_warps_cannot_sum_the_bias_of_the_widest_tile_alone():
    layer = Layer(64, 28, 64, 256, 1)
    geometry = Geometry.of(layer.x, layer.y, layer.window)
    for has_bias in False, True:
        options = wgrad_options(geometry, 64, has_bias, HOPPER)
        wide = [tile for _, tile in options if isinstance(tile, im2col.WgmmaTile) and tile.n == 256]
        assert bool(wide) != has_bias


def test_persistent_blocks_cycle_through_dgrad_phases():
    """A 1 x 1 filter has phases without taps, which take a turn but no stage."""
    layers = (Layer(9, (13, 14), 16, 72, kernel, 2, kernel // 2) for kernel in (3, 1))
    with forced_tile(PING_PONG):
        check([layer.input_gradient() for layer in layers], "wgmma")


def test_a_short_k_shares_the_kernel_of_a_long_one():
    layers = (Layer(256, 14, inputs, 256, 1) for inputs in (64, 1024))
    assert len({compiler.Variant.of(calls(layer.forward(), H100)[0]) for layer in layers}) == 1


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_bias_gradient_alone(accumulate):
    check([IMAGES["odd channels"].weight_gradient(False, True, accumulate)], "mma")


@pytest.mark.parametrize("name", ["fully connected", "unshared"])
def test_fp32_logits_and_a_bias_gradient_alone(name):
    layer = LAYERS[name]
    check([layer.forward(full=True, bias=True), layer.weight_gradient(False, bias=True)], "mma")


def test_coordinates_wider_than_a_word():
    """Padding so far out would not fit the reference's memory, but only the middle tap counts."""
    far = (1100, 1100, 1100)
    op = Layer(1, (2, 3, 4), 8, 8, (3, 3, 3), padding=far, dilation=far).forward(full=True)
    inputs = {t: as_stored(t, array, "mma") for t, array in random_inputs([op]).items()}
    y = run_on(cuda_backend("mma"), [op], inputs, [op.y])[op.y]
    expected = inputs[op.x] @ inputs[op.weights][0, 13]
    assert y == pytest.approx(expected, abs=1e-5)


MMA, SPLIT = Tile(64, 64, 2, 2, 32, 3), Tile(64, 64, 2, 2, 32, 3, split_k=SplitK(3))
WGMMA, HALO = wgmma_tile(64, 64, 1), wgmma_tile(256, 64, 2, ping_pong=True)


@pytest.mark.parametrize("tile, file, old, new", [
    (MMA, "gemm/gemm.cuh", "    __syncthreads();", ""),
    (MMA, "gemm/gemm.cuh", "cp_async_wait<STAGES - 2>", "cp_async_wait<STAGES - 1>"),
    (MMA, "conv/fprop_dgrad.cu", "    __syncthreads();", ""),
    (PING_PONG, "conv/sm90/pipeline.cuh", "named_barrier<32 * CONSUMER_WARPS>(1);", ""),
    (MMA, "conv/warp_epilogue.cuh", "pairs);\n    __syncwarp();", "pairs);"),
    (SPLIT, "gemm/split_k.cuh", "(counter, children)", "(counter, children + 1)"),
    (WGMMA, "conv/sm90/pipeline.cuh", "mbarrier_wait(empty(), parity ^ 1);", ""),
    (WGMMA, "conv/sm90/pipeline.cuh", "wgmma_wait<1>();", ""),
    (WGMMA, "conv/sm90/pipeline.cuh", "1u << 30", "2u << 30"),
    (PING_PONG, "conv/sm90/pipeline.cuh", "if (PING_PONG) mbarrier_wait", "if (0) mbarrier_wait"),
    (PING_PONG, "conv/sm90/pipeline.cuh", "parity ^= rounds % 2;", ""),
    (HALO, "conv/sm90/consumer_epilogue.cuh", "join_warpgroup(warp / 4);  // every", "//"),
], ids=label)  # fmt: skip
def test_planted_fault_is_found(tile, file, old, new, tmp_path):
    tier = "wgmma" if isinstance(tile, im2col.WgmmaTile) else "mma"
    choice = forced_method("halo") if tile is HALO else forced_tile(tile)
    with choice, planted_fault(tmp_path, file, old, new):
        check([LONG.forward(moments=True)], tier, on=cuda_backend(tier))
