"""A convolution's gradients from a dy that lacks the row and column that no pooling window has."""

import contextlib

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.layers.plan.fusion.consumers import crop_unpooled_gradients
from tests.kernels.consumers import unpooling
from tests.kernels.convolutions import Layer
from tests.kernels.forced_tiles import forced_method
from tests.kernels.harness import compare
from tests.kernels.samples import maps, normal

SLOW = pytest.mark.slow


def unpool_then_gradients(layer):
    batch, depth, height, width, channels = layer.y.shape
    pooled = maps("pooled", (batch, depth, height // 2, width // 2, channels))
    unpool = unpooling(pooled, (height % 2, width % 2))
    gradients = layer.input_gradient(), layer.weight_gradient(bias=True)
    return [unpool, *(replace(op, dy=unpool.dx) for op in gradients)]


@pytest.mark.parametrize("layer, tier, method", [
    (Layer(3, (7, 5), 24, 40, 3, padding=1), "wgmma", "halo"),
    pytest.param(Layer(3, (7, 6), 24, 40, 3, padding=1), "wgmma", "im2col", marks=SLOW),
    pytest.param(Layer(2, (10, 9), 8, 8, 3, stride=2, padding=1), "mma", None, marks=SLOW),
    pytest.param(Layer(2, (6, 9), 8, 8, 1), "plain", None, marks=SLOW),
])  # fmt: skip
def test_the_gradients_stay_the_same(layer, tier, method):
    whole = unpool_then_gradients(layer)
    cropped = crop_unpooled_gradients(whole)
    assert cropped[1].dy.shape[2:4] == tuple(n // 2 * 2 for n in layer.y.shape[2:4])
    inputs, outputs = (
        normal(whole[0].dy, layer.x, layer.weights),
        whole[1].writes() + whole[2].writes(),
    )
    with forced_method(method) if method else contextlib.nullcontext():
        before, after = (compare(program, inputs, outputs, tier) for program in (whole, cropped))
    for tensor in outputs:
        np.testing.assert_allclose(after[tensor], before[tensor], 2**-7, 1e-4)


def test_a_gradient_with_another_reader_stays_whole():
    program = unpool_then_gradients(Layer(3, 7, 8, 8, 3, padding=1))
    dy = program[0].dx
    program.append(ops.Pointwise(dy, dy.like("copy")))
    assert crop_unpooled_gradients(program) == program
