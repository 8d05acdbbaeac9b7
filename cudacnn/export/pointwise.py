"""Rules for functions, normalisation and merging."""

import math

import numpy as np

from cudacnn.export.graph import IMAGE, Graph, Value, axes_for, per_channel, translate
from cudacnn.export.sliding import pool
from cudacnn.kernels import ops
from cudacnn.kernels.cpu.functions import TANH_HEIGHT, TANH_RATE
from cudacnn.layers.geometry import channels_first


@translate.register
def _pointwise(op: ops.Pointwise, graph: Graph) -> None:
    if op.pooling:
        pool(op.x, op.y, op.pooling, graph)
        return
    x = graph.read(op.x)
    if norm := op.scale and graph.norms.get(op.scale):
        gamma = graph.array(norm.gamma) if norm.gamma else np.ones(op.x.channels)
        beta = graph.array(norm.beta) if norm.beta else np.zeros(op.x.channels)
        vectors = map(np.ravel, (gamma, beta, graph.array(norm.mean), graph.array(norm.variance)))
        x = graph.node("BatchNormalization", x, *vectors, epsilon=float(norm.epsilon))
    else:
        axes = axes_for(channels_first(op.x))
        for kind, vector in ("Mul", op.scale), ("Add", op.shift):
            x = graph.node(kind, x, per_channel(graph.array(vector), axes)) if vector else x
    if op.addend:
        x = graph.node("Add", x, graph.read(op.addend))
    graph.write(op.y, _apply(op.function, x, graph))


def _apply(function: ops.Function, x: str, graph: Graph) -> str:
    node = graph.node
    match function.name:
        case "identity":
            return x
        case "leaky_relu":
            return node("LeakyRelu", x, alpha=float(function.a))
        case "clamp":
            return node("Clip", x, float(function.a), float(function.b))
        case "scaled_tanh":
            return node("Mul", node("Tanh", node("Mul", x, TANH_RATE)), TANH_HEIGHT)
        case "silu":
            return node("Mul", x, node("Sigmoid", x))
        case "gelu":
            twice_cdf = node("Add", node("Erf", node("Div", x, math.sqrt(2))), 1.0)
            return node("Mul", node("Mul", x, twice_cdf), 0.5)
    return node(function.name.capitalize(), x)


@translate.register
def _merge(op: ops.Merge, graph: Graph) -> None:
    terms = [graph.read(x) for x in (op.a, op.b) if x]
    if op.mode == "sum":
        terms = [*map(graph.scaled, terms, op.weights)]
    kind = {"sum": "Add", "product": "Mul", "max": "Max", "min": "Min"}[op.mode]
    graph.write(op.y, graph.node(kind, *terms) if op.b else terms[0])


@translate.register
def _response_norm(op: ops.ResponseNorm, graph: Graph) -> None:
    size, shape = op.response.size, channels_first(op.x)
    alpha, beta, k = map(float, (op.response.alpha, op.response.beta, op.response.k))
    if size % 2 and alpha and beta and shape[1] == 1:  # all that ONNX Runtime's LRN takes
        y = graph.node("LRN", graph.read(op.x, IMAGE), size=size, alpha=alpha, beta=beta, bias=k)
        graph.write(op.y, y, IMAGE)
        return
    plane = 1, op.x.channels, math.prod(shape[1:])  # so that a filter slides over the channels
    x, taps = graph.reshaped(graph.value(op.x), plane), np.full((1, 1, size, 1), alpha / size)
    pads = (size - 1) // 2, 0, size // 2, 0
    energy = graph.node("Conv", graph.node("Mul", x, x), taps, [k], pads=pads)
    graph.bind(op.y, Value(graph.node("Mul", x, graph.node("Pow", energy, -beta)), plane))
