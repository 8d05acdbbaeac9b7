"""Initial values of weights, in PyTorch's layout: outputs first."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from cudacnn.layers.parameters import Initializer, Shape

Scheme = Literal[
    "auto", "he", "xavier", "orthogonal", "uniform", "normal", "zeros", "identity", "whiten"
]
ATTENUATION = 0.1
PATCH_VALUES = 1 << 18  # copied at once for whitening; they fit in a core's cache
WHITENING_FLOOR = 5e-4  # keeps directions of tiny variance from being amplified without bound


def damping(depth: int) -> float:
    """The factor that `auto` applies to He initialisation, for `depth` hidden layers in a row.

    At He's scale, the features that reach a head are so large that the usual rates diverge in the
    first steps. A fixed factor for each layer would starve a deep network instead, so the layers
    share one attenuation between them.
    """
    return max(ATTENUATION ** (1 / max(depth, 1)), 0.5)


def filled(value: float) -> Initializer:
    return lambda rng, shape, images: np.full(shape, value)


def drawn(scheme: Scheme, scale: float | None, gain: float, fans: tuple[int, int]) -> Initializer:
    """`scale` is the bound of `uniform` and the deviation of `normal`, and multiplies the rest."""
    fan_in, fan_out = fans
    bound = 1 / math.sqrt(fan_in)

    def initialize(
        rng: "np.random.Generator", shape: Shape, images: Callable[[], np.ndarray]
    ) -> np.ndarray:
        match scheme:
            case "uniform":
                return rng.uniform(-1, 1, shape) * (scale or bound)
            case "normal":
                return rng.standard_normal(shape, np.float32) * (scale or bound)
            case "he" | "auto":
                weights = rng.standard_normal(shape, np.float32) * gain * bound
            case "xavier":
                weights = rng.uniform(-1, 1, shape) * math.sqrt(6 / (fan_in + fan_out))
            case "orthogonal":
                weights = _orthogonal(rng, math.prod(shape) // fan_in, fan_in) * gain
            case "zeros":
                weights = np.zeros(shape)
            case "identity":
                weights = _with_identity(rng.uniform(-bound, bound, shape))
            case "whiten":
                weights = _whitening(images(), shape)
        return weights.reshape(shape) * (scale or 1)

    return initialize


def _orthogonal(rng: "np.random.Generator", rows: int, columns: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return q if rows >= columns else q.T


def _with_identity(weights: np.ndarray) -> np.ndarray:
    """The first filters each copy one input channel."""
    channels = np.arange(min(weights.shape[:2]))
    weights[channels] = 0
    weights[channels, channels, *((n - 1) // 2 for n in weights.shape[2:])] = 1
    return weights


def _whitening(images: np.ndarray, shape: Shape) -> np.ndarray:
    """The patches' principal directions at unit variance, and their negatives, for ReLU."""
    size = (1, *shape[2:])[-3:]
    patches = np.lib.stride_tricks.sliding_window_view(images, size, axis=(1, 2, 3))
    values = math.prod(shape[1:])
    products = np.zeros((values, values))
    for start in range(0, len(patches), step := max(PATCH_VALUES // patches[0].size, 1)):
        # A patch in each column, so that the copy's inner loop runs along an image's row.
        columns = (
            patches[start : start + step].transpose(4, 5, 6, 7, 0, 1, 2, 3).reshape(values, -1)
        )
        products += columns @ columns.T
    variances, directions = np.linalg.eigh(products / (patches.size // values))
    strongest = (directions / np.sqrt(variances.clip(0) + WHITENING_FLOOR)).T[::-1]
    half = strongest[: (shape[0] + 1) // 2]
    return np.concatenate([half, -half])[: shape[0]]
