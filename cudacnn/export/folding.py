"""Folds batch norm, and any other scale or shift of each channel, into the convolution before it.

Runtimes can do this themselves, but OpenCV 4 then gives wrong answers once the batch size changes.
"""

from typing import NamedTuple

import numpy as np

from cudacnn.export.graph import OnnxGraph
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers import primitives


class Affine(NamedTuple):
    """y = x * scale + shift, with one number or one for each channel."""

    scale: np.ndarray | float
    shift: np.ndarray | float


def affine_of(p: primitives.Primitive | None, graph: OnnxGraph) -> Affine | None:
    def vector(tensor: Tensor | None, neutral: float = 0.0) -> np.ndarray | float:
        return graph.array(tensor).ravel().astype(float) if tensor else neutral

    match p:
        case primitives.BatchNorm():
            scale = vector(p.gamma, 1.0) / np.sqrt(vector(p.running_variance) + p.epsilon)
            return Affine(scale, vector(p.beta) - vector(p.running_mean) * scale)
        case primitives.Multiply() if p.is_per_channel:
            return Affine(vector(p.other), 0.0)
        case primitives.Add() if p.is_per_channel:
            return Affine(1.0, vector(p.other))
        case primitives.Merge(other=None):
            return Affine(p.weights[0], 0.0)
    return None


def folded(
    y: Tensor, weights: np.ndarray, bias: np.ndarray | float, graph: OnnxGraph
) -> tuple[list[Tensor], np.ndarray, np.ndarray | float]:
    """Returns y and the outputs that were folded after it, and the weights and bias of the last."""
    outputs = [y]
    while (reader := graph.only_reader(outputs[-1])) and (affine := affine_of(reader, graph)):
        weights, bias = (weights.T * affine.scale).T, bias * affine.scale + affine.shift
        outputs.append(reader.y)
    return outputs, weights, bias
