"""Finds a network's frozen trunk, and starts a pass from that trunk's cached output."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection

from msgspec import Struct

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.dense import SoftMax
from cudacnn.layers.graph import Graph
from cudacnn.layers.network import DATA, Network
from cudacnn.layers.parameters import Weights


class Trunk(Struct, frozen=True):
    """Layers whose outputs depend on the image's view alone, so they are the same in each epoch."""

    layers: frozenset[str]
    outputs: tuple[str, ...]  # those of its layers that the rest of the network reads
    parameters: tuple[str, ...]
    width: int  # the number of values in its outputs, for one image
    flops: int


class CachedFeatures(Struct, frozen=True):
    """A trunk's outputs. Each row of `table` has them end to end, for one view of one image."""

    trunk: Trunk
    table: Tensor


# Where a pass starts. The callable is `ops.Augment`, lacking only views, targets, y and unfold.
Source = Callable[..., ops.Augment] | CachedFeatures


def frozen_trunk(network: Network, changing: Collection[str]) -> Trunk | None:
    """The layers before the first that has a `changing` parameter, a loss or randomness.

    None if the rest of the network also reads the images themselves.
    """
    weights = Weights()
    training, testing = network.lower(1, weights, changing), network.traced
    varying = weights.tensors(changing)
    excluded = {p.y.name for p in training.primitives if not varying.isdisjoint(p.inputs)}
    excluded |= {penalty.x.name for penalty in training.penalties}
    trained, tested = _kinds_by_layer(training), _kinds_by_layer(testing)
    frozen = {DATA}
    for layer in network.layers:
        is_fixed = layer.name not in excluded and trained[layer.name] == tested[layer.name]
        if is_fixed and frozen.issuperset(layer.inputs) and not isinstance(layer, SoftMax):
            frozen.add(layer.name)
    read = (name for layer in network.layers if layer.name not in frozen for name in layer.inputs)
    # A layer may pass its input on unchanged, so several names may stand for one tensor.
    outputs = {testing.outputs[name]: name for name in read if name in frozen}
    if testing.images in outputs:
        return None
    return Trunk(
        frozenset(frozen - {DATA}),
        tuple(outputs.values()),
        tuple(name for name, p in network.parameters.items() if p.layer in frozen),
        sum(tensor.size for tensor in outputs),
        sum(network.flops[name] for name in frozen),
    )


def _kinds_by_layer(net: Graph) -> dict[str, list[type]]:
    kinds = defaultdict(list)
    for primitive in net.primitives:
        kinds[primitive.y.name].append(type(primitive))
    return kinds


def start_pass(net: Graph, source: Source, views: Tensor) -> list[ops.Op]:
    """The operations that load the pass's input. A cached trunk is removed from the graph."""
    if not isinstance(source, CachedFeatures):
        return [source(views=views, targets=net.targets, y=net.images, unfold=net.unfold)]
    net.primitives = [p for p in net.primitives if p.y.name not in source.trunk.layers]
    loads, column = list[ops.Op](), 0
    for name in source.trunk.outputs:
        loads.append(ops.LoadFeatures(source.table, views, net.outputs[name], column))
        column += math.prod(net.outputs[name].shape[1:])
    return loads
