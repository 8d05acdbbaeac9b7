import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cudacnn.kernels import ops
from cudacnn.kernels.cpu import CpuBackend, winograd
from cudacnn.kernels.tensor import Tensor


@pytest.mark.parametrize("precision, tolerance", [("fp64", 1e-12), ("fp32", 2e-5)])
@pytest.mark.parametrize("plane, padding", [((7, 11), (1, 1)), ((13, 6), (0, 2))])
def test_all_three_passes_agree_with_pytorch(plane, padding, precision, tolerance):
    torch.manual_seed(0)
    x, w = (torch.randn(s).double().requires_grad_() for s in ((50, 48, *plane), (50, 48, 3, 3)))
    y = F.conv2d(x, w, padding=padding)
    y.backward(dy := torch.randn(y.shape).double())

    def maps(values):
        return values.detach().movedim(1, 3)[:, None].numpy()

    def filters(values):
        return values.detach().permute(2, 3, 1, 0).reshape(1, 9, 48, 50).numpy()

    arrays = maps(x), filters(w), maps(dy), maps(y), maps(x.grad), filters(w.grad)
    tensors = x, w, dy, y, dx, dw = [Tensor("t", array.shape, persistent=True) for array in arrays]
    backend, window = CpuBackend(precision), ops.Window((1, 3, 3), padding=(0, *padding))
    assert winograd.pays(window, 48, y.shape)
    for tensor, array in zip(tensors[:3], arrays, strict=False):
        backend.write(tensor, array)
    passes = [
        ops.Conv(x, w, y, window),
        ops.ConvInputGradient(dy, w, dx, window),
        ops.ConvWeightGradient(x, dy, dw, None, window),
    ]
    backend.load([passes])[0]()
    for tensor, expected in zip(tensors[3:], arrays[3:], strict=True):
        np.testing.assert_allclose(
            backend.read(tensor)(), expected, 0, tolerance * abs(expected).max()
        )
