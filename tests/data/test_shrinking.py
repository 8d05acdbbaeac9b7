import platform

import numpy as np
import pytest

from cudacnn.data import shrinking
from cudacnn.data.shrinking import shrink, with_opencv
from cudacnn.kernels.cpu.input.area import shrink_by_area
from tests.data.files import noise


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_the_kernel_gives_opencvs_pixels(channels):
    rng = np.random.default_rng(channels)
    tolerance = 0 if platform.machine() in ("x86_64", "AMD64") else 1
    for height, width in rng.integers(2, 200, (50, 2)).tolist():
        image = noise(height, width + 3, channels)[:, 3:]
        size = int(rng.integers(1, height + 1)), int(rng.integers(1, width + 1))
        if height % size[0] or width % size[1]:
            errors = shrink_by_area(image, size).astype(int) - with_opencv(image, size)
            assert np.abs(errors).max() <= tolerance


@pytest.mark.parametrize("size", [(25, 31), (20, 30), (50, 11), (40, 31)])
def test_no_result_depends_on_whether_the_kernel_is_loaded(monkeypatch, size):
    monkeypatch.setattr(shrinking, "COMPILED_AFTER", 0)
    monkeypatch.setattr(shrinking, "SMALLEST_COMPILED", 0)
    image = noise(40, 60, 3)
    for each in image, image[::-1], image[:, ::-1], image[..., :2], image * np.uint16(257):
        assert np.array_equal(shrink(each, size), with_opencv(each, size))
