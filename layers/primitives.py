"""The primitives that layers are written in.

Each checks its inputs' shapes, raising ValueError, and makes its own output `y`. Each has one rule
in plan/lowering.py, one in plan/autodiff.py and one in cudacnn/export.

A map is an N x D x H x W x C tensor. N is 1 for a map that is computed from parameters alone.
"""

import math
import operator
from functools import cached_property

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from cudacnn.kernels import ops
from cudacnn.kernels.ops.attention import HEAD_MULTIPLE, LARGEST_HEAD
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers.geometry import describe, require_windows_on_pixels
from cudacnn.layers.moves import Move
from cudacnn.layers.parameters import Shape


class Primitive(Struct, eq=False, dict=True):
    def __post_init__(self) -> None:
        self.y = self.output()

    def output(self) -> Tensor:
        """Checks the inputs, and returns a new tensor for the result. The graph names it."""
        raise NotImplementedError

    @cached_property
    def inputs(self) -> list[Tensor]:
        items = [item for v in astuple(self) for item in (v if isinstance(v, tuple) else (v,))]
        return [item for item in items if isinstance(item, Tensor)]


class Unary(Primitive):
    """The base of primitives whose output has the shape of their map `x`."""

    x: Tensor

    def output(self) -> Tensor:
        return Tensor("", map_shape(self.x), self.x.dtype)


class Apply(Unary):
    function: ops.Function


class Dropout(Unary):
    dropout: ops.Dropout


class Broadcasting(Unary):
    """The base of primitives whose `other` input is repeated along its axes of length 1."""

    other: Tensor

    def output(self) -> Tensor:
        if not self.is_per_channel:
            _require_broadcastable(map_shape(self.other), map_shape(self.x))
        return super().output()

    @property
    def is_per_channel(self) -> bool:
        return self.other.shape != self.x.shape and is_channel_vector(self.other, self.x)


class Add(Broadcasting):
    """y = x + other"""


class Multiply(Broadcasting):
    """y = x * other"""


class Merge(Unary):
    """A weighted sum, the maximum or the minimum of maps of one shape, as in `ops.Merge`."""

    other: Tensor | None
    mode: ops.MergeMode
    weights: tuple[float, float]

    def output(self) -> Tensor:
        if self.other and self.other.shape != self.x.shape:
            raise ValueError(f"{_described(self.x)} and {_described(self.other)} differ in shape")
        if self.mode != "sum" and not (self.other and self.weights == (1, 1)):
            raise ValueError(f"a {self.mode} takes two tensors and no weights")
        return super().output()


class Broadcast(Primitive):
    """Repeats x along its axes of length 1."""

    x: Tensor
    shape: Shape
    dtype: Real | np.dtype

    def output(self) -> Tensor:
        _require_broadcastable(map_shape(self.x), self.shape)
        return Tensor("", self.shape, self.dtype)


class Sum(Primitive):
    """y = scale * the sum of x over `axes`, which keep a length of 1. The batch is not summed."""

    x: Tensor
    axes: tuple[int, ...]
    scale: float

    def output(self) -> Tensor:
        if not set(self.axes) <= {1, 2, 3, 4}:
            raise ValueError("a sum runs over the axes of one sample")
        shape = tuple(1 if axis in self.axes else n for axis, n in enumerate(map_shape(self.x)))
        return Tensor("", shape, self.x.dtype)


class AsMap(Primitive):
    """Gives a parameter, which is stored as positions x channels, the shape of a map."""

    x: Tensor
    grid: Shape

    def output(self) -> Tensor:
        if self.x.shape != (math.prod(self.grid), self.x.channels):
            raise ValueError(f"`{self.x.name}` does not have a value for each position")
        return Tensor("", (1, *self.grid, self.x.channels), self.x.dtype)


