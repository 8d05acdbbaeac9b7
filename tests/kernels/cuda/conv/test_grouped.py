"""The kernels for depthwise and grouped convolutions, against the CPU back end."""

import pytest
from msgspec.structs import replace

from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.cuda.runtime.compiler import Variant
from cudacnn.kernels.cuda.runtime.survey import H100
from tests.emulator import CARD, TURING, cuda_backend
from tests.kernels.convolutions import Layer, as_trained, check, fused_depthwise, random_inputs
from tests.kernels.harness import TARGETS, bank_conflicts, compare
from tests.kernels.samples import normal, require_registers_only

slow = pytest.mark.slow


def depthwise(batch, size, channels, kernel, stride=1, padding=None):
    padding = kernel // 2 if padding is None else padding
    return Layer(batch, size, channels, channels, kernel, stride, padding, groups=channels)


def grouped(batch, size, channels, group_size, kernel=3, stride=1, padding=1, **options):
    groups = channels // group_size
    return Layer(batch, size, channels, channels, kernel, stride, padding, groups=groups, **options)


def case(layer, tier="mma", quick=False):
    name = f"{layer.size}-{layer.inputs}-{layer.groups}-{layer.kernel}-{layer.stride}-{tier}"
    return pytest.param(layer, tier, id=name, marks=() if quick else slow)


def check_all_passes(layer, tier, suffix):
    """Each pass with its whole epilogue, and then fprop with moments."""
    program = [*layer.fused(), layer.forward(moments=True)]
    target = cuda_backend(tier, card=TURING if tier == "mma-fp16" else CARD).target
    kernels = [calls(op, target)[0].kernel for op in program]
    assert set(kernels) == {f"fprop_dgrad{suffix}", f"wgrad{suffix}"}
    check(program, tier)


@pytest.mark.parametrize("layer, tier", [
    case(depthwise(5, (9, 17), 12, 5), quick=True),
    case(depthwise(3, (11, 13), 136, 3, stride=2), "mma-fp16", quick=True),
    case(depthwise(3, (8, 10), 24, 5, stride=2), "plain", quick=True),
    case(depthwise(4, (6, 14), 88, 3)),
    case(depthwise(3, (7, 9), 20, 5), "plain"),
    case(depthwise(3, (12, 15), 16, 7, stride=2)),
    case(depthwise(3, 2, 8, 7), "plain"),
    case(depthwise(3, (8, 9), 8, (2, 4), (2, 1), (0, 3))),
    case(depthwise(3, (6, 12), 8, (9, 2), (1, 2), (4, 0))),
    case(depthwise(3, (5, 8), 8, 1, stride=2, padding=2)),
    case(depthwise(9, (21, 14), 40, 5, stride=2), "mma-fp16"),
    case(depthwise(2, (19, 7), 32, 7, padding=0), "mma-fp16"),
    case(depthwise(3, (10, 14), 48, 3, padding=5)),
    case(depthwise(3, (13, 9), 32, 5, stride=2, padding=0)),
])  # fmt: skip
def test_depthwise(layer, tier):
    check_all_passes(layer, tier, "_depthwise")


@pytest.mark.parametrize("layer, tier", [
    case(depthwise(5, (9, 17), 12, 7), quick=True),
    case(depthwise(3, 2, 8, 7)),
    case(depthwise(2, (19, 7), 40, 7, padding=0)),
    case(depthwise(3, (5, 14), 32, (6, 7), padding=(5, 2))),
    case(depthwise(3, (14, 9), 24, (7, 6), padding=(1, 5))),
])  # fmt: skip
def test_depthwise_on_tensor_cores(layer, tier):
    check_all_passes(layer, tier, "_toeplitz")


@slow
def test_depthwise_on_tensor_cores_in_fp16():
    program = depthwise(3, 9, 16, 7).unfused()
    check(program, "mma-fp16", on=cuda_backend("mma-fp16", card=CARD))


@pytest.mark.parametrize("layer, tier", [
    case(depthwise(3, (11, 13), 40, 3, stride=2), quick=True),
    case(depthwise(2, (26, 7), 12, 5), "plain"),
    case(depthwise(2, (45, 14), 16, 5, stride=2), "mma-fp16"),
    case(depthwise(3, (8, 9), 8, (2, 4), (2, 1), (0, 3))),
    case(depthwise(3, (5, 8), 72, 1, stride=2, padding=2)),
    case(depthwise(2, (12, 10), 8, 3, stride=2, padding=0)),
])  # fmt: skip
def test_fused_depthwise_passes(layer, tier):
    program = fused_depthwise(layer)
    compare(program, normal(*(t for op in program for t in op.reads())), tier=tier)


