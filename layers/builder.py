"""Collects the operations that layers lower to.

Layers say only what their forward pass is. Gradients, fusion and export are all derived from the
list that results.
"""

import math
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from cudacnn.kernels import ops, records
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers.moves import Move, Rearrange, table_of
from cudacnn.layers.parameters import Parameter, Weights

FEW_CHANNELS = 4  # up to here, padding to 8 would waste half of each product or more


@dataclass(frozen=True)
class Head:
    logits: Tensor
    loss: Literal["cross_entropy", "mse"]
    weight: float


@dataclass(frozen=True)
class Penalty:
    x: Tensor
    target: float
    weight: float


class Builder:
    """`learning` names the parameters that this pass trains; None is a pass for testing."""

    def __init__(
        self,
        shape: tuple[int, ...],
        classes: int,
        weights: Weights,
        learning: Collection[str] | None = None,
    ) -> None:
        self.images = Tensor("data", shape)
        self.step = Tensor("step", (1,), records.STEP, (), persistent=True)
        self.targets = Tensor("targets", shape[:1], records.TARGET, (), persistent=True)
        self.classes, self.weights = classes, weights
        self.training, self.learning = learning is not None, learning or ()
        self.layer = ""
        self.may_unfold = False
        self.unfold: ops.Unfold | None = None
        self.ops: list[ops.Op] = []
        self.needs_gradient: set[Tensor] = set()
        self.parameters: dict[str, Parameter] = {}
        self.outputs: dict[str, Tensor] = {}
        self.heads: list[Head] = []
        self.penalties: list[Penalty] = []

    def emit(self, op: ops.Op) -> None:
        self.ops.append(op)
        if not self.needs_gradient.isdisjoint(op.reads()):
            self.needs_gradient.update(op.writes())

    def features(self) -> set[Tensor]:
        """The images, and all that is computed from them rather than from weights alone."""
        found = {self.images}
        for op in self.ops:
            if not found.isdisjoint(op.reads()):
                found.update(op.writes())
        return found

    def declare(self, parameter: Parameter, groups: int = 1, unfolded: int = 1) -> Tensor:
        """Returns its master copy. `unfolded` taps lie side by side, as input channels."""
        outputs, positions, inputs, taps = parameter.factors
        if parameter.kind == "weight":
            shape = (positions, taps // unfolded, inputs * unfolded, outputs)
            self.weights.declare(parameter.name, shape, (2, 3) if groups == 1 else (3,))
        else:
            self.weights.declare(parameter.name, (positions * inputs, outputs), (1,))
        self.parameters[parameter.name] = parameter
        if parameter.name in self.learning and parameter.kind != "statistic":
            self.needs_gradient |= self.weights.tensors([parameter.name])
        return self.weights.full[parameter.name]

    def filters(self, parameter: Parameter, groups: int = 1, unfolded: int = 1) -> Tensor:
        """Declares weights, and returns them as they are multiplied."""
        self.declare(parameter, groups, unfolded)
        return self.weights.working[parameter.name]

    def unfolded(self, x: Tensor, window: ops.Window, width: int) -> tuple[Tensor, ops.Window]:
        """The same convolution, of images whose filter rows arrive side by side, if that pays."""
        taps = window.size[2]
        if not self.may_unfold or x.channels > FEW_CHANNELS or taps == 1 or window.dilation[2] > 1:
            return x, window
        self.unfold = ops.Unfold(x.shape[3], taps, window.stride[2], window.padding[2])
        self.images = Tensor(x.name, (*x.shape[:3], width, taps * x.channels))
        size, stride, padding = window.size[:2], window.stride[:2], window.padding[:2]
        return self.images, replace(
            window, size=(*size, 1), stride=(*stride, 1), padding=(*padding, 0)
        )

    def maps(self, grid: Sequence[int], channels: int, width: Real = Real.WORKING) -> Tensor:
        return Tensor(self.layer, (self.images.shape[0], *grid, channels), width)

    def conv(
        self,
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        window: ops.Window,
        grid: Sequence[int] = (1, 1, 1),
        groups: int = 1,
        width: Real = Real.WORKING,
    ) -> Tensor:
        y = self.maps(grid, weights.channels, width)
        self.emit(ops.Conv(x, weights, y, window, groups, bias=bias))
        return y

    def pointwise(self, x: Tensor, **stages: Any) -> Tensor:
        y = x.like(self.layer)
        self.emit(ops.Pointwise(x, y, **stages))
        return y

    def apply(self, x: Tensor, function: ops.FunctionName, a: float = 0, b: float = 0) -> Tensor:
        return self.pointwise(x, function=ops.Function(function, a, b))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.pointwise(a, addend=b)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        if not (rate and self.training):
            return x
        # A layer's own, and never the noise's.
        salt = zlib.crc32(self.layer.encode()) >> 2 | 1 << 16
        return self.pointwise(x, dropout=ops.Dropout(rate, salt, self.targets))

    def pool(self, x: Tensor, pooling: ops.Pooling, grid: Sequence[int]) -> Tensor:
        y, argmax = self.maps(grid, x.channels), None
        if pooling.mode in ("max", "min") and x in self.needs_gradient:
            index = np.dtype(np.uint8 if pooling.window.taps <= 256 else np.int32)
            argmax = y.like(f"{y.name}:argmax", index)
        self.emit(ops.Pointwise(x, y, pooling=pooling, argmax=argmax))
        return y

    def merge(
        self,
        a: Tensor,
        b: Tensor | None,
        mode: Literal["sum", "product", "max", "min"] = "sum",
        weights: tuple[float, float] = (1, 1),
    ) -> Tensor:
        if b and mode == "sum" and weights == (1, 1):
            return self.add(a, b)
        y = a.like(self.layer)
        self.emit(ops.Merge(a, b, y, mode, weights))
        return y

    def rearrange(self, sources: Sequence[Tensor], *moves: Move) -> Tensor:
        table = table_of(sources, moves)
        y = self.maps(table.shape[:3], table.shape[3])
        self.emit(Rearrange(tuple(sources), y, table, moves=moves))
        return y

    def spectrum(self, planes: Sequence[int], grid: ops.Triple) -> Tensor:
        shape = ops.spectrum_shape(math.prod(planes), grid)
        return Tensor(f"{self.layer}:spectrum", shape, np.dtype(np.complex64), ())