class Gather(Primitive):
    """Picks elements of each sample by a table, as `ops.Gather` does. The table may repeat them.

    A table of three axes makes filters. `moves` are the steps that made the table, if any did.
    """

    sources: tuple[Tensor, ...]
    table: np.ndarray
    moves: tuple[Move, ...] | None = None

    def output(self) -> Tensor:
        first, table = self.sources[0], self.table
        if len({(source.shape[0], source.dtype) for source in self.sources}) > 1:
            raise ValueError("the sources of a gather differ in their batch or their precision")
        if table.dtype.kind != "i" or table.ndim not in (3, 4) or not table.size:
            raise ValueError("a gather needs a table of integers that is D x H x W x C")
        count = sum(source.size for source in self.sources) // first.shape[0]
        if table.min() < -1 or table.max() >= count:
            raise ValueError(f"a gather's table reaches outside the {count:,} values of a sample")
        shape = (first.shape[0], *table.shape)
        return (
            Tensor("", shape, first.dtype) if table.ndim == 4 else Tensor("", shape, padded=(2, 3))
        )


class Pool(Primitive, dict=True):
    x: Tensor
    pooling: ops.Pooling
    grid: Shape

    def output(self) -> Tensor:
        batch, *inputs, channels = map_shape(self.x)
        require_windows_on_pixels(self.pooling.window, inputs, self.grid)
        return Tensor("", (batch, *self.grid, channels), self.x.dtype)

    @cached_property
    def argmax(self) -> Tensor | None:
        """The tap that max or min pooling chose in each window, saved for the gradient."""
        index = np.dtype(np.uint8 if self.pooling.window.taps <= 256 else np.int32)
        selects = self.pooling.mode in ("max", "min")
        return self.y.like(f"{self.y.name}:argmax", index) if selects else None


class Convolve(Primitive):
    """Weights and bias are laid out as kernels/ops/convolution.py says."""

    x: Tensor
    weights: Tensor
    bias: Tensor | None
    window: ops.Window
    grid: Shape
    groups: int = 1
    dtype: Real = Real.WORKING

    def output(self) -> Tensor:
        batch, depth, height, width, channels = map_shape(self.x)
        window, filters = self.window, self.weights
        if len(filters.shape) != 4 or filters.padded != ((2, 3) if self.groups == 1 else (3,)):
            raise ValueError(
                f"`{filters.name}` was not declared as filters in {self.groups} groups"
            )
        positions, taps, inputs, outputs = filters.shape
        if (taps, inputs * self.groups) != (window.taps, channels) or outputs % self.groups:
            raise ValueError(
                f"`{filters.name}` has {taps} taps of {inputs} channels in {self.groups} groups, "
                f"but its window has {window.taps} taps and its input {channels} channels"
            )
        if positions not in (1, math.prod(self.grid)):
            raise ValueError(f"`{filters.name}` has filters for {positions} positions")
        if self.bias and self.bias.shape != (positions, outputs):
            raise ValueError(f"`{self.bias.name}` does not have one value for each filter")
        after = window.padding_after((depth, height, width), self.grid)
        most = map(max, window.padding, window.span)
        if min(self.grid) < 1 or any(map(operator.gt, after, most)):
            raise ValueError(f"{self.grid} windows do not fit an input of {_described(self.x)}")
        return Tensor("", (batch, *self.grid, outputs), self.dtype)

    @property
    def flops(self) -> int:
        return 2 * self.y.size * self.weights.shape[1] * self.weights.shape[2]


class FftConvolve(Convolve):
    """A convolution as a product of spectra, for shared filters in one group and no bias."""

    def output(self) -> Tensor:
        if self.bias or self.groups > 1 or self.weights.shape[0] > 1:
            raise ValueError("an FFT convolution has shared filters, one group and no bias")
        return super().output()

    @cached_property
    def lengths(self) -> ops.Triple:
        """The FFT's lengths: the padded input's, rounded up until no prime factor is over 7."""
        inputs = self.x.shape[1:4]
        padded = np.add(inputs, self.window.padding) + self.window.padding_after(inputs, self.grid)
        depth, height, width = (
            next(n for n in range(least, 2 * least + 1) if pow(2 * 3 * 5 * 7, 32, n) == 0)
            for least in padded.tolist()
        )
        return depth, height, width

    @cached_property
    def spectra(self) -> tuple[Tensor, Tensor]:
        """The spectra of x and of the filters, saved for the gradient."""
        name, dtype = f"{self.y.name}:spectrum", np.dtype(np.complex64)
        of_x, of_filters = (
            Tensor(name, ops.spectrum_shape(count * self.x.channels, self.lengths), dtype, ())
            for count in (self.x.shape[0], self.y.channels)
        )
        return of_x, of_filters


