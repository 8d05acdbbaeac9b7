"""Layers that read a feature map's rows or columns as a sequence, unrolled into primitives.

Gates and weights are ordered as in PyTorch.
"""

from typing import Literal

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers import initializers, moves
from cudacnn.layers.base import Weighted
from cudacnn.layers.builder import Builder
from cudacnn.layers.options import Count

LONGEST_SEQUENCE = 512


class Recurrent(Weighted):
    units: Count
    along: Literal["rows", "columns"] = "rows"
    output: Literal["last", "sequence"] = "last"
    init: initializers.Scheme = "xavier"

    def unroll(self, net: Builder, x: Tensor, gates: int) -> Tensor:
        axis = 2 if self.along == "rows" else 3
        if (length := x.shape[axis]) > LONGEST_SEQUENCE:
            raise ValueError(
                f"its input has {length} {self.along}; the limit is {LONGEST_SEQUENCE}"
            )
        outputs: list[Tensor] = []
        for index in range(length):
            item = net.rearrange([x], moves.Slice(axis, index, index + 1), moves.FLATTEN)
            from_input = self._project(net, item, gates, "ih")
            if not outputs:
                hidden = cell = net.multiply(self.part(net, from_input, 0), 0)
            hidden, cell = self.advance(
                net, from_input, self._project(net, hidden, gates, "hh"), cell
            )
            outputs.append(hidden)
        return hidden if self.output == "last" else net.rearrange(outputs, moves.Concat(axis))

    def advance(
        self, net: Builder, from_input: Tensor, from_hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the next hidden and cell states, from the projected input and hidden state."""
        raise NotImplementedError

    def part(self, net: Builder, gates: Tensor, index: int) -> Tensor:
        return net.rearrange([gates], moves.Slice(0, index * self.units, (index + 1) * self.units))

    def _project(self, net: Builder, x: Tensor, gates: int, role: str) -> Tensor:
        shape = (gates * self.units, x.channels)
        weights = net.filters(self.weight(shape, (shape[0], 1, shape[1], 1), f"weight_{role}"))
        return net.conv(x, weights, self.declare_bias(net, shape[:1], f"bias_{role}"), ops.Window())


class LSTM(Recurrent):
    """A long short-term memory over the image's rows or columns."""

    peepholes: bool = False

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return self.unroll(net, x, gates=4)

    def advance(
        self, net: Builder, from_input: Tensor, from_hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor]:
        gates = net.add(from_hidden, from_input)

        def gate(index: int, role: str, cell: Tensor) -> Tensor:
            total = self.part(net, gates, index)
            if self.peepholes:
                peephole = self.vector(role, "weight", (self.units,), initializers.filled(0))
                weights = net.filters(peephole, self.units)
                total = net.add(
                    net.conv(cell, weights, None, ops.Window(), groups=self.units), total
                )
            return net.apply(total, "sigmoid")

        candidate = net.apply(self.part(net, gates, 2), "tanh")
        written = net.multiply(gate(0, "weight_ci", cell), candidate)
        cell = net.add(written, net.multiply(gate(1, "weight_cf", cell), cell))
        return net.multiply(gate(3, "weight_co", cell), net.apply(cell, "tanh")), cell


class GRU(Recurrent):
    """A gated recurrent unit over the image's rows or columns."""

    def lower(self, net: Builder, x: Tensor, *others: Tensor) -> Tensor:
        return self.unroll(net, x, gates=3)

    def advance(
        self, net: Builder, from_input: Tensor, from_hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor]:
        gates = net.apply(net.add(from_input, from_hidden), "sigmoid")
        recalled = net.multiply(self.part(net, gates, 0), self.part(net, from_hidden, 2))
        candidate = net.apply(net.add(self.part(net, from_input, 2), recalled), "tanh")
        change = net.merge(cell, candidate, weights=(1, -1))
        hidden = net.add(candidate, net.multiply(self.part(net, gates, 1), change))
        return hidden, hidden