@pytest.mark.parametrize("layer, tier", [
    case(depthwise(2, (26, 7), 16, 5), quick=True),
    case(depthwise(2, (27, 7), 16, 7)),
    case(depthwise(2, (45, 14), 16, 5, stride=2)),
    case(depthwise(2, (37, 8), 8, 3, stride=2, padding=0), "mma-fp16"),
])  # fmt: skip
def test_a_small_batch_is_divided_into_bands_of_rows(layer, tier):
    assert all(calls(op, H100)[0].choices["BANDS"] > 1 for op in layer.unfused())
    check(layer.unfused(), tier)


@pytest.mark.parametrize("kernel", [5, 7])
def test_a_block_takes_several_tiles(kernel):
    layer = depthwise(11, (4, 21), 32, kernel)
    backend = cuda_backend("mma", card=replace(CARD, multiprocessors=1))
    for launch in (calls(op, backend.target)[0] for op in layer.unfused()):
        assert launch.choices["BAND_TILES"] > launch.grid[1]
    check(layer.unfused(), "mma", on=backend)


def test_a_networks_depthwise_layers_share_their_kernels():
    layers = depthwise(128, 56, 96, 7), depthwise(128, 7, 768, 7), depthwise(3, 14, 200, 7)
    variants = {Variant.of(calls(op, H100)[0]) for layer in layers for op in layer.unfused()}
    assert len(variants) == 3


@pytest.mark.parametrize("kernel, method", [(5, "depthwise"), (7, "toeplitz")])
def test_depthwise_has_no_bank_conflicts(kernel, method):
    program = depthwise(2, (26, 7), 32, kernel).unfused()
    conflicts = bank_conflicts(program, random_inputs(program))
    assert conflicts[f"fprop_dgrad_{method}"] == conflicts[f"wgrad_{method}"] == 0


@pytest.mark.parametrize("layer, tier", [
    case(grouped(7, (13, 14), 44, 4), quick=True),
    case(grouped(3, (9, 8), 48, 16, stride=2), "mma-fp16", quick=True),
    case(grouped(3, (7, 5), 10, 2)),
    case(grouped(3, (7, 5), 72, 8, kernel=1, padding=0)),
    case(grouped(3, (9, 10), 64, 32, kernel=(2, 5), stride=(1, 3), dilation=(2, 1))),
    case(grouped(2, (4, 5, 6), 32, 8, kernel=(3, 3, 3), padding=(1, 1, 1)), "mma-fp16"),
])  # fmt: skip
def test_narrow_groups(layer, tier):
    check_all_passes(layer, tier, "_block_diagonal")


@pytest.mark.parametrize("layer, tier", [
    case(Layer(3, (7, 6), 96, 128, 3, stride=2, padding=1, groups=2), quick=True),
    case(grouped(19, 3, 144, 48, padding=0), "plain"),
    case(grouped(3, 6, 128, 64), "wgmma"),
])  # fmt: skip
def test_wide_groups(layer, tier):
    check_all_passes(layer, tier, "")


@pytest.mark.parametrize("layer", [depthwise(3, 5, 16, 3), grouped(3, 5, 16, 4)])
def test_a_bias_gradient_alone(layer):
    check([layer.weight_gradient(weights=False, bias=True)], "mma")


def test_narrow_groups_have_no_bank_conflicts():
    program = [grouped(2, 8, 32, 8).forward(moments=True)]
    conflicts = check(program, "mma", run=bank_conflicts)
    assert conflicts["fprop_dgrad_block_diagonal"] == 0


# The layers of ConvNeXt, ResNeXt and EfficientNet that need the most registers.
REAL_LAYERS = (
    depthwise(256, 56, 96, 7),
    grouped(256, 56, 128, 4),
    grouped(64, 14, 1024, 32, stride=2),
    depthwise(64, 14, 672, 5),
    depthwise(64, 56, 72, 5, stride=2),
    depthwise(64, 64, 96, 7),
)
OLDEST_AND_NEWEST = [t for t in TARGETS if t.capability in (75, 100) and t.tier != "plain"]


@pytest.mark.parametrize("layer, targets", [
    *((layer, [H100]) for layer in REAL_LAYERS[:2]),
    *(pytest.param(layer, OLDEST_AND_NEWEST, marks=slow) for layer in REAL_LAYERS),
])  # fmt: skip
def test_real_layers_stay_in_registers(layer, targets):
    program = [*as_trained(layer)[:2], layer.weight_gradient(bias=True)]
    if layer.groups == layer.inputs and layer.kernel <= 5:
        program += fused_depthwise(layer)[:2]
    require_registers_only(program, targets)
