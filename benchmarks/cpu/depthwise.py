"""A depthwise convolution's three passes."""

from collections.abc import Collection

import numpy as np

from benchmarks.cpu.measuring import Rows, in_new_process, median_seconds, milliseconds
from cudacnn.kernels import ops
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.kernels.tensor import Tensor

BATCH = 16
# Filter size, stride, side and channels.
LAYERS = (3, 1, 56, 128), (3, 2, 56, 144), (3, 1, 14, 480), (7, 1, 56, 96), (7, 1, 14, 384)


def _ours(size: int, stride: int, side: int, channels: int) -> float:
    window = ops.Window((1, size, size), (1, stride, stride), (0, size // 2, size // 2))
    shapes = [(BATCH, 1, n, n, channels) for n in (side, side // stride)] + [
        (1, size**2, 1, channels)
    ]
    x, dy, weights, dx, y, d_weights = (Tensor("", shape, persistent=True) for shape in 2 * shapes)
    backend, random = CpuBackend(), np.random.default_rng(0)
    for tensor in x, dy, weights:
        backend.write(tensor, random.standard_normal(tensor.shape, np.float32))
    passes = [
        ops.Conv(x, weights, y, window, channels),
        ops.ConvInputGradient(dy, weights, dx, window, channels),
        ops.ConvWeightGradient(x, dy, d_weights, None, window, channels),
    ]
    return median_seconds(backend.load([passes])[0])


def _pytorch() -> list[float]:
    import torch

    def seconds(
        size: int, stride: int, side: int, channels: int, layout: torch.memory_format
    ) -> float:
        conv = torch.nn.Conv2d(
            channels, channels, size, stride, size // 2, groups=channels, bias=False
        )
        conv.to(memory_format=layout)
        x = torch.randn(BATCH, channels, side, side).to(memory_format=layout).requires_grad_()
        dy = torch.randn_like(conv(x))
        return median_seconds(lambda: torch.autograd.grad(conv(x), (x, conv.weight), dy))

    layouts = torch.contiguous_format, torch.channels_last
    return [min(seconds(*layer, layout) for layout in layouts) for layer in LAYERS]


def table(only: Collection[str]) -> Rows:
    yield "Depthwise, three passes", "Input", "cudacnn, ms", "PyTorch, ms", "Speed"
    for layer, theirs in zip(LAYERS, in_new_process(_pytorch), strict=True):
        (size, stride, side, channels), ours = layer, in_new_process(_ours, *layer)
        names = f"{size}x{size}, stride {stride}", f"{BATCH}x{side}x{side}x{channels}"
        yield *names, milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}"
