"""A large image's mean is summed in parts, by several tasks."""

import numpy as np

from cudacnn.kernels import ops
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
