"""Winograd's inner product and int16 are as accurate as their operands' norms allow."""

import inspect

import numpy as np
import pytest

from benchmarks.our_steps import loaded_engine
from benchmarks.workloads import Workload
from cudacnn.cli.doctor import open_tiers
from cudacnn.config.schema import TrainOptions
from cudacnn.kernels.cpu.conv import (
    balanced_wgrad,
    im2col,
    im2col_wgrad,
    inner_product,
    int16,
    strassen,
)
from cudacnn.kernels.cpu.conv.tiling import MOST_STEPS
from cudacnn.kernels.cpu.jit import target
from cudacnn.kernels.cpu.lowering import Context, lower
from cudacnn.system.devices import describe_for_training, open_device
from tests.kernels.convolutions import Layer, random_inputs
from tests.kernels.cpu.running import assert_close, backend_for, run_program
from tests.kernels.cpu.test_conv import pytorch

pytestmark = pytest.mark.skipif(
    not {"+avx2", "+fma"} <= set(target.processor()[2].split(",")), reason="they need AVX2"
)

# No count of rows, columns or pixels fills its last tile.
POINTWISE = Layer(3, (7, 29), 104, 136, 1)
LARGE = Layer(3, (13, 23), 528, 624, 1)
CASES = {  # with the modules of their forward pass and their wgrad
    "1x1": (POINTWISE, im2col, balanced_wgrad),
    "large 1x1": (LARGE, strassen, balanced_wgrad),
    "two blocks of columns": (Layer(1, 8, 72, 790, 1), im2col, balanced_wgrad),
    "stride 2": (Layer(2, 19, 104, 136, 3, stride=2, padding=1), im2col, balanced_wgrad),
    "too large to pack": (Layer(1, 12, 40, 104, 4), im2col, im2col_wgrad),
    "groups": (Layer(1, 8, 144, 200, 1, groups=2), im2col, im2col_wgrad),
}


def run(layer, inputs, passes=slice(None), threads=1, unit="zen3"):
    backend = backend_for(unit=unit, threads=threads)
    return list(run_program(layer.unfused()[passes], inputs, backend).values())


def matrices(layer, inputs):
    tensors = layer.x, layer.weights, layer.y
    return [inputs[tensor].reshape(-1, tensor.channels) for tensor in tensors]


def launch_of(op, unit):
    """The launch that multiplies, and its method of balancing."""
    steps = lower(op, Context(backend_for(unit=unit).target, ()))
    launch = next(s for s in steps[::-1] if s.body.__name__ != "_add_rows")
    constants = dict(launch.constants)
    method = constants["tiling"].balanced if "tiling" in constants else constants.get("method")
    return inspect.getmodule(launch.body), method


def check_against_pytorch(layer, unit, tolerances):
    inputs = random_inputs(layer.unfused())
    results, threaded = (run(layer, inputs, threads=count, unit=unit) for count in (1, 3))
    for result, expected, tolerance in zip(
        results, pytorch(layer, inputs), tolerances, strict=True
    ):
        assert_close(result, expected, tolerance)
    assert all(map(np.array_equal, results, threaded))


@pytest.mark.parametrize("name", CASES)
def test_the_inner_product_agrees_with_pytorch_on_any_number_of_threads(name):
    layer, forward, wgrad = CASES[name]
    assert launch_of(layer.forward(), "zen3") == (forward, inner_product)
    assert launch_of(layer.weight_gradient(), "zen3")[0] is wgrad
    check_against_pytorch(layer, "zen3", [1e-5] * 3)


@pytest.mark.parametrize("name", ["1x1", "large 1x1", "stride 2"])
def test_int16_rounds_only_the_gradients(name):
    layer = CASES[name][0]
    assert [launch_of(op, "int16")[1] for op in layer.unfused()] == [None, int16, int16]
    check_against_pytorch(layer, "int16", [1e-5, 1e-3, 1e-3])


@pytest.mark.parametrize("value", [1, -3e-9])
@pytest.mark.parametrize("only_one", [False, True], ids=["all equal", "one element"])
def test_the_largest_int16_products_do_not_overflow(only_one, value):
    """Parallel rows and columns give the largest sum, and a lone element the largest integer."""
    layer = Layer(1, 8, 96, MOST_STEPS, 1)
    inputs = {
        tensor: np.full(tensor.shape, value, float) for tensor in (layer.x, layer.weights, layer.y)
    }
    if only_one:
        inputs[layer.weights][..., 1:] = inputs[layer.y][..., 1:] = 0
    assert launch_of(layer.input_gradient(), "int16")[1] is int16
    [dx] = run(layer, inputs, slice(1, 2), unit="int16")
    np.testing.assert_allclose(dx, value**2 * (1 if only_one else MOST_STEPS), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [POINTWISE, LARGE])
@pytest.mark.parametrize(("unit", "tolerance"), [("zen3", 1e-5), ("int16", 1e-3)])
def test_fused_stages_equal_those_of_the_plain_product(layer, unit, tolerance):
    inputs = random_inputs(program := layer.fused())
    ours, plain = (run_program(program, inputs, backend_for(unit=u)) for u in (unit, "avx2"))
    for tensor, result in ours.items():
        assert_close(result, plain[tensor], tolerance)


