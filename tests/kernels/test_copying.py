import numpy as np
import pytest

from cudacnn.kernels import copying
from cudacnn.kernels.copying import copy_into


@pytest.mark.parametrize("outputs", [256, 250])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_transposed_weights_land_in_a_padded_buffer(outputs, dtype):
    source = np.random.default_rng(0).random((outputs, 40, 9), np.float32).transpose(2, 1, 0)
    found, expected = np.zeros((2, 9, 48, 264), dtype)
    copy_into(found[:, :40, :outputs], source)
    expected[:, :40, :outputs] = source
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("padding", [0, 6])
def test_a_large_transposed_matrix_lands_in_place(dtype, padding):
    source = np.random.default_rng(0).random((1, 1050, 600), np.float32).swapaxes(1, 2)[:, 7:]
    found, expected = np.zeros((2, 1, 593, 1050 + padding), dtype)
    copy_into(found[..., :1050], source)
    expected[..., :1050] = source
    np.testing.assert_array_equal(found, expected)


def test_threads_share_a_long_vector(monkeypatch):
    monkeypatch.setattr(copying, "_thread_count", lambda: 3)
    source = np.arange(1_000_003, dtype=np.int32)
    copy_into(found := np.zeros_like(source), source)
    np.testing.assert_array_equal(found, source)
