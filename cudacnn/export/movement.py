"""The rule for gathers. It replays the moves that made the table, where it knows them."""

import math
from typing import NamedTuple

import numpy as np

from cudacnn.export.graph import IMAGE, VOLUME, OnnxGraph, Value, along, axes_for, translate
from cudacnn.layers import moves, primitives
from cudacnn.layers.geometry import channels_first
from cudacnn.layers.parameters import Shape


class Sample(NamedTuple):
    value: Value
    shape: Shape  # C x D x H x W, whatever axes the value has so far


@translate.register
def _gather(p: primitives.Gather, graph: OnnxGraph) -> None:
    if p.moves is None:
        _by_table(p, graph)
        return
    samples = [Sample(graph.value(x), channels_first(x)) for x in p.sources]
    for move in p.moves:
        if isinstance(move, moves.Concat):
            samples = [_joined(samples, move.axis, graph)] if samples[1:] else samples
        else:
            samples = [_moved(sample, move, graph) for sample in samples]
    graph.bind(p.y, samples[0].value)


def _by_table(p: primitives.Gather, graph: OnnxGraph) -> None:
    """The table numbers elements with the channels last, but ONNX values have them first."""
    flat = [graph.reshaped(graph.value(x), (x.size,)) for x in p.sources]
    joined = graph.padded(graph.node("Concat", *flat, axis=1), (0,), (1,))  # index -1 reads the 0
    starts = np.cumsum([0, *(x.size for x in p.sources)])
    places = [
        start + np.arange(x.size).reshape(x.channels, -1).T.ravel()
        for x, start in zip(p.sources, starts, strict=False)
    ]
    indices = np.moveaxis(np.concatenate([*places, [-1]])[p.table], -1, 0)
    graph.write(p.y, graph.node("Gather", joined, indices, axis=1), VOLUME)


def _joined(samples: list[Sample], axis: int, graph: OnnxGraph) -> Sample:
    shape = _with(samples[0].shape, axis, sum(sample.shape[axis] for sample in samples))
    axes = axes_for(shape)
    parts = [graph.reshaped(value, along(axes, part)) for value, part in samples]
    name = graph.node("Concat", *parts, axis=1 + axes.index(axis))
    return Sample(Value(name, along(axes, shape)), shape)


def _moved(sample: Sample, move: moves.Move, graph: OnnxGraph) -> Sample:
    value, old = sample
    match move:
        case moves.Reshape(shape):
            rest = math.prod(old) // abs(math.prod(shape))
            return Sample(value, tuple(rest if length < 0 else length for length in shape))
        case moves.Transpose(order):
            new, axes = along(order, old), IMAGE if order[1] == old[1] == 1 else VOLUME
            perm = [0, *(1 + axes.index(order[axis]) for axis in axes)]
            name = graph.node("Transpose", graph.reshaped(value, along(axes, old)), perm=perm)
        case moves.Pad(margins):
            new = tuple(np.add(old, np.multiply(2, margins)).tolist())
            axes = axes_for(new)
            # ONNX Runtime 1.20 folds a Pad of +0 into a pooling's own padding, which is not zeros.
            sides = along(axes, margins)
            name = graph.padded(graph.reshaped(value, along(axes, old)), sides, sides, -0.0)
        case moves.Slice(axis, start, stop):
            new, axes = _with(old, axis, stop - start), axes_for(old)
            if new == old:
                return sample
            x = graph.reshaped(value, along(axes, old))
            name = graph.node("Slice", x, [start], [stop], [1 + axes.index(axis)])
    return Sample(Value(name, along(axes, new)), new)


def _with(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