def with_outliers(matrix, random):
    """Positive, as after a ReLU, with 1 in 200 a thousand times as large."""
    return np.abs(matrix) * np.where(random.random(matrix.shape) < 0.005, 1000, 1)


@pytest.mark.parametrize("outliers", [False, True])
@pytest.mark.parametrize(
    ("unit", "number", "widest", "tolerance"),
    [*(("zen3", n, 25, 1e-6) for n in range(3)), *(("int16", n, 14, 1e-4) for n in (1, 2))],
)
def test_each_result_is_accurate_beside_its_own_row_and_column(
    unit, number, widest, tolerance, outliers
):
    """Their scales are from 10^-widest to 10^widest. Where one is all zeros, the limit is zero."""
    inputs, random = random_inputs(POINTWISE.unfused()), np.random.default_rng(1)
    x, weights, dy = matrices(POINTWISE, inputs)
    a, b = [(x, weights), (dy, weights.T), (x.T, dy)][number]
    for vectors, exponents in (a, widest), (b.T, 8):
        if outliers:
            vectors[:] = with_outliers(vectors, random)
        vectors *= 10 ** random.uniform(-exponents, exponents, (len(vectors), 1))
        vectors[::7] = 0
        vectors[:] = vectors.astype(np.float32)
    [result] = run(POINTWISE, inputs, slice(number, number + 1), unit=unit)
    limit = tolerance * np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
    assert np.all(np.abs(result.reshape(limit.shape) - a @ b) <= limit)


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_int16_hides_no_overflow_and_keeps_it_within_its_image(poison):
    inputs = random_inputs(POINTWISE.unfused())
    clean, _ = run(POINTWISE, inputs, slice(1, 3), unit="int16")
    inputs[POINTWISE.y][1, 0, 0, 0, 0] = poison
    dx, d_weights = run(POINTWISE, inputs, slice(1, 3), unit="int16")
    assert not np.isfinite(dx[1, 0, 0, 0]).any() and not np.isfinite(d_weights[..., 0]).any()
    assert np.array_equal(dx[::2], clean[::2])


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("layer", [POINTWISE, LARGE])
def test_one_image_changes_no_bit_of_the_others(layer, poison):
    inputs = random_inputs(layer.unfused())
    clean = run(layer, inputs, slice(2))
    inputs[layer.x][1, 0, 0, 0, 0] = inputs[layer.y][1, 0, 0, 0, 0] = poison
    for result, expected in zip(run(layer, inputs, slice(2)), clean, strict=True):
        assert np.isfinite(result[1]).all() == np.isfinite(poison)
        assert np.array_equal(result[::2], expected[::2])


@pytest.mark.parametrize(
    ("size", "inputs", "outputs"), [(5, 104, 136), (9, 104, 136), (17, 528, 624)]
)
def test_a_prediction_has_the_same_bits_in_any_batch(size, inputs, outputs):
    """A 5 x 5 map has too few rows for the inner product, though four such maps have enough."""

    def last_image(batch):
        layer, random = Layer(batch, size, inputs, outputs, 1), np.random.default_rng(0)
        weights, images = random.normal(size=layer.weights.shape), random.normal(size=layer.x.shape)
        return run(layer, {layer.weights: weights, layer.x: images[::-1]}, slice(1))[0][-1]

    assert np.array_equal(last_image(1), last_image(4))


@pytest.mark.parametrize(
    ("name", "features", "adders", "rounds"),
    [
        ("znver3", "+avx,+avx2,+fma", True, True),
        ("znver3", "+avx,-avx2,+fma", False, False),
        ("znver2", "+avx,+avx2,+fma", False, False),
        ("znver4", "+avx,+avx2,+fma,+avx512bw", False, False),
        ("alderlake", "+avx,+avx2,+fma,+avxvnni", False, True),
    ],
)
def test_which_processors_choose_them(name, features, adders, rounds, monkeypatch):
    monkeypatch.setattr(target, "processor", lambda: ("x86_64-unknown-linux-gnu", name, features))
    auto, exact = (open_device("cpu", TrainOptions(precision=p)) for p in ("auto", "fp32"))
    assert auto.target.has_separate_adders == exact.target.has_separate_adders == adders
    assert (auto.target.int16_gradients, exact.target.int16_gradients) == (rounds, False)
    assert ("int16" in describe_for_training(auto)) == rounds
    assert {each.target for each in open_tiers("cpu", None)} == {auto.target, exact.target}


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "side"), [("convnext_tiny", 64), ("dinov2_small", 70)])
def test_int16_leaves_a_backbones_loss_and_barely_changes_its_gradients(recipe, side):
    def step(unit):
        workload, backend = Workload(recipe, 4, side), backend_for(unit=unit, threads=2)
        loaded, _ = loaded_engine(workload, workload.config(), backend, data_bytes=0)
        loss = loaded.queue(0, range(1)).results()[0, 0]
        return loss, [backend.read(part)() for part in loaded.engine.state.gradients.parts]

    (loss, gradients), (exact_loss, exact) = step("int16"), step("avx2")
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(gradients, exact, strict=True)
    ]
    assert loss == exact_loss
    assert 1e-5 < max(errors) < 3e-3
