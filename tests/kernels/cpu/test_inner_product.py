"""Winograd's inner product is as accurate as its operands' norms allow, whatever their scales."""

import inspect

import numpy as np
import pytest

from cudacnn.kernels.cpu.conv import balanced_wgrad, im2col, im2col_wgrad, strassen
from cudacnn.kernels.cpu.jit import target
from cudacnn.kernels.cpu.lowering import Context, lower
from tests.kernels.convolutions import Layer, random_inputs
from tests.kernels.cpu.running import assert_close, backend_for, run_program
from tests.kernels.cpu.test_conv import pytorch

pytestmark = pytest.mark.skipif(
    not {"+avx2", "+fma"} <= set(target.processor()[2].split(",")), reason="it is in AVX2 assembly"
)

# No count of rows, columns or pixels fills its last tile.
POINTWISE = Layer(3, (7, 29), 104, 136, 1)
LARGE = Layer(3, (13, 23), 528, 624, 1)
CASES = {  # with the modules of their forward pass and their wgrad
    "1x1": (POINTWISE, im2col, balanced_wgrad),
    "large 1x1": (LARGE, strassen, balanced_wgrad),
    "two blocks of columns": (Layer(1, 8, 72, 790, 1), im2col, balanced_wgrad),
    "stride 2": (Layer(2, 19, 104, 136, 3, stride=2, padding=1), im2col, balanced_wgrad),
    "groups": (Layer(1, 8, 144, 200, 1, groups=2), im2col, im2col_wgrad),
}


def run(layer, inputs, passes=slice(None), threads=1):
    backend = backend_for(unit="zen3", threads=threads)
    return list(run_program(layer.unfused()[passes], inputs, backend).values())


def matrices(layer, inputs):
    tensors = layer.x, layer.weights, layer.y
    return [inputs[tensor].reshape(-1, tensor.channels) for tensor in tensors]


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_pytorch_on_any_number_of_threads(name):
    layer, *modules = CASES[name]
    context = Context(backend_for(unit="zen3").target, ())
    launches = lower(layer.forward(), context)[-1], lower(layer.weight_gradient(), context)[0]
    assert [inspect.getmodule(launch.body) for launch in launches] == modules
    assert dict(launches[0].constants)["tiling"].balanced

    inputs = random_inputs(layer.unfused())
    results = zip(run(layer, inputs), run(layer, inputs, threads=3), strict=True)
    for (result, threaded), expected in zip(results, pytorch(layer, inputs), strict=True):
        assert_close(result, expected, 1e-5)
        assert np.array_equal(result, threaded)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [POINTWISE, LARGE])
def test_its_fused_stages_equal_those_of_the_plain_product(layer):
    inputs = random_inputs(program := layer.fused())
    ours, plain = (run_program(program, inputs, backend_for(unit=u)) for u in ("zen3", "avx2"))
    for tensor, result in ours.items():
        assert_close(result, plain[tensor], 1e-5)


def with_outliers(matrix, random):
    """Positive, as after a ReLU, with 1 in 200 a thousand times as large."""
    return np.abs(matrix) * np.where(random.random(matrix.shape) < 0.005, 1000, 1)


@pytest.mark.parametrize("outliers", [False, True])
@pytest.mark.parametrize("number", range(3), ids=["forward", "dgrad", "wgrad"])
def test_each_result_is_accurate_beside_its_own_row_and_column(number, outliers):
    """Their scales run from 1e-25 to 1e25, and where one is all zeros the limit is zero."""
    inputs, random = random_inputs(POINTWISE.unfused()), np.random.default_rng(1)
    x, weights, dy = matrices(POINTWISE, inputs)
    a, b = [(x, weights), (dy, weights.T), (x.T, dy)][number]
    for vectors, exponents in (a, 25), (b.T, 8):
        if outliers:
            vectors[:] = with_outliers(vectors, random)
        vectors *= 10 ** random.uniform(-exponents, exponents, (len(vectors), 1))
        vectors[::7] = 0
        vectors[:] = vectors.astype(np.float32)
    [result] = run(POINTWISE, inputs, slice(number, number + 1))
    limit = 1e-6 * np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
    assert np.all(np.abs(result.reshape(limit.shape) - a @ b) <= limit)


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
    ("name", "features", "expected"),
    [
        ("znver3", "+avx,+avx2,+fma", True),
        ("znver3", "+avx,-avx2,+fma", False),
        ("znver4", "+avx,+avx2,+fma,+avx512bw", False),
        ("alderlake", "+avx,+avx2,+fma", False),
    ],
)
def test_only_zen_without_avx512_chooses_it(name, features, expected, monkeypatch):
    monkeypatch.setattr(target, "processor", lambda: ("x86_64-unknown-linux-gnu", name, features))
    assert target.host_target(np.dtype(np.float32)).has_separate_adders == expected
