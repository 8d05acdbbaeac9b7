"""Rules for element-wise primitives, broadcasting and sums."""

import math

import numpy as np

from cudacnn.export.graph import OnnxGraph, along, axes_for, per_channel, translate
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
    batch = graph.node("Shape", graph.value(graph.images).name, end=1)
    shape = graph.node("Concat", batch, np.array(along(axes, channels_first(p.y))), axis=0)
    graph.write(p.y, graph.node("Expand", graph.read(p.x, axes), shape))


@translate.register
def _sum(p: primitives.Sum, graph: OnnxGraph) -> None:
    axes = axes_for(channels_first(p.x))
    summed = [1 + axes.index(axis % 4) for axis in p.axes if axis % 4 in axes]
    total = graph.node("ReduceSum", graph.read(p.x), np.array(summed, int), noop_with_empty_axes=1)
    graph.write(p.y, graph.scaled(total, p.scale), axes)
