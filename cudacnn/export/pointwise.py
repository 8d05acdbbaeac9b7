"""Rules for element-wise primitives, broadcasting and sums."""

import math

import numpy as np

from cudacnn.export.graph import OnnxGraph, Value, along, axes_for, per_channel, translate
from cudacnn.kernels import ops
from cudacnn.layers import primitives
from cudacnn.layers.geometry import channels_first


@translate.register
def _function(p: primitives.Apply, graph: OnnxGraph) -> None:
    graph.write(p.y, _apply(p.function, graph.read(p.x), graph))


def _apply(function: ops.Function, x: str, graph: OnnxGraph) -> str:
    node = graph.node
    match function.name:
        case "leaky_relu":
            return node("LeakyRelu", x, alpha=float(function.a))
        case "clamp":
            return node("Clip", x, float(function.a), float(function.b))
        case "scaled_tanh":
            return node("Mul", node("Tanh", node("Mul", x, 2 / 3)), 1.7159)
        case "silu":
            return node("Mul", x, node("Sigmoid", x))
        case "hard_sigmoid":
            return node("HardSigmoid", x, alpha=1 / 6, beta=0.5)
        case "hard_swish":
            return node("HardSwish", x)
        case "gelu":
            twice_cdf = node("Add", node("Erf", node("Div", x, math.sqrt(2))), 1.0)
            return node("Mul", node("Mul", x, twice_cdf), 0.5)
    return node(function.name.capitalize(), x)


@translate.register
def _add_or_multiply(p: primitives.Broadcasting, graph: OnnxGraph) -> None:
    axes = axes_for(channels_first(p.y))
    is_vector = len(p.other.shape) == 2
    other = per_channel(graph.array(p.other), axes) if is_vector else graph.read(p.other, axes)
    kind = "Add" if isinstance(p, primitives.Add) else "Mul"
    graph.write(p.y, graph.node(kind, graph.read(p.x), other))


@translate.register
def _merge(p: primitives.Merge, graph: OnnxGraph) -> None:
    terms = [*map(graph.scaled, map(graph.read, p.inputs), p.weights)]
    kind = {"sum": "Add", "product": "Mul", "max": "Max", "min": "Min"}[p.mode]
    graph.write(p.y, graph.node(kind, *terms) if p.other else terms[0])


@translate.register
def _broadcast(p: primitives.Broadcast, graph: OnnxGraph) -> None:
    axes = axes_for(channels_first(p.y))
    x, shape = graph.read(p.x, axes), along(axes, channels_first(p.y))
    if not graph.has(p.x):
        x = graph.node("Add", _zero_for_each_image(len(axes), graph), x)
    graph.write(p.y, x if p.x.shape == p.y.shape else graph.node("Expand", x, [1, *shape]))


def _zero_for_each_image(rank: int, graph: OnnxGraph) -> str:
    """Zeros that give a constant the batch's size, which OpenCV 4 cannot do with a Shape node."""
    images = graph.value(graph.images)
    axes = range(1, 1 + len(images.shape))
    corner = graph.node("Slice", images.name, [0 for _ in axes], [1 for _ in axes], axes)
    zeros = Value(graph.node("Mul", corner, 0.0), (1,) * len(axes))
    return graph.reshaped(zeros, (1,) * rank)


@translate.register
def _sum(p: primitives.Sum, graph: OnnxGraph) -> None:
    axes = axes_for(channels_first(p.x))
    summed = [1 + axes.index(axis % 4) for axis in p.axes if axis % 4 in axes]
    total = graph.node("ReduceSum", graph.read(p.x), np.array(summed, int), noop_with_empty_axes=1)
    graph.write(p.y, graph.scaled(total, p.scale), axes)
