"""Rewrites neighbouring operations in the ways that pay on a CPU, which are not a GPU's."""

from collections import Counter

from msgspec.structs import replace

from cudacnn.kernels.cpu.conv import direct, expansion, problem
from cudacnn.kernels.cpu.conv.expansion import ExpandedDepthwise
from cudacnn.kernels.cpu.jit.kernel import Reshaped
from cudacnn.kernels.ops import Activated, Augment, Conv, Op, Program, Squeeze
from cudacnn.kernels.tensor import Tensor


def fused(program: Program) -> list[Op]:
    """In training, wgrad also reads the tensor between two layers, so they stay as they are."""
    parts = [part for op in program for part in op.unfused()]
    readers = Counter(tensor for op in parts for tensor in op.reads())

    def is_only_reader(op: Conv, tensor: Tensor) -> bool:
        return op.x is tensor and readers[tensor] == 1 and not tensor.persistent

    result = parts[:1]
    for op in parts[1:]:
        match result[-1], op:
            case Augment() as augment, Conv() as conv if is_only_reader(conv, augment.y):
                result[-1:] = _padded_not_unfolded(augment, conv)
            case Conv() as first, Conv() as second if is_only_reader(second, first.y):
                suits = expansion.suits(first, second)
                result[-1:] = [ExpandedDepthwise(first, second)] if suits else [first, second]
            case ExpandedDepthwise(_, last, None) as pair, Squeeze(source) as squeeze if (
                source == Activated(last.y)
            ):
                result[-1] = replace(pair, squeeze=squeeze)
            case _:
                result.append(op)
    return result


def _padded_not_unfolded(augment: Augment, conv: Conv) -> list[Op]:
    """`direct` finds a filter row's taps side by side in the image itself, if its rows are padded.

    Unfolding a row into one piece, as wide as the padded row, makes just that.
    """
    (*lines, columns, _), (positions, taps, _, outputs) = augment.y.shape, conv.weights.shape
    if not (unfold := augment.unfold) or positions > 1:
        return [augment, conv]
    width, channels = (columns - 1) * unfold.stride + unfold.taps, augment.images.channels
    padded = Tensor(augment.y.name, (*lines, 1, width * channels))
    x = Reshaped(padded, (*lines, width, channels))
    weights = Reshaped(conv.weights, (1, taps * unfold.taps, channels, outputs))
    size, stride = conv.window.size[:2], conv.window.stride[:2]
    window = replace(conv.window, size=(*size, unfold.taps), stride=(*stride, unfold.stride))
    if not direct.suits(problem.forward(x, weights, conv.y, window, conv.groups)):
        return [augment, conv]
    return [
        replace(augment, y=padded, unfold=replace(unfold, taps=width)),
        replace(conv, x=x, weights=weights, window=window),
    ]
