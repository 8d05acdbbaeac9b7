"""The layer graph: its order, its shapes and its parameters."""

import difflib
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence

import numpy as np

from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.base import Layer, Weighted
from cudacnn.layers.builder import Builder
from cudacnn.layers.dense import SoftMax
from cudacnn.layers.initializers import damping
from cudacnn.layers.parameters import Shape, Weights
from cudacnn.layers.primitives import Attention, Convolve

DATA = "data"
MAX_OPERATIONS = 50_000


class NetworkError(Exception):
    def __init__(self, layer: Layer, problem: str, key: str = "") -> None:
        super().__init__(f"layer `{layer.name}`: {problem}")
        self.layer, self.key = layer, key


def breadth_first(layers: Sequence[Layer]) -> list[Layer]:
    """A topological order that starts at the images and breaks ties by the order in the file."""
    readers = _readers(layers)
    waiting = {layer.name: set(layer.inputs) for layer in layers}
    order, queue = [], deque([DATA])
    while queue:
        done = queue.popleft()
        for layer in readers[done]:
            waiting[layer.name].remove(done)
            if not waiting[layer.name]:
                order.append(layer)
                queue.append(layer.name)
    if len(order) < len(layers):
        raise _cycle_error(layers, waiting)
    for layer in layers:
        if isinstance(layer, SoftMax) and readers[layer.name]:
            raise NetworkError(readers[layer.name][0], f"its input `{layer.name}` is a head")
    for layer in layers:
        if not isinstance(layer, SoftMax) and not readers[layer.name]:
            raise NetworkError(layer, "its output is unused: every path must end in a SoftMax")
    return order


def _readers(layers: Sequence[Layer]) -> dict[str, list[Layer]]:
    names = {DATA}
    for layer in layers:
        if layer.name in names:
            raise NetworkError(layer, "the name is already taken", "name")
        names.add(layer.name)
    readers = defaultdict(list)
    for layer in layers:
        if len(layer.inputs) != 1 and not (layer.MANY_INPUTS and layer.inputs):
            raise NetworkError(layer, "it takes one input; a Combine layer joins several")
        for name in dict.fromkeys(layer.inputs):
            if name not in names:
                [nearest] = difflib.get_close_matches(name, names - {layer.name}, 1, 0)
                raise NetworkError(
                    layer, f"no input is called `{name}`; did you mean `{nearest}`?", "inputs"
                )
            readers[name].append(layer)
    return readers


def _cycle_error(layers: Sequence[Layer], waiting: dict[str, set[str]]) -> NetworkError:
    path = [next(layer.name for layer in layers if waiting[layer.name])]
    while path[-1] not in path[:-1]:
        path.append(min(waiting[path[-1]]))
    cycle = path[path.index(path[-1]) :]
    first = next(layer for layer in layers if layer.name == cycle[0])
    return NetworkError(first, f"its inputs form a cycle: {' -> '.join(reversed(cycle))}", "inputs")


class Network:
    """Layers on images of one shape (D x H x W x C). Building it checks that everything fits."""

    def __init__(self, layers: Sequence[Layer], shape: Shape, classes: int) -> None:
        self.layers, self.shape, self.classes = breadth_first(layers), shape, classes
        self.traced = traced = self.lower(1, Weights())  # of inference on one image
        self.parameters = traced.parameters
        self.shapes = {name: tensor.shape[1:] for name, tensor in traced.outputs.items()}
        self.flops: dict[str, int] = defaultdict(int)  # of each layer's forward pass, per image
        for primitive in traced.primitives:
            if isinstance(primitive, Convolve | Attention) and primitive.y in traced.features:
                self.flops[primitive.y.name] += primitive.flops
        self.counts: dict[str, int] = defaultdict(int)  # of each layer's parameters
        for parameter in self.parameters.values():
            self.counts[parameter.layer] += parameter.count
        reads = [x for primitive in traced.primitives for x in primitive.inputs]
        links = [name for layer in self.layers for name in layer.inputs]
        self._images_have_one_reader = reads.count(traced.images) == links.count(DATA) == 1

    @property
    def parameter_count(self) -> int:
        return sum(self.counts.values())

    def resized(self, grid: Sequence[int]) -> "Network":
        """The same layers on images of another size, which must take the same parameters."""
        other = Network(self.layers, (*grid, self.shape[3]), self.classes)
        ours, theirs = self._parameter_layouts(), other._parameter_layouts()
        for layer in self.layers:
            if ours[layer.name] != theirs[layer.name]:
                advice = "only convolutions and the like may come before a global Pooling"
                raise NetworkError(layer, f"its weights depend on the image's size; {advice}")
        return other

    def _parameter_layouts(self) -> dict[str, list[tuple[Shape, Shape]]]:
        layouts = defaultdict(list)
        for parameter in self.parameters.values():
            layouts[parameter.layer].append((parameter.shape, parameter.factors))
        return layouts

    def declare(self, weights: Weights) -> None:
        """Gives `weights` a tensor for each parameter, as `lower` does with `unfold`."""
        # Only the first layer may unfold the images, so the others' layouts are known already.
        self.lower(1, weights, unfold=True, count=1)
        for name, tensor in self.traced.weights.full.items():
            weights.declare(name, tensor.shape, tensor.padded)

    def lower(
        self,
        batch: int,
        weights: Weights,
        learning: Collection[str] | None = None,
        unfold: bool = False,
        records: tuple[Tensor, Tensor] | None = None,
        count: int | None = None,
    ) -> Builder:
        """`unfold` says that `Augment` makes the images, so a layer may choose their layout.

        `records` are the step's and the targets' tensors, where several passes share them.
        With a `count`, only that many layers are lowered.
        """
        net = Builder((batch, *self.shape), self.classes, weights, learning)
        net.step, net.targets = records or (net.step, net.targets)
        net.outputs[DATA] = net.images
        unfold = unfold and self._images_have_one_reader
        for layer in self.layers[:count]:
            net.layer, net.may_unfold = layer.name, unfold and DATA in layer.inputs
            inputs = [net.outputs[name] for name in layer.inputs]
            try:
                net.outputs[layer.name] = net.per_image(layer.lower(net, *inputs))
            except ValueError as error:
                raise NetworkError(layer, str(error)) from None
            if len(net.primitives) > MAX_OPERATIONS:
                raise NetworkError(layer, f"the network passes {MAX_OPERATIONS:,} operations here")
        return net

    def initial_values(
        self, seed: int, images: Callable[[], np.ndarray], names: Collection[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Draws the parameters, each from its own RNG, so editing a layer changes no other."""
        values, damped = {}, damping(self._depth())
        for name in self.parameters if names is None else names:
            parameter = self.parameters[name]
            rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
            value = parameter.initialize(rng, parameter.shape, images)
            is_auto = parameter.kind == "weight" and getattr(parameter.tuning, "init", "") == "auto"
            values[name] = (damped * value if is_auto else value).astype(np.float32)
        return values

    def _depth(self) -> int:
        """The most hidden layers with weights on any path."""
        depths = {DATA: 0}
        for layer in self.layers:
            is_hidden = isinstance(layer, Weighted) and not isinstance(layer, SoftMax)
            depths[layer.name] = max(depths[name] for name in layer.inputs) + int(is_hidden)
        return max(depths.values())
