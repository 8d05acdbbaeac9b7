"""Fused layers give what the same layers give when each one's output is stored."""

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels import ops, records
from cudacnn.kernels.cpu import backend as cpu_backend
from cudacnn.kernels.cpu.conv import expansion
from cudacnn.kernels.cpu.fusion import fused
from cudacnn.kernels.tensor import Tensor, constant
from tests.kernels.convolutions import Layer, random_inputs
from tests.kernels.cpu.running import (
    VECTOR_UNITS,
    allocate_nans,
    assert_close,
    backend_for,
    run_program,
)

BLOCKS = {  # the depthwise layer, and the activation of both
    "5x5": (Layer(2, (9, 14), 43, 43, 5, padding=2, groups=43), "hard_swish"),
    "stride 2": (Layer(2, (31, 17), 20, 20, 3, 2, 1, groups=20), "silu"),
    "no padding": (Layer(1, (20, 10), 72, 72, (2, 3), (3, 2), groups=72), "relu"),
    "more padding than filter": (Layer(3, (2, 1), 5, 5, 3, padding=(9, 4), groups=5), "sigmoid"),
}
SLOW = pytest.mark.slow
CASES = [(name, None) for name in BLOCKS] + [
    pytest.param(name, unit, marks=SLOW) for name in ("5x5", "stride 2") for unit in VECTOR_UNITS
]


def block(name):
    layer, function = BLOCKS[name]
    first, second = (
        each.forward(bias=True, scale=each.vector("scale"), function=ops.Function(function))
        for each in (Layer(layer.batch, layer.size, 11, layer.inputs, 1), layer)
    )
    pooled = Tensor("pooled", (layer.batch, 1, 1, 1, layer.outputs))
    return [first, replace(second, x=first.y), ops.Squeeze(ops.Activated(second.y), pooled, 0.3)]


def fused_and_not(program, inputs, backend):
    """The outputs of all but the first operation, and the operations that were fused to."""
    outputs = [op.y for op in program[1:]]
    for tensor in *inputs, *outputs:
        tensor.persistent = True
    for tensor, array in inputs.items():
        backend.write(tensor, array)
    backend.load([program])[0]()
    results, parts = [backend.read(tensor)() for tensor in outputs], fused(program)
    expected = run_program(program, inputs, backend)
    assert fused(program) == program
    return results, [expected[tensor] for tensor in outputs], parts


@pytest.mark.parametrize("name, unit", CASES)
def test_a_block_is_one_kernel(name, unit, monkeypatch):
    monkeypatch.setattr(expansion, "ROWS_PER_SHARED", 3)  # so that there are several bands
    monkeypatch.setattr(cpu_backend, "allocate", allocate_nans)
    program = block(name)
    inputs = {t: x for t, x in random_inputs(program).items() if t not in [op.y for op in program]}
    results, expected, parts = fused_and_not(program, inputs, backend_for(unit=unit, threads=3))
    assert [part.unfused() for part in parts] == [program]
    for pair in zip(results, expected, strict=True):
        assert_close(*pair, 2e-6)


def test_a_tensor_that_is_read_again_is_stored():
    first, second, _ = block("5x5")
    program = [first, second, ops.Merge(first.y, second.y, second.y.like("sum"))]
    assert fused(program) == program


@pytest.mark.parametrize("taps, stride, padding", [(3, 2, 1), pytest.param(4, 3, 0, marks=SLOW)])
def test_a_first_layer_reads_padded_rows_in_place_of_unfolded_ones(taps, stride, padding):
    images = np.random.default_rng(0).integers(0, 256, (2, 1, 7, 77, 3), np.uint8)
    views = np.zeros((2, 1), records.VIEW)
    views["warp"], views["image"] = np.eye(3, 4), [[1], [0]]
    views["warp"][1, 0, 2, 3] = 0.5  # so it is interpolated
    columns = (77 + 2 * padding - taps) // stride + 1
    layer = Layer(2, (7, columns), 3 * taps, 10, (3, 1), (2, 1), (1, 0))
    tensors = constant("images", images), constant("views", views)
    targets, unfold = np.zeros(2, records.TARGET), ops.Unfold(77, taps, stride, padding)
    augment = ops.Augment(
        *tensors, constant("targets", targets), layer.x, 255.0, (0.4,), (0.3,), unfold=unfold
    )
    inputs = {layer.weights: random_inputs([conv := layer.forward()])[layer.weights]}
    [result], [expected], parts = fused_and_not([augment, conv], inputs, backend_for())
    assert parts[0].y.size < layer.x.size
    np.testing.assert_array_equal(result, expected)
