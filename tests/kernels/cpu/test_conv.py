"""PyTorch checks each algorithm, in all three passes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cudacnn.kernels import ops
from cudacnn.kernels.cpu.conv import depthwise, direct, im2col, passes, problem, strassen, winograd
from cudacnn.kernels.cpu.lowering import Context
from tests.kernels.convolutions import Layer, random_inputs
from tests.kernels.cpu.running import VECTOR_UNITS, assert_close, backend_for, run_program

CASES = {
    "3x3": (winograd, Layer(9, (15, 19), 40, 50, 3, padding=1)),
    "3x3, many blocks of channels": (winograd, Layer(5, (13, 10), 150, 140, 3, padding=(0, 2))),
    "5x5": (winograd, Layer(20, 12, 33, 50, 5)),
    "3x3x3": (winograd, Layer(3, (4, 12, 11), 20, 50, (3, 3, 3), padding=(1, 1, 1))),
    "thin": (im2col, Layer(3, (20, 17), 3, 10, 3, padding=1)),
    "unfolded": (direct, Layer(2, (9, 29), 9, 43, (3, 1), (2, 1), (1, 0))),
    "unfolded volume": (direct, Layer(2, (4, 7, 24), 3, 5, (3, 2, 1), 1, (1, 2, 0), (1, 2, 1))),
    "1x1": (im2col, Layer(7, 13, 601, 310, 1)),
    "large 1x1": (strassen, Layer(7, 13, 380, 510, 1)),
    "1x1, stride 2": (im2col, Layer(3, 9, 20, 50, 1, stride=2)),
    "stride and dilation": (im2col, Layer(3, (14, 17), 70, 50, 3, (2, 3), (2, 1), (2, 2))),
    "dense": (im2col, Layer(5, 4, 40, 50, 4)),
    "dense, one image": (im2col, Layer(1, 1, 600, 75, 1)),
    "1x1, low tiles": (im2col, Layer(1, 7, 30, 70, 1)),
    "1x1, five vectors wide": (im2col, Layer(1, 9, 30, 40, 1)),
    "volume": (im2col, Layer(2, (5, 6, 7), 2, 10, (2, 3, 2), (2, 1, 2), (1, 1, 0))),
    "groups": (im2col, Layer(3, 8, 12, 30, 3, padding=1, groups=3)),
    "narrow groups": (im2col, Layer(3, 8, 48, 24, 3, 2, 1, groups=24)),
    "1x1 groups": (im2col, Layer(3, 8, 12, 30, 1, groups=3)),
    "depthwise 7x7": (depthwise, Layer(3, (9, 14), 21, 21, 7, padding=3, groups=21)),
    "depthwise, one small map": (depthwise, Layer(1, 7, 150, 150, 7, padding=3, groups=150)),
    "depthwise, stride 2": (depthwise, Layer(3, (11, 31), 8, 8, 3, 2, 1, groups=8)),
    "depthwise 1x1, stride 2": (depthwise, Layer(2, 5, 8, 8, 1, 2, groups=8)),
    "depthwise volume": (depthwise, Layer(2, (4, 7, 9), 5, 5, (3, 3, 3), 1, (1, 2, 2), 2, 5)),
}
QUICK = "3x3", "large 1x1", "stride and dilation", "depthwise 7x7"


def pytorch(layer, inputs):
    """y, dx and the weights' gradient."""
    x, dy = (torch.tensor(inputs[tensor]).movedim(4, 1) for tensor in (layer.x, layer.y))
    window = layer.window
    weights = torch.tensor(inputs[layer.weights], requires_grad=True)
    filters = weights.reshape(*window.size, *weights.shape[2:]).permute(4, 3, 0, 1, 2)
    geometry = window.stride, window.padding, window.dilation, layer.groups
    y = F.conv3d(x.requires_grad_(), filters, None, *geometry)
    y.backward(dy)
    return y.detach().movedim(1, 4).numpy(), x.grad.movedim(1, 4).numpy(), weights.grad.numpy()


