"""Layers that fork the graph, and that join its branches."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from cudacnn.kernels.tensor import Tensor
from cudacnn.layers import moves
from cudacnn.layers.base import Activated, Layer
from cudacnn.layers.builder import Builder
from cudacnn.layers.geometry import AXES, Axis, channels_first, describe
from cudacnn.layers.options import Idle, Share, idle


class Branch(Layer):
    """The identity. It only names a fork, since any layer may feed several others."""

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return x


class Combine(Activated):
    """Joins its inputs, by concatenation or element by element."""

    MANY_INPUTS: ClassVar[bool] = True
    mode: Literal["concat", "flatten", "sum", "mean", "max", "min", "product"] = "concat"
    axis: Axis = "channels"
    weights: list[float] | None = None
    dropout: Share = 0.0

    def idle_keys(self) -> dict[str, Idle]:
        return (
            super().idle_keys()
            | idle(self.mode != "concat", "unless the mode is concat", "axis", by="mode")
            | idle(self.mode != "sum", "unless the mode is sum", "weights", by="mode")
        )

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.inputs):
            raise ValueError(f"it has {len(self.inputs)} inputs but {len(self.weights)} weights")
        return self

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return net.dropout(self.activate(net, self._combine(net, x, others)), self.dropout)

    def _combine(self, net: Builder, y: Tensor, others: tuple[Tensor, ...]) -> Tensor:
        if self.mode == "flatten":
            return net.rearrange([y, *others], moves.FLATTEN, moves.Concat(0))
        self._require_matching([y, *others])
        if self.mode == "concat":
            return net.rearrange([y, *others], moves.Concat(AXES.index(self.axis)))
        if self.mode in ("max", "min", "product"):
            for other in others:
                y = net.merge(y, other, self.mode)
            return y
        count = len(self.inputs)
        carried, *weights = self.weights or [1 / count if self.mode == "mean" else 1] * count
        for other, weight in zip(others, weights, strict=True):
            y, carried = net.merge(y, other, weights=(carried, weight)), 1
        return net.multiply(y, carried)

    def _require_matching(self, tensors: list[Tensor]) -> None:
        """Concatenation needs equal lengths on the other axes; the other modes broadcast."""
        lengths = dict(
            zip(AXES, map(set, zip(*map(channels_first, tensors), strict=True)), strict=True)
        )
        if self.mode == "concat":
            matches = all(len(found) == 1 for axis, found in lengths.items() if axis != self.axis)
        else:
            matches = all(len(found - {1}) <= 1 for found in lengths.values())
        if not matches:
            pairs = zip(self.inputs, tensors, strict=True)
            shapes = ", ".join(f"`{name}` is {describe(x.shape[1:])}" for name, x in pairs)
            hint = "; `mode: flatten` joins any shapes" if self.mode == "concat" else ""
            raise ValueError(f"its inputs' shapes do not match: {shapes}{hint}")