class MixFilters(Primitive):
    """Masks or weighs each connection from an input to an output, as in `ops.MixWeights`."""

    weights: Tensor
    connected: Tensor
    mix: Tensor | None

    def output(self) -> Tensor:
        if any(t and t.shape != self.weights.shape[2:] for t in (self.connected, self.mix)):
            raise ValueError("a table of connections must be inputs x outputs")
        return self.weights.like("", Real.WORKING)


class Normalize(Unary):
    """The base of primitives that standardise x, then scale by gamma and shift by beta."""

    gamma: Tensor | None
    beta: Tensor | None
    epsilon: float

    def output(self) -> Tensor:
        for vector in self.inputs[1:]:
            if not is_channel_vector(vector, self.x):
                raise ValueError(f"`{vector.name}` must be a parameter with one value a channel")
        return super().output()


class BatchNorm(Normalize, dict=True):
    """Batch norm. With a `momentum`, it takes the batch's statistics and updates its own."""

    running_mean: Tensor
    running_variance: Tensor
    momentum: float | None

    @cached_property
    def saved(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mean, inverse_std, scale and shift of `ops.Statistics`, saved for the gradient."""
        roles = "mean", "inverse_std", "scale", "shift"
        mean, inverse_std, scale, shift = (
            self.running_mean.like(f"{self.y.name}:{role}") for role in roles
        )
        return self.running_mean if self.momentum is None else mean, inverse_std, scale, shift


class LayerNorm(Normalize):
    """Standardises the channels of each pixel."""


class ResponseNorm(Unary):
    response: ops.Response


class Attention(Primitive, dict=True):
    """Multi-head self-attention among the positions of each image, as in `ops.Attention`."""

    qkv: Tensor
    heads: int
    pool: bool = False  # whether only the first position is a query

    def output(self) -> Tensor:
        images, *positions, channels = map_shape(self.qkv)
        size, left = divmod(channels, 3 * self.heads)
        if left or size % HEAD_MULTIPLE or size > LARGEST_HEAD:
            raise ValueError(
                f"a head's channels must be a multiple of {HEAD_MULTIPLE}, up to {LARGEST_HEAD}, "
                f"but `heads: {self.heads}` gives each {channels / 3 / self.heads:.4g} "
                f"of the {channels / 3:g}"
            )
        queries = (1, 1, 1) if self.pool else positions
        return Tensor("", (images, *queries, channels // 3), self.qkv.dtype)

    @cached_property
    def logsumexp(self) -> Tensor:
        """The log of each softmax's denominator, saved for the gradient."""
        shape = self.y.shape[0], self.heads, math.prod(self.y.shape[1:4])
        return Tensor(f"{self.y.name}:logsumexp", shape, Real.FULL, ())

    @property
    def flops(self) -> int:
        return ops.multiply_flops(ops.Attention(self.qkv, self.y, None, self.heads))


def is_channel_vector(vector: Tensor, x: Tensor) -> bool:
    return vector.dtype is Real.FULL and vector.size == vector.channels == x.channels


def map_shape(x: Tensor) -> Shape:
    if len(x.shape) != 5 or x.padded not in ((-1,), (4,)) or not isinstance(x.dtype, Real):
        raise ValueError(
            f"`{x.name}` is not a map: filters can only be convolved, "
            "and constants come from `net.constant`"
        )
    return x.shape


def _require_broadcastable(small: Shape, large: Shape) -> None:
    if any(length not in (1, wanted) for length, wanted in zip(small, large, strict=True)):
        raise ValueError(f"{describe(small[1:])} does not broadcast to {describe(large[1:])}")


def _described(x: Tensor) -> str:
    return describe(map_shape(x)[1:])
