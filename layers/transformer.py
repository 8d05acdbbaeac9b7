"""The layers of a vision transformer. A sequence of tokens is a map with a height of 1."""

import functools
import math

import numpy as np

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers import initializers, moves, primitives
from cudacnn.layers.base import Layer, Weighted
from cudacnn.layers.builder import Builder
from cudacnn.layers.convolution import Shared
from cudacnn.layers.geometry import slide, triple
from cudacnn.layers.options import Count, Sizes, Tuning
from cudacnn.layers.parameters import Parameter, Shape

EMBEDDING_DEVIATION = 0.02
LARGEST_RESAMPLING = 1 << 26  # elements of the matrix


class PatchEmbedding(Shared):
    """A convolution whose windows tile its input, with no pixel left over."""

    patch: Sizes

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        for length, patch in zip(x.shape[1:4], triple(self.patch, x.shape[1], 1), strict=True):
            if length % patch:
                below = length // patch * patch
                nearest = " or ".join(str(size) for size in (below, below + patch) if size)
                raise ValueError(
                    f"its patches are {patch} pixels across, so the images' size must be a "
                    f"multiple of {patch}, such as {nearest}, and not {length}"
                )
        return self.convolve(net, x, *slide(x, self.patch, self.patch))


class Embedding(Layer, Tuning):
    def vectors(self, factors: Shape) -> Parameter:
        """As in timm, it is 1 x vectors x channels, and has the layer's own name and no decay."""
        channels, count = factors[0], math.prod(factors)
        shape = 1, count // channels, channels
        initialize = initializers.drawn("normal", EMBEDDING_DEVIATION, 1, (1, 1))
        name = self.name
        return Parameter(
            name, name, "bias", shape, factors, initialize, self, count, as_stored=True
        )


class PositionEmbedding(Embedding):
    """Adds a learned vector to each position. Their `grid` is resampled to the input's size."""

    grid: Sizes

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        learned, grid = triple(self.grid, x.shape[1], 1), x.shape[1:4]
        if math.prod(learned + grid) > LARGEST_RESAMPLING:
            sizes = f"{math.prod(learned):,} positions to {math.prod(grid):,}"
            raise ValueError(f"resampling {sizes} is too much: use larger patches")
        # Resampling is linear, so it is a 1 x 1 convolution with the embedding as its filters.
        matrix = _resampling(learned, grid).reshape(1, *grid, -1)
        shares = Tensor(f"{self.name}:resampling", matrix.shape, persistent=True, initial=matrix)
        filters = net.filters(self.vectors((x.channels, 1, shares.channels, 1)))
        resampled = primitives.Convolve(shares, filters, None, ops.Window(), grid, dtype=Real.FULL)
        return net.add(x, net.record(resampled))


class Tokens(Embedding):
    """Puts `count` learned tokens before its input's positions, which become one sequence."""

    count: Count = 1

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        vectors = net.declare(self.vectors((x.channels, self.count, 1, 1)))
        tokens = net.record(primitives.AsMap(vectors, (1, 1, self.count)))
        return net.rearrange([tokens, x], _as_sequence(x), moves.Concat(3))


class FirstToken(Layer):
    """Keeps only the first position, where the class token is."""

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return net.rearrange([x], _as_sequence(x), moves.Slice(3, 0, 1))


class Attention(Weighted):
    """Multi-head self-attention among all positions, with its projections named as in timm."""

    heads: Count
    pool: bool = False  # computes only the first position's result

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        qkv = self._project(net, x, "qkv", 3 * x.channels)
        return self._project(net, net.attention(qkv, self.heads, self.pool), "proj", x.channels)

    def _project(self, net: Builder, x: Tensor, role: str, channels: int) -> Tensor:
        matrix = self.weight((channels, x.channels), (channels, 1, x.channels, 1), f"{role}.weight")
        weights, bias = net.filters(matrix), self.declare_bias(net, (channels,), f"{role}.bias")
        return net.conv(x, weights, bias, ops.Window(), x.shape[1:4])


def _as_sequence(x: Tensor) -> moves.Reshape:
    return moves.Reshape((x.channels, 1, 1, -1))


@functools.lru_cache(4)
def _resampling(old: Shape, new: Shape) -> np.ndarray:
    """New positions x old positions."""
    return functools.reduce(np.kron, map(_bicubic, old, new))


def _bicubic(old: int, new: int) -> np.ndarray:
    """PyTorch's bicubic weights with `antialias`: Keys' kernel, widened when the axis shrinks."""
    step = old / new
    d = np.abs((np.arange(new)[:, None] + 0.5) * step - (np.arange(old) + 0.5)) / max(step, 1)
    near, far = (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2
    weights = np.select([d < 1, d < 2], [near, far])
    return weights / weights.sum(1, keepdims=True)
