"""A large image's mean is summed in parts, and a gated map overwrites its input where it may."""

import numpy as np
import pytest

from cudacnn.kernels import ops
from cudacnn.kernels.cpu.program import LoweredProgram
from cudacnn.kernels.tensor import Tensor
from tests.kernels.cpu.running import assert_close, backend_for, run_program


def squeezed(images):
    x = Tensor("x", images.shape)
    y = Tensor("y", (len(images), 1, 1, 1, x.channels))
    program = [ops.Squeeze(ops.Activated(x), y, 1 / np.prod(images.shape[1:4]))]
    return run_program(program, {x: images}, backend_for(threads=2))[y]


def test_the_parts_add_up_to_the_mean_whatever_the_batch():
    images = np.random.default_rng(0).random((3, 1, 61, 67, 21), np.float32)
    means = squeezed(images)
    assert_close(means, images.mean((1, 2, 3), np.float64), 1e-5)
    np.testing.assert_array_equal(squeezed(images[2:]), means[2:])


@pytest.mark.parametrize("read_again", [False, True])
def test_gated_maps_overwrite_only_inputs_that_are_needed_no_more(read_again):
    source, result = (Tensor("", (2, 1, 5, 7, 21), persistent=True) for _ in range(2))
    x, once, twice = (Tensor("", source.shape) for _ in range(3))
    gate, backend = Tensor("", (2, 1, 1, 1, 21), persistent=True), backend_for()
    program = [
        ops.Merge(source, None, x),
        ops.Excite(ops.Activated(x), gate, once),
        ops.Excite(ops.Activated(once), gate, twice),
        ops.Merge(twice, x if read_again else source, result),
    ]
    offsets = LoweredProgram(program, backend.target, backend.memory).offsets
    assert offsets[once] == offsets[twice]
    assert (offsets[x] != offsets[once]) == read_again

    backend.write(source, values := np.random.default_rng(0).random(source.shape))
    backend.write(gate, np.full(gate.shape, 3))
    backend.load([program])[0]()
    assert_close(backend.read(result)(), 10 * values, 1e-6)
