"""Lines that are only cropped are copied, and must equal what interpolation gives."""

import numpy as np
import pytest

from cudacnn.kernels import ops, records
from cudacnn.kernels.tensor import Tensor, constant
from tests.kernels.cpu.running import backend_for, run_program

SIDE, CROP = 23, 19
# Inside the image, at its corner, past each edge, and between pixels.
SHIFTS = (2, 1), (4, 4), (-1, 0), (5, 0), (0, -1), (0, 5), (0.5, 0), (0, 0.5)


def augmented(images, record):
    views = np.zeros((len(SHIFTS) + 2, 1), record)
    warps = views["warp"][:, 0]
    warps[:] = np.eye(3, 4)
    warps[2:, 1:, 3], views["image"] = SHIFTS, 1
    warps[0, 2, 2:], warps[1, 1, 2] = (-1, CROP), 1  # mirrored, and sheared
    channels = images.shape[-1]
    y = Tensor("y", (len(views), 1, CROP, CROP, channels))
    tensors = Tensor("images", images.shape, images.dtype, ()), constant("views", views)
    targets = constant("targets", np.zeros(len(views), records.TARGET))
    mean, std = (0.1, 0.2, 0.3)[:channels], (0.7, 0.8, 0.9)[:channels]
    program = [ops.Augment(*tensors, targets, y, 255.0, mean, std)]
    return run_program(program, {tensors[0]: images}, backend_for())[y]


@pytest.mark.parametrize("dtype, channels", [(np.uint8, 3), (np.uint16, 1), (np.float32, 2)])
def test_a_copied_line_has_the_same_bits_as_an_interpolated_one(dtype, channels):
    images = np.random.default_rng(0).uniform(0, 255, (2, 1, SIDE, SIDE, channels)).astype(dtype)
    copied, interpolated = (augmented(images, kind) for kind in (records.VIEW, records.EDITED_VIEW))
    np.testing.assert_array_equal(copied, interpolated)
    expected = (images[1, 0, 2 : 2 + CROP, 1 : 1 + CROP, 0] / 255 - 0.1) / 0.7
    np.testing.assert_allclose(copied[2, 0, ..., 0], expected, 0, 1e-6)
