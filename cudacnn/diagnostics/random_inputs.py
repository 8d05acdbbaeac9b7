"""Valid random values for any operation's tensors, so that it can run without its network."""

import math
from collections.abc import Iterator

import numpy as np

from cudacnn.kernels.ops import Op
from cudacnn.kernels.tensor import Real, Tensor

# Values are multiples of this. Short sums of their products are then exact in fp32, so the device
# and the reference cannot land on different sides of a ReLU's kink or of a tie in max pooling.
RESOLUTION = 1 / 32


def random_inputs(op: Op, rng: np.random.Generator) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Values for what the operation reads, and for what it writes, since it may add to that."""
    tensors = op.reads() + op.writes()
    batch = max((tensor.shape[0] for tensor in tensors if len(tensor.shape) == 5), default=1)
    return ((tensor, _values(tensor, batch, rng)) for tensor in tensors)


def _values(tensor: Tensor, batch: int, rng: np.random.Generator) -> np.ndarray:
    if tensor.initial is not None:
        return tensor.initial
    if isinstance(tensor.dtype, Real):
        return _reals(tensor.shape, rng)
    values = np.zeros(tensor.shape, tensor.dtype)
    if tensor.dtype == np.uint8:  # stored images
        values[...] = rng.integers(256, size=tensor.shape)
    if tensor.dtype == np.float32:  # cached features
        values[...] = _reals(tensor.shape, rng)
    fields = {
        "live": batch, "keep": 1, "average": 0.9,
        "rate": 0.1, "momentum": 0.9, "bias_correction1": 1, "bias_correction2": 1,
        "labels": (1, 0), "weights": (1 / batch, 0), "warp": np.eye(3, 4), "colour": np.eye(3, 4),
    }  # fmt: skip
    for name in tensor.dtype.names or ():
        is_key = name == "key"
        values[name] = rng.integers(2**32, size=tensor.shape) if is_key else fields.get(name, 0)
    return values


def _reals(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Feature maps and weights have either sign. The rest are positive, as a variance must be."""
    steps = round(1 / RESOLUTION)
    if len(shape) < 4:
        return rng.integers(steps // 2, 2 * steps, shape) * RESOLUTION
    # Weights shrink by about the root of their fan-in, so that no activation saturates.
    scale = 2 ** -round(math.log2(shape[1] * shape[2]) / 2) if len(shape) == 4 else 1
    return rng.integers(-2 * steps, 2 * steps + 1, shape, np.int8) * (RESOLUTION * scale)
