"""What follows the network in an ONNX file: probabilities, labels by threshold, and `unknown`."""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from cudacnn.data import Preprocessing
from cudacnn.export.graph import VECTOR, OnnxGraph, axes_for
from cudacnn.inference.novelty import TINY, Distance
from cudacnn.inference.pixel_statistics import (
    COARSE_STEP,
    FAINT,
    LEAST_SPREAD,
    band_weights,
    sampled_lines,
)
from cudacnn.inference.thresholds import LEAD, RAMP, divisors
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.geometry import channels_first
from cudacnn.runs.calibration import Calibration, Gaussian

INPUT = "images"


def probabilities(
    logits: Sequence[Tensor], calibration: Calibration, multilabel: bool, graph: OnnxGraph
) -> str:
    heads = []
    for head in logits:
        scaled = graph.scaled(graph.read(head), 1 / calibration.temperature)
        if np.any(calibration.bias):
            scaled = graph.node("Add", scaled, calibration.bias)
        heads.append(graph.node("Sigmoid" if multilabel else "Softmax", scaled))
    mean = graph.node("Mean", *heads) if len(heads) > 1 else heads[0]
    return _with_weighted_winner(mean, np.asarray(calibration.class_weights), graph)


def _with_weighted_winner(probabilities: str, class_weights: np.ndarray, graph: OnnxGraph) -> str:
    """Mirrors `with_weighted_winner` in inference/thresholds.py."""
    if (class_weights == 1).all():
        return probabilities
    node = graph.node
    plain, weighted = (
        node("Div", each, node("ReduceMax", each, axes=[1]))
        for each in (probabilities, node("Mul", probabilities, class_weights))
    )
    raised = node("Max", plain, node("Pow", weighted, float(RAMP)))
    raised = node("Add", graph.scaled(raised, 1 - LEAD), graph.scaled(weighted, LEAD))
    return node("Div", raised, node("ReduceL1", raised, axes=[1]))


def label(probabilities: str, thresholds: np.ndarray, graph: OnnxGraph) -> str:
    """Each image's class, as a `Decision` in inference/thresholds.py picks it."""
    reached = graph.node("GreaterOrEqual", probabilities, np.nan_to_num(thresholds))
    reached = graph.node("Cast", reached, to=onnx.TensorProto.FLOAT)
    bonus = graph.node("Mul", graph.node("Sub", reached, 0.5), 4.0 * ~np.isnan(thresholds))
    multiples = graph.node("Div", probabilities, divisors(thresholds))
    return graph.node("ArgMax", graph.node("Add", multiples, bonus), axis=1)


def novelty(
    head_input: Tensor, gaussians: Sequence[Gaussian], stored: Preprocessing, graph: OnnxGraph
) -> str:
    """Each image's novelty, in a column, as inference/novelty.py computes it."""
    features = graph.read(head_input)
    if axes_for(channels_first(head_input)) != VECTOR:
        features = graph.node("Flatten", graph.node("GlobalAveragePool", features))
    length = graph.node("Max", graph.node("Sqrt", _squared_length(features, graph)), TINY)
    descriptors = graph.node("Div", features, length), features, *_pixel_statistics(stored, graph)
    ratios = [
        graph.node("Div", _distance(descriptor, Distance(gaussian), graph), gaussian.limit)
        for descriptor, gaussian in zip(descriptors, gaussians, strict=True)
    ]
    return graph.node("Max", *ratios)


def _distance(points: str, distance: Distance, graph: OnnxGraph) -> str:
    points = graph.node("Sub", points, distance.centre)
    rest = graph.node("Gemm", points, distance.weights, distance.biases, transB=1)
    own = _squared_length(points, graph)
    if len(distance.axes):
        projected = graph.node("Gemm", points, distance.axes, transB=1)
        own = graph.node("Sub", own, _squared_length(projected, graph))
    return graph.node("Add", own, graph.node("ReduceMin", rest, axes=[1]))


def _squared_length(points: str, graph: OnnxGraph) -> str:
    return graph.node("ReduceSumSquare", points, axes=[1])


def _pixel_statistics(stored: Preprocessing, graph: OnnxGraph) -> list[str]:
    """Mirrors inference/pixel_statistics.py. Returns them without and with their grid."""
    depth, height, width, channels = stored.shape
    node, (lines, next_lines) = graph.node, sampled_lines(stored.shape)

    def mean(values: str) -> str:
        """Each image's mean. Over three axes at once, OpenCV 4 would compute it wrongly."""
        return node("ReduceMean", node("ReduceMean", values, axes=[2, 3]), axes=[1])

    def gradient(values: str, step: int = 1) -> str:
        further = np.arange(width) + step * (np.arange(width) + step < width)
        beside = node("Gather", values, further, axis=3)
        return node("Abs", node("Sub", values, beside))

    pixels = node("Reshape", INPUT, [0, channels, depth * height, width])
    here, lower = (
        node("Div", node("Gather", pixels, chosen, axis=2), float(np.mean(stored.std)))
        for chosen in (lines, next_lines)
    )
    grey, below = (node("ReduceMean", each, axes=[1]) for each in (here, lower))
    chroma, across, centred = node("Sub", here, grey), gradient(grey), node("Sub", grey, mean(grey))
    ends = node("Gather", grey, [0, len(lines) - 1], axis=2)
    corners = mean(node("Gather", ends, [0, width - 1], axis=3))
    fine, coarse = mean(across), mean(gradient(grey, COARSE_STEP))
    colour, colour_across = mean(node("Abs", chroma)), mean(gradient(chroma))
    contrast = node("Sqrt", mean(node("Mul", centred, centred)))
    down, faint = mean(node("Abs", node("Sub", grey, below))), mean(node("Min", across, FAINT))
    spreads = node("Concat", contrast, down, faint, fine, coarse, colour, colour_across, axis=1)
    sharpness = (
        node("Div", part, node("Add", whole, LEAST_SPREAD))
        for part, whole in ((fine, coarse), (colour_across, colour))
    )
    levels = node("ReduceMean", here, axes=[2, 3]), corners
    cells = node("MatMul", band_weights(len(lines)).T, across)
    cells = node("Sqrt", node("MatMul", cells, band_weights(width)))
    cells = node("Div", cells, node("Add", mean(cells), math.sqrt(LEAST_SPREAD)))
    overall = node("Flatten", node("Concat", *levels, node("Sqrt", spreads), *sharpness, axis=1))
    return [overall, node("Concat", overall, node("Flatten", cells), axis=1)]
