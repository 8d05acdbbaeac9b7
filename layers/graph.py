"""The record of one pass through a network: its primitives, parameters and losses."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from cudacnn.kernels import ops, records
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.parameters import Parameter, Shape, Weights
from cudacnn.layers.primitives import Primitive


class Head(Struct, frozen=True):
    logits: Tensor
    loss: Literal["cross_entropy", "mse"]
    weight: float


class Penalty(Struct, frozen=True):
    x: Tensor
    target: float
    weight: float


class Graph:
    """`learning` names the parameters that this pass trains; it is None for inference."""

    def __init__(
        self,
        shape: Shape,
        classes: int,
        weights: Weights,
        learning: Collection[str] | None = None,
    ) -> None:
        self.images = Tensor("data", shape)
        self.step = Tensor("step", (1,), records.STEP, (), persistent=True)
        self.targets = Tensor("targets", shape[:1], records.TARGET, (), persistent=True)
        self.classes, self.weights = classes, weights
        self.training, self.learning = learning is not None, learning or ()
        self.layer = ""  # the name of the layer that is being lowered
        self.unfold: ops.Unfold | None = None
        self.primitives: list[Primitive] = []
        self.features = {self.images}  # the maps that have a sample for each image
        self.parameters: dict[str, Parameter] = {}
        self.outputs: dict[str, Tensor] = {}  # of each layer
        self.heads: list[Head] = []
        self.penalties: list[Penalty] = []
        self._computed = {self.images}
        self._declared: dict[Tensor, Parameter] = {}

    def record(self, primitive: Primitive) -> Tensor:
        """Appends a primitive, and returns its output."""
        inputs, y = primitive.inputs, primitive.y
        for x in inputs:
            if not (x in self._computed or x in self._declared or x.initial is not None):
                raise ValueError(f"it reads `{x.name}`, which nothing computes")
        if y in self._computed or y.persistent:
            raise ValueError(f"it overwrites `{y.name}`")
        y.name = self.layer
        self.primitives.append(primitive)
        self._computed.add(y)
        if not self.features.isdisjoint(inputs):
            self.features.add(y)
        return y

    def declare(self, parameter: Parameter) -> Tensor:
        """Returns its fp32 master copy, for use in element-wise primitives or as a bias."""
        outputs, positions, inputs, taps = parameter.factors
        if parameter.kind == "weight" and inputs * taps > 1:
            return self.master_filters(parameter)
        return self._declare(parameter, (positions * inputs, outputs), (1,))

    def filters(self, parameter: Parameter, groups: int = 1, unfolded: int = 1) -> Tensor:
        """Declares weights, and returns them in the precision that convolutions multiply."""
        self.master_filters(parameter, groups, unfolded)
        return self.weights.working[parameter.name]

    def master_filters(self, parameter: Parameter, groups: int = 1, unfolded: int = 1) -> Tensor:
        """`unfolded` taps of each filter row lie side by side, as input channels."""
        outputs, positions, inputs, taps = parameter.factors
        shape = (positions, taps // unfolded, inputs * unfolded, outputs)
        return self._declare(parameter, shape, (2, 3) if groups == 1 else (3,))

    def _declare(self, parameter: Parameter, shape: Shape, padded: Shape) -> Tensor:
        name = parameter.name
        master = self.weights.declare(name, shape, padded)
        if (master.shape, master.padded) != (shape, padded):
            raise ValueError(f"`{name}` is declared twice, with different shapes")
        self.parameters[name] = parameter
        self._declared.update(dict.fromkeys(self.weights.tensors([name]), parameter))
        return master

    def _replace_images(self, images: Tensor) -> None:
        for tensors in self.features, self._computed:
            tensors.symmetric_difference_update({self.images, images})
        self.images = images