def check(name, backend, tolerance):
    algorithm, layer = CASES[name]
    if algorithm is strassen and backend.target.vector_bytes == 64:
        algorithm = im2col
    forward = problem.forward(layer.x, layer.weights, layer.y, layer.window, layer.groups)
    assert passes.algorithm(forward, Context(backend.target, ())) is algorithm
    inputs = random_inputs(program := layer.unfused())
    results = run_program(program, inputs, backend)
    for result, expected in zip(results.values(), pytorch(layer, inputs), strict=True):
        assert_close(result, expected, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_float32_agrees_with_pytorch(name):
    check(name, backend_for(threads=3), 3e-5 if name == "5x5" else 1e-5)


@pytest.mark.parametrize("name", [*QUICK, "5x5"])
def test_float64_agrees_with_pytorch(name):
    check(name, backend_for("fp64"), 1e-12)


@pytest.mark.parametrize("unit", VECTOR_UNITS)
@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_every_vector_unit_agrees_with_pytorch(name, unit):
    check(name, backend_for(unit=unit), 3e-5)


@pytest.mark.parametrize("name", [*QUICK, "narrow groups", "unfolded"])
def test_fused_stages_equal_separate_ones(name):
    layer = CASES[name][1]
    forward, dgrad, wgrad = fused = layer.fused()
    inputs = random_inputs(fused)
    results = run_program(fused, inputs, backend_for())

    y, dx, d_weights = pytorch(layer, inputs)
    product, share = layer.y.like("product"), layer.x.like("share")
    separate = [
        ops.Pointwise(
            product, forward.y, forward.scale, forward.bias, forward.addend,
            function=forward.function, dropout=forward.dropout,
        ),
        ops.PointwiseGradient(share, dgrad.activation, dx=dgrad.dx),
    ]  # fmt: skip
    given = {product: y, share: dx + inputs[dgrad.addend]}
    expected = run_program(separate, inputs | given, backend_for()) | {
        wgrad.d_weights: inputs[wgrad.d_weights] + d_weights,
        wgrad.d_bias: inputs[wgrad.d_bias] + inputs[layer.y].sum((0, 1, 2, 3)),
    }
    for tensor, result in results.items():
        assert_close(result, expected[tensor], 2e-5)


@pytest.mark.parametrize("name", ["3x3", "thin", "large 1x1"])
def test_weights_are_packed_again_whenever_they_change(name):
    layer, backend = CASES[name][1], backend_for()
    conv, source = layer.forward(), layer.weights.like("source")
    inputs = random_inputs([conv])
    first = run_program([conv], inputs | {source: inputs[layer.weights]}, backend)[conv.y]
    [run], [triple] = (
        backend.load([[conv]]),
        backend.load([[ops.Merge(source, None, layer.weights, weights=(3, 0))]]),
    )
    for change, factor in (
        (lambda: None, 1),
        (lambda: backend.write(layer.weights, 2 * inputs[layer.weights]), 2),
        (triple, 3),
    ):
        change()
        run()
        assert_close(backend.read(conv.y)(), factor * first, 1e-5)


def test_a_prediction_by_strassen_has_the_same_bits_in_any_batch():
    def last_image(batch):
        layer = Layer(batch, 13, 380, 480, 1)
        random = np.random.default_rng(0)
        weights, images = random.normal(size=layer.weights.shape), random.normal(size=layer.x.shape)
        inputs = {layer.weights: weights, layer.x: images[::-1]}
        [y] = run_program([layer.forward()], inputs, backend_for(unit="avx2")).values()
        return y[-1]

    assert np.array_equal(last_image(1), last_image(4))


@pytest.mark.parametrize("name", QUICK)
def test_a_nan_stays_within_its_image(name):
    layer = CASES[name][1]
    inputs = random_inputs(program := [layer.forward(function=ops.Function("relu"))])
    inputs[layer.x][1, 0, 0, 1, 0] = np.nan
    [y] = run_program(program, inputs, backend_for()).values()
    assert np.flatnonzero(np.isnan(y).any((1, 2, 3, 4))).tolist() == [1]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("name", QUICK)
def test_an_image_of_nans_or_infinities_changes_no_bit_of_the_others(name, poison):
    """In the forward pass and dgrad. Strassen's case has an odd number of pixels to pair."""
    layer = CASES[name][1]
    inputs = random_inputs(program := layer.unfused()[:2])
    clean = run_program(program, inputs, backend_for(unit="avx2"))
    inputs[layer.x][1] = inputs[layer.y][1] = poison
    for tensor, result in run_program(program, inputs, backend_for(unit="avx2")).items():
        assert not np.isfinite(result[1]).all()
        assert np.array_equal(np.delete(result, 1, 0), np.delete(clean[tensor], 1, 0))
