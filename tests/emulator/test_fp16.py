"""The emulator's fp16 conversions against NumPy's."""

import numpy as np

from cudacnn.kernels.ops import Merge
from cudacnn.kernels.tensor import Real
from tests.emulator import cuda_backend
from tests.kernels.samples import maps


def test_every_value_and_every_tie_rounds_as_in_numpy():
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact + np.append(exact[1:], np.float32(65536))) / 2
    values = np.concatenate([exact, -ties, np.nextafter(ties, 0), [1e9, -np.inf, np.nan, 1e-30]])
    x = maps("x", (1, len(values)), Real.FULL)
    rounded, widened = x.like("rounded", Real.WORKING), x.like("widened")
    x.persistent = widened.persistent = True
    backend = cuda_backend("mma-fp16")
    (run,) = backend.load([[Merge(x, None, rounded), Merge(rounded, None, widened)]])
    backend.write(x, values.reshape(x.shape))
    run()
    with np.errstate(over="ignore"):
        expected = values.astype(np.float16)
    np.testing.assert_array_equal(backend.read(widened)().ravel(), expected)
