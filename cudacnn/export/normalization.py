"""Rules for batch norm, layer norm and local response norm."""

import math

import numpy as np

from cudacnn.export.graph import IMAGE, OnnxGraph, Value, axes_for, translate
from cudacnn.layers import primitives
from cudacnn.layers.geometry import channels_first


def _gamma_and_beta(p: primitives.Normalize, graph: OnnxGraph) -> list[np.ndarray]:
    return [
        graph.array(vector).ravel() if vector else np.full(p.x.channels, neutral)
        for vector, neutral in ((p.gamma, 1.0), (p.beta, 0.0))
    ]


@translate.register
def _batch_norm(p: primitives.BatchNorm, graph: OnnxGraph) -> None:
    running = (graph.array(vector).ravel() for vector in (p.running_mean, p.running_variance))
    x, vectors = graph.read(p.x), [*_gamma_and_beta(p, graph), *running]
    graph.write(p.y, graph.node("BatchNormalization", x, *vectors, epsilon=float(p.epsilon)))


@translate.register
def _layer_norm(p: primitives.LayerNorm, graph: OnnxGraph) -> None:
    """ONNX normalises the last axis, so the channels go there and back."""
    last = len(axes_for(channels_first(p.x)))

    def transposed(name: str, *order: int) -> str:
        return graph.node("Transpose", name, perm=(0, *order)) if last > 1 else name

    x = transposed(graph.read(p.x), *range(2, last + 1), 1)
    y = graph.node("LayerNormalization", x, *_gamma_and_beta(p, graph), epsilon=float(p.epsilon))
    graph.write(p.y, transposed(y, last, *range(1, last)))


@translate.register
def _response_norm(p: primitives.ResponseNorm, graph: OnnxGraph) -> None:
    size, shape = p.response.size, channels_first(p.x)
    alpha, beta, k = map(float, (p.response.alpha, p.response.beta, p.response.k))
    if size % 2 and alpha and beta and shape[1] == 1:  # all that ONNX Runtime's LRN takes
        y = graph.node("LRN", graph.read(p.x, IMAGE), size=size, alpha=alpha, beta=beta, bias=k)
        graph.write(p.y, y, IMAGE)
        return
    plane = 1, p.x.channels, math.prod(shape[1:])  # so that a filter slides over the channels
    x, taps = graph.reshaped(graph.value(p.x), plane), np.full((1, 1, size, 1), alpha / size)
    pads = (size - 1) // 2, 0, size // 2, 0
    energy = graph.node("Conv", graph.node("Mul", x, x), taps, [k], pads=pads)
    graph.bind(p.y, Value(graph.node("Mul", x, graph.node("Pow", energy, -beta)), plane))
