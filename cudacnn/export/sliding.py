"""Rules for convolution and pooling."""

from typing import Any

import numpy as np
from msgspec import Struct

from cudacnn.export.folding import folded
from cudacnn.export.graph import IMAGE, VECTOR, VOLUME, OnnxGraph, Value, along, axes_for, translate
from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers import primitives
from cudacnn.layers.geometry import channels_first
from cudacnn.layers.parameters import Shape


class Slide(Struct, frozen=True):
    """A sliding window's ONNX attributes. Extra padding at the far end replaces `ceil_mode`."""

    x: Tensor
    y: Tensor
    window: ops.Window

    @property
    def axes(self) -> Shape:
        is_flat = self.x.shape[1] == self.y.shape[1] == self.window.size[0] == 1
        return IMAGE if is_flat and not self.window.padding[0] else VOLUME

    @property
    def before(self) -> Shape:
        return self.spatial(self.window.padding)

    @property
    def after(self) -> Shape:
        return self.spatial(self.window.padding_after(self.x.shape[1:4], self.y.shape[1:4]))

    @property
    def is_global(self) -> bool:
        return self.window.size == self.x.shape[1:4] and not any(self.before + self.after)

    def spatial(self, triple: Shape) -> Shape:
        return triple[1 - len(self.axes) :]

    def attributes(self) -> dict[str, Any]:
        window = self.window
        return {
            "kernel_shape": self.spatial(window.size),
            "strides": self.spatial(window.stride),
            "pads": self.before + self.after,
        } | ({"dilations": self.spatial(window.dilation)} if max(window.dilation) > 1 else {})

    def cells(self) -> np.ndarray:
        """Positions x taps: the index of the input pixel that each reads, or -1 in the padding."""
        window, grid = self.window, self.x.shape[1:4]
        outputs = np.indices(self.y.shape[1:4]).reshape(3, -1, 1).T  # 1 x positions x axes
        taps = np.indices(window.size).reshape(3, 1, -1).T  # taps x 1 x axes
        cells = (outputs * window.stride - window.padding + taps * window.dilation).swapaxes(0, 1)
        inside = ((cells >= 0) & (cells < grid)).all(-1)
        return np.where(inside, cells @ [grid[1] * grid[2], grid[2], 1], -1)


@translate.register
def _convolve(p: primitives.Convolve, graph: OnnxGraph) -> None:
    slide = Slide(p.x, p.y, p.window)
    weights = graph.array(p.weights).transpose(3, 2, 0, 1)  # outputs, inputs, positions, taps
    biases = [graph.array(p.bias).T] if p.bias else []  # outputs, positions
    if weights.shape[2] > 1:
        _unshared(slide, weights, biases, p.groups, graph)
        return
    outputs, weights, bias = folded(p.y, weights, biases[0].ravel() if biases else 0.0, graph)
    biases = [np.broadcast_to(bias, len(weights))] if np.any(bias) else []
    if slide.is_global and p.groups == 1:
        x, axes = graph.reshaped(graph.value(p.x), (p.x.size,)), VECTOR
        matrix = graph.weights(weights.reshape(len(weights), -1))
        result = graph.node("Gemm", x, matrix, *biases, transB=1)
    else:
        x, axes = graph.read(p.x, slide.axes), slide.axes
        filters = graph.weights(weights.reshape(*weights.shape[:2], *slide.spatial(p.window.size)))
        result = graph.node("Conv", x, filters, *biases, group=p.groups, **slide.attributes())
    for y in outputs:  # only the last has a reader, but the others now need no nodes
        graph.write(y, result, axes)


def _unshared(
    slide: Slide, weights: np.ndarray, biases: list[np.ndarray], groups: int, graph: OnnxGraph
) -> None:
    """ONNX has no such layer: gather each position's patch, and multiply it by its own filter."""
    x, y = slide.x, slide.y
    outputs, inputs, positions, taps = weights.shape
    shape = along(axes_for(channels_first(y)), channels_first(y))
    if slide.window == ops.Window() and groups == outputs == x.channels:
        result = graph.node("Mul", graph.read(x), weights.reshape(shape))
    else:
        planes = graph.reshaped(graph.value(x), (groups, inputs, x.size // x.channels))
        planes = graph.padded(planes, (0, 0, 0), (0, 0, 1))  # index -1 reads this zero
        patches = graph.node("Gather", planes, slide.cells(), axis=3)
        filters = graph.weights(weights.reshape(groups, -1, inputs, positions, taps))
        sums = graph.node("Einsum", patches, filters, equation="ngipt,goipt->ngop")
        result = graph.reshaped(Value(sums, (groups, outputs // groups, positions)), shape)
    for bias in biases:
        result = graph.node("Add", result, bias.reshape(shape))
    graph.write(y, result)


@translate.register
def _pool(p: primitives.Pool, graph: OnnxGraph) -> None:
    x, y, pooling = p.x, p.y, p.pooling
    slide, mode = Slide(x, y, pooling.window), pooling.mode
    maps, attributes = graph.read(x, slide.axes), slide.attributes()
    if mode == "max":
        result = _largest(maps, slide, graph)
    elif mode == "min":
        result = graph.node("Neg", _largest(graph.node("Neg", maps), slide, graph))
    elif slide.is_global:
        mean = graph.node("GlobalAveragePool", maps)
        result = graph.scaled(mean, pooling.window.taps if mode == "sum" else 1)
    elif mode == "average" and "dilations" not in attributes:
        result = graph.node("AveragePool", maps, **attributes)
    else:
        ones = np.ones((x.channels, 1, *attributes["kernel_shape"]))
        result = graph.node("Conv", maps, ones, group=x.channels, **attributes)
        if mode == "average":
            counts = (slide.cells() >= 0).sum(1, dtype=float)
            result = graph.node("Div", result, counts.reshape(slide.spatial(y.shape[1:4])))
    graph.write(y, result, slide.axes)


def _largest(maps: str, slide: Slide, graph: OnnxGraph) -> str:
    if slide.is_global:
        return graph.node("GlobalMaxPool", maps)
    attributes = slide.attributes()
    if (np.maximum(slide.before, slide.after) >= attributes["kernel_shape"]).any():
        # A dilated window may reach this far, but ONNX Runtime refuses it as `pads`.
        maps = graph.padded(maps, (0, *slide.before), (0, *slide.after), -np.inf)
        del attributes["pads"]
    return graph.node("MaxPool", maps, **attributes)
