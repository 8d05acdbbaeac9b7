"""The calls that a layer's `lower` makes. Each records primitives, and returns their output.

A layer describes only its forward pass. Its gradients, its fusion with its neighbours and its ONNX
nodes are all derived from the primitives.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor, constant
from cudacnn.layers import moves, primitives
from cudacnn.layers.geometry import AXES, Axis, broadcast_shape, grid_of
from cudacnn.layers.graph import Graph
from cudacnn.layers.parameters import Shape

FEW_CHANNELS = 4  # up to this many, padding the channels to 8 would waste half of a GEMM or more


class Builder(Graph):
    may_unfold = False  # whether the current layer may choose the images' layout

    def constant(self, values: ArrayLike) -> Tensor:
        """A number, or an array shaped like a parameter: C, C x H x W or C x D x H x W."""
        array = np.atleast_1d(np.asarray(values, float))
        sample = np.moveaxis(array.reshape(len(array), *grid_of(array.shape)), 0, -1)
        return constant(f"{self.layer}:constant", sample[None], (-1,))

    def apply(self, x: Tensor, function: ops.FunctionName, a: float = 0, b: float = 0) -> Tensor:
        if function not in get_args(ops.FunctionName):
            raise ValueError(f"`{function}` is not one of {', '.join(get_args(ops.FunctionName))}")
        if function == "identity":
            return x
        return self.record(
            primitives.Apply(self._as_map(x), ops.Function(function, float(a), float(b)))
        )

    def add(self, a: Tensor, b: Tensor | float) -> Tensor:
        if not isinstance(b, Tensor):
            b = self.constant(np.full(a.channels, b))
        return self.record(primitives.Add(*self._operands(a, b)))

    def multiply(self, a: Tensor, b: Tensor | float) -> Tensor:
        if isinstance(b, Tensor):
            return self.record(primitives.Multiply(*self._operands(a, b)))
        return a if b == 1 else self.record(primitives.Merge(self._as_map(a), None, "sum", (b, 0)))

    def merge(
        self,
        a: Tensor,
        b: Tensor | None,
        mode: ops.MergeMode = "sum",
        weights: tuple[float, float] = (1, 1),
    ) -> Tensor:
        """Combines two tensors, which broadcast. Only a sum has `weights`, or may do without b."""
        if b and weights == (1, 1) and mode in ("sum", "product"):
            return self.add(a, b) if mode == "sum" else self.multiply(a, b)
        if mode == "sum" and not b:
            return self.multiply(a, weights[0])
        if mode == "sum" and b and a.shape != b.shape:
            return self.add(self.multiply(a, weights[0]), self.multiply(b, weights[1]))
        if b:
            a = self.broadcast(a, b)
            b = self.broadcast(b, a)
        return self.record(primitives.Merge(a, b, mode, weights))

    def pointwise(
        self,
        x: Tensor,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """x * scale + shift + addend"""
        x = self.multiply(x, scale) if scale else x
        for term in filter(None, (shift, addend)):
            x = self.add(x, term)
        return x

    def broadcast(self, x: Tensor, like: Tensor) -> Tensor:
        """Repeats x along each axis where it has a length of 1 and `like` has more."""
        shape = broadcast_shape(self._map_shape(x), self._map_shape(like))
        return self._expanded(x, shape, per_image=like in self.features)

    def reduce(
        self, x: Tensor, mode: Literal["sum", "mean", "max", "min"], axes: Sequence[Axis]
    ) -> Tensor:
        """Reduces each sample over some of its axes, which keep a length of 1."""
        if mode not in ("sum", "mean", "max", "min") or not set(axes) <= set(AXES):
            raise ValueError(f"it cannot take the {mode} over {axes}: the axes are {AXES}")
        x = self._as_map(x)
        numbers = tuple(n for n in range(1, 5) if AXES[n % 4] in axes and x.shape[n] > 1)
        if not numbers:
            return x
        if mode == "sum" or mode == "mean":
            count = math.prod(x.shape[n] for n in numbers) if mode == "mean" else 1
            return self.record(primitives.Sum(x, numbers, 1 / count))
        if 4 in numbers:  # pooling takes the extreme, so the channels go to a spatial axis first
            planes = self.rearrange([x], moves.Reshape((1, x.channels, 1, -1)))
            extremes = self.reduce(planes, mode, ["depth"])
            x = self.rearrange([extremes], moves.Reshape((1, *x.shape[1:4])))
            return self.reduce(x, mode, [axis for axis in axes if axis != "channels"])
        depth, height, width = (x.shape[n] if n in numbers else 1 for n in (1, 2, 3))
        grid = [1 if n in numbers else x.shape[n] for n in (1, 2, 3)]
        return self.pool(x, ops.Pooling(mode, ops.Window((depth, height, width))), grid)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if not 0 <= rate < 1:
            raise ValueError(f"a dropout rate must be at least 0 and under 1, not {rate}")
        if not (rate and self.training):
            return x
        # Each dropout gets its own salt, distinct from the one that input noise uses.
        earlier = sum(
            isinstance(each, primitives.Dropout) and each.y.name == self.layer
            for each in self.primitives
        )
        label = f"{self.layer}#{earlier}" if earlier else self.layer
        dropout = ops.Dropout(rate, zlib.crc32(label.encode()) >> 2 | 1 << 16, self.targets)
        return self.record(primitives.Dropout(self.per_image(x), dropout))

    def rearrange(self, sources: Sequence[Tensor], *steps: moves.Move) -> Tensor:
        maps = self._gatherable(sources)
        return self.record(primitives.Gather(maps, moves.table_of(maps, steps), steps))

    def gather(self, sources: Sequence[Tensor], table: np.ndarray) -> Tensor:
        """`table` is D x H x W x C. It numbers the sources' elements in that order; -1 is a 0."""
        return self.record(primitives.Gather(self._gatherable(sources), table))

    def pool(self, x: Tensor, pooling: ops.Pooling, grid: Sequence[int]) -> Tensor:
        return self.record(primitives.Pool(self.per_image(x), pooling, tuple(grid)))

    def conv(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        window: ops.Window,
        grid: Sequence[int] = (1, 1, 1),
        groups: int = 1,
        dtype: Real = Real.WORKING,
    ) -> Tensor:
        """`grid` is the output's depth, height and width."""
        if parameter := self._declared.get(weights):
            weights = self.weights.working[parameter.name]
        if bias and bias not in self._declared:  # computed, so it has the shape of a map
            return self.add(self.conv(x, weights, None, window, grid, groups, dtype), bias)
        x = self.per_image(x)
        return self.record(primitives.Convolve(x, weights, bias, window, (*grid,), groups, dtype))

    def attention(self, qkv: Tensor, heads: int, pool: bool = False) -> Tensor:
        return self.record(primitives.Attention(self.per_image(qkv), heads, pool))

    def unfolded(self, x: Tensor, window: ops.Window, width: int) -> tuple[Tensor, ops.Window]:
        """Asks for images with each filter row's taps side by side, if that fills GEMM tiles.

        Returns the input and the window of the equivalent convolution.
        """
        taps = window.size[2]
        pays = x.channels <= FEW_CHANNELS and taps > 1 and window.dilation[2] == 1
        if not (pays and self.may_unfold and x is self.images):
            return x, window
        self.unfold = ops.Unfold(x.shape[3], taps, window.stride[2], window.padding[2])
        self._replace_images(Tensor(x.name, (*x.shape[:3], width, taps * x.channels)))
        size, stride, padding = window.size[:2], window.stride[:2], window.padding[:2]
        return self.images, replace(
            window, size=(*size, 1), stride=(*stride, 1), padding=(*padding, 0)
        )

    def per_image(self, x: Tensor) -> Tensor:
        """Repeats for each image a map that is computed from parameters alone."""
        if x in self.features and x.shape[0] == self.images.shape[0] and len(x.shape) == 5:
            return x
        return self._expanded(x, (self.images.shape[0], *self._map_shape(x)[1:]), per_image=True)

    def _expanded(self, x: Tensor, shape: Shape, per_image: bool) -> Tensor:
        x = self._as_map(x)
        if per_image and x not in self.features:
            x = self.record(primitives.Broadcast(x, shape, Real.WORKING))
            self.features.add(x)
        return x if x.shape == shape else self.record(primitives.Broadcast(x, shape, x.dtype))

    def _operands(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Orders them for a commutative primitive: the first has the result's shape."""
        if (b in self.features, b.size) > (a in self.features, a.size):
            a, b = b, a
        if primitives.is_channel_vector(b, a) and len(b.shape) == 2:
            return self._as_map(a), b
        return self.broadcast(a, b), self._as_map(b)

    def _gatherable(self, sources: Sequence[Tensor]) -> tuple[Tensor, ...]:
        convert = self._as_map if self.features.isdisjoint(sources) else self.per_image
        return tuple(map(convert, sources))

    def _map_shape(self, x: Tensor) -> Shape:
        if len(x.shape) == 2 and x in self._declared:
            return (1, *grid_of(self._declared[x].shape), x.channels)
        return primitives.map_shape(x)

    def _as_map(self, x: Tensor) -> Tensor:
        shape = self._map_shape(x)
        return x if x.shape == shape else self.record(primitives.AsMap(x, shape[1:4]))
