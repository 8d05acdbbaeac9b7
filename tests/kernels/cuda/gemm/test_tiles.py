"""The tiles that are chosen for the benchmark networks' convolutions, and how they compile."""

import math

import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.gemm.tiles import FAN_IN, RESERVED_BYTES, Tile
from cudacnn.kernels.cuda.launch import GpuTarget
from cudacnn.kernels.cuda.runtime import compiler
from cudacnn.kernels.cuda.runtime.tasks import lower
from tests.kernels.convolutions import MNIST, NIN, RESNET, SPEEDRUN, Layer, as_trained
from tests.kernels.forced_tiles import forced_tile, wgmma_tile
from tests.kernels.harness import HOPPER, TARGETS
from tests.kernels.pointwise import GELU
from tests.kernels.samples import require_registers_only
from tests.kernels.toys import Given

MMA, WGMMA = (replace(HOPPER, tier=tier) for tier in ("mma", "wgmma"))
WGMMA_KERNELS = "im2col", "halo"
WGMMA_WGRADS = "wgrad_im2col", "wgrad_halo"
BENCHMARK_LAYERS = MNIST + NIN + SPEEDRUN + RESNET


def gemm_launches(layers, target):
    """The first launch of each pass."""
    program = [op for layer in layers for op in as_trained(layer)]
    return [task.calls[0] for task in lower(program, target)]


def name(value):
    if isinstance(value, GpuTarget):
        return f"sm_{value.capability}-{value.tier}"
    return f"{value.size}-{value.inputs}-{value.outputs}-{value.kernel}"


@pytest.mark.parametrize("target", TARGETS, ids=name)
def test_resident_blocks_fit_in_shared_memory(target):
    for launch in gemm_launches(BENCHMARK_LAYERS, target):
        taken = launch.settings["BLOCKS_PER_SM"] * (launch.shared_bytes + RESERVED_BYTES)
        assert taken <= target.shared_bytes + RESERVED_BYTES


@pytest.mark.parametrize("target", [MMA, WGMMA], ids=name)
def test_only_a_wgrad_with_many_splits_takes_mnist_a_second_launch(target):
    """On an H100, a step takes 62 us with those two launches, and 67 with deeper trees."""
    for task in lower([op for layer in MNIST for op in as_trained(layer)], target):
        first, *others = task.calls
        is_deep = isinstance(task.op, ops.ConvWeightGradient) and first.grid[1] > FAN_IN
        assert [launch.kernel for launch in others] == ["wgrad_reduce"] * is_deep


@pytest.mark.parametrize("target", [MMA, WGMMA], ids=name)
def test_large_gemms_fill_the_chip(target):
    for launch in gemm_launches(SPEEDRUN + RESNET, target):
        if launch.kernel not in WGMMA_WGRADS:
            assert math.prod(launch.grid) >= 0.9 * target.multiprocessors


def test_a_wgmma_wgrad_is_one_wave_with_as_many_splits_as_fit():
    """On an H100, 512 x 512 x 3 x 3 at 7 x 7 takes 90.6 us in 96 blocks, and 101.4 in 216."""
    launches = gemm_launches(SPEEDRUN + RESNET, WGMMA)
    grids = [launch.grid for launch in launches if launch.kernel in WGMMA_WGRADS]
    assert len(grids) > 10
    for tiles, splits in grids:
        is_full = tiles * splits >= 0.9 * WGMMA.multiprocessors
        assert tiles * splits <= WGMMA.multiprocessors
        assert is_full or tiles * (splits + 1) > WGMMA.multiprocessors


@pytest.mark.parametrize(
    "layer", [Layer(128, 6, 128, 1024, 6), Layer(128, 1, 5632, 10, 1)], ids=name
)
def test_fully_connected_layers_are_plain_gemms_on_most_of_the_chip(layer):
    for launch in gemm_launches([layer], MMA):
        assert launch.defines["RANK"] == 0 and launch.defines["AXIS_W"] == "1,1,0,1,0"
        assert math.prod(launch.grid) > MMA.multiprocessors / 2


def test_wgmma_takes_the_wide_layers_and_leaves_the_stem():
    wide = [layer for layer in SPEEDRUN + RESNET if layer.inputs >= 64 and layer.size != 1]
    assert all(launch.kernel.endswith(WGMMA_KERNELS) for launch in gemm_launches(wide, WGMMA))
    fprop, _, wgrad = gemm_launches(RESNET[:1], WGMMA)
    assert (fprop.kernel, wgrad.kernel) == ("fprop_few_channels", "wgrad_few_channels")


def test_persistent_blocks_meet_every_phase():
    count = gemm_launches([RESNET[4]], WGMMA)[1].arguments[-1]  # blocks_m
    assert count > 128 and {tile % 4 for tile in range(0, 4000, count)} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "tile, target", [(Tile(128, 128, 2, 2, 64, 3), MMA), (wgmma_tile(128, 256, 2), WGMMA)]
)
def test_layers_that_differ_only_in_their_sizes_share_their_kernels(tile, target):
    def variants(*sizes):
        with forced_tile(tile):
            launches = gemm_launches([Layer(*sizes, 3, padding=1)], target)
        return list(map(compiler.Variant.of, launches))

    assert variants(256, 14, 256, 256) == variants(1520, 7, 256, 256) == variants(3, 99, 512, 256)


def compiled_cases():
    quick = (RESNET[0], MMA), (RESNET[1], MMA), (RESNET[1], WGMMA), (RESNET[7], WGMMA)
    for target in TARGETS:
        for layer in BENCHMARK_LAYERS:
            wanted = (layer, target) in quick or (layer is RESNET[4] and target != TARGETS[3])
            yield pytest.param(layer, target, marks=() if wanted else pytest.mark.slow)


@pytest.mark.parametrize("layer, target", list(compiled_cases()), ids=name)
def test_hot_kernels_stay_in_registers(layer, target):
    require_registers_only([Given((), (), gemm_launches([layer], target))], [target])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS, ids=name)
def test_convnexts_gelu_epilogues_stay_in_registers(target):
    wide, narrow = Layer(128, 14, 384, 1536, 1), Layer(128, 14, 1536, 384, 1)
    saved = wide.y.like("preactivation")
    program = [
        wide.forward(bias=True, function=GELU, preactivation=saved),
        narrow.input_gradient(activation=ops.ActivationBackward(GELU), preactivation=saved),
    ]
    require_registers_only(program, [target])


@pytest.mark.parametrize("layer", [
    Layer(64, 56, 96, 96, 3, stride=2, padding=1, groups=96),
    pytest.param(Layer(64, 14, 256, 256, 3, padding=1, groups=32), marks=pytest.mark.slow),
    pytest.param(Layer(128, 6, 64, 32, 3, unshared=True), marks=pytest.mark.slow),
], ids=name)  # fmt: skip
def test_direct_kernels_stay_in_registers(layer):
    require_registers_only(layer.fused(), [TARGETS[0], MMA])
