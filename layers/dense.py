"""Fully connected layers: hidden ones, and classifier heads."""

from typing import Annotated, Literal, Self

import numpy as np
from msgspec.structs import replace
from pydantic import Field, model_validator

from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers import initializers, primitives
from cudacnn.layers.base import Activated, Weighted
from cudacnn.layers.builder import Builder
from cudacnn.layers.geometry import slide
from cudacnn.layers.graph import Head, Penalty
from cudacnn.layers.options import Count, Idle, Options, Positive, Share, idle
from cudacnn.layers.parameters import to_stored


class Linear(Weighted):
    def project(self, net: Builder, x: Tensor, units: int, is_head: bool = False) -> Tensor:
        window, _ = slide(x, x.shape[1:4])
        taps, inputs = window.taps, x.channels
        matrix = self.weight((units, inputs * taps), (units, 1, inputs, taps))
        x, window = net.unfolded(x, window, 1)
        weights = net.filters(replace(matrix, is_matrix=not is_head), 1, taps // window.taps)
        dtype = Real.FULL if is_head else Real.WORKING
        return net.conv(x, weights, self.declare_bias(net, (units,)), window, dtype=dtype)


class Sparsity(Options):
    target: Annotated[float, Field(gt=0, lt=1)]
    weight: Positive


class FC(Linear, Activated):
    """A fully connected layer."""

    units: Count | None = None
    tied: str | None = None
    dropout: Share = 0.0
    sparsity: Sparsity | None = None

    def idle_keys(self) -> dict[str, Idle]:
        own = "units", "init", "init_scale"
        return super().idle_keys() | idle(self.tied, "on tied weights", *own, by="tied")

    @model_validator(mode="after")
    def _check_units(self) -> Self:
        if not (self.units or self.tied):
            raise ValueError("`units` is missing")
        if self.sparsity and self.activation != "sigmoid":
            raise ValueError("`sparsity` needs `activation: sigmoid`")
        return self

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        y = self.project(net, x, self.units) if self.units else self._project_tied(net, x)
        y = self.activate(net, y)
        if self.sparsity:
            net.penalties.append(Penalty(y, self.sparsity.target, self.sparsity.weight))
        return net.dropout(y, self.dropout)

    def _project_tied(self, net: Builder, x: Tensor) -> Tensor:
        source = net.parameters.get(f"{self.tied}.weight")
        if not (source and isinstance(source.tuning, FC)):
            raise ValueError(f"`tied` must name an FC layer before it, and `{self.tied}` is none")
        (inputs, units), (window, _) = source.shape, slide(x, x.shape[1:4])
        if inputs != window.taps * x.channels:
            has = window.taps * x.channels
            raise ValueError(f"tied to `{self.tied}`, it needs {inputs} inputs, but has {has}")
        master = net.weights.full[source.name]
        numbers = source.to_saved(np.arange(master.size, dtype=np.int32).reshape(master.shape))
        table = to_stored(numbers.T, (units, 1, x.channels, window.taps))
        weights = net.record(primitives.Gather((master,), np.ascontiguousarray(table[0])))
        return net.conv(x, weights, self.declare_bias(net, (units,)), window)


class SoftMax(Linear):
    """A linear layer to the classes, and its loss. A network may have several."""

    init: initializers.Scheme = "uniform"
    scale: Positive = 1.0
    loss: Literal["cross_entropy", "mse"] = "cross_entropy"
    loss_weight: Positive = 1.0

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        logits = net.multiply(self.project(net, x, net.classes, is_head=True), self.scale)
        net.heads.append(Head(logits, self.loss, self.loss_weight))
        return logits
