"""The rule for rearrangements, which replays their moves rather than gather by a table."""

import math
from typing import NamedTuple

import numpy as np

from cudacnn.export.graph import IMAGE, VOLUME, Graph, Value, along, axes_for, translate
from cudacnn.layers import moves
from cudacnn.layers.geometry import channels_first
from cudacnn.layers.parameters import Shape


class Sample(NamedTuple):
    value: Value
    shape: Shape  # C x D x H x W, whatever axes the value has so far


@translate.register
def _rearrange(op: moves.Rearrange, graph: Graph) -> None:
    samples = [Sample(graph.value(x), channels_first(x)) for x in op.sources]
    for move in op.moves:
        if isinstance(move, moves.Concat):
            samples = [_joined(samples, move.axis, graph)] if samples[1:] else samples
        else:
            samples = [_moved(sample, move, graph) for sample in samples]
    graph.bind(op.y, samples[0].value)


def _joined(samples: list[Sample], axis: int, graph: Graph) -> Sample:
    shape = _with(samples[0].shape, axis, sum(sample.shape[axis] for sample in samples))
    axes = axes_for(shape)
    parts = [graph.reshaped(value, along(axes, part)) for value, part in samples]
    name = graph.node("Concat", *parts, axis=1 + axes.index(axis))
    return Sample(Value(name, along(axes, shape)), shape)


def _moved(sample: Sample, move: moves.Move, graph: Graph) -> Sample:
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
