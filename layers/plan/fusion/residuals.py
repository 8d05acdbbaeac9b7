"""Trims the traffic at the two ends of a residual block."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor, ceil_div
from cudacnn.layers.plan.fusion.pairs import fuse_pairs, stages

MIN_SHORTCUT_SIZE = 1 << 23  # elements; storing fewer costs less than the two launches that scale


def join_shortcuts(program: ops.Program) -> list[ops.Op]:
    """A 1 x 1 convolution and the projection shortcut that it adds become one GEMM.

    Each has a scale of its own, so those go into the weights.
    """
    return fuse_pairs(program, _joined_shortcut)


def _joined_shortcut(shortcut: ops.Op, main: ops.Op, link: Tensor) -> list[ops.Op]:
    if not (isinstance(shortcut, ops.Conv) and isinstance(main, ops.Conv)):
        return []
    only_scales = shortcut.writes() == [link] and stages(shortcut).keys() <= {"scale", "shift"}
    if not (only_scales and main.addend is link is not main.x and link.size >= MIN_SHORTCUT_SIZE):
        return []
    are_pointwise = all(ops.is_dense(c) and c.window == ops.Window() for c in (shortcut, main))
    fit = are_pointwise and main.x.shape[:4] == shortcut.x.shape[:4] and main.x.channels % 8 == 0
    if not (fit and main.scale and main.bias and shortcut.scale and shortcut.bias):
        return []
    shape = 1, 1, main.x.channels + shortcut.x.channels, link.channels
    weights = Tensor(f"{main.y.name}:weights", shape, padded=(2, 3))
    bias = main.bias.like(f"{main.y.name}:bias")
    return [
        ops.ScaleWeights((main.weights, shortcut.weights), (main.scale, shortcut.scale), weights),
        ops.Merge(main.bias, shortcut.bias, bias),
        replace(
            main, second_source=shortcut.x, weights=weights, scale=None, bias=bias, addend=None
        ),
    ]


def subsample_addends(program: ops.Program) -> list[ops.Op]:
    """A strided shortcut's gradient is mostly zeros, so only its other pixels are stored."""
    return fuse_pairs(program, _subsampled_addend)


def _subsampled_addend(first: ops.Op, total: ops.Op, link: Tensor) -> list[ops.Op]:
    if not (isinstance(total, ops.ConvInputGradient) and total.addend is link is not total.dy):
        return []
    if total.addend_stride > 1:
        return []
    match first:
        case ops.PointwiseGradient(
            activation=ops.NO_ACTIVATION,
            unpooling=ops.PoolingBackward(ops.Pooling("sum", window)),
            scaling=None,
            d_addend=None,
            d_shift=None,
        ) if _subsamples(window, link, first.dy) and _has_pixels(total):
            return [replace(total, addend=first.dy, addend_stride=window.stride[2])]
        case ops.ConvInputGradient(addend=None, activation=ops.NO_ACTIVATION):
            for shortcut, main in (first, total), (total, first):
                if _subsamples(shortcut.window, link, shortcut.dy) and _has_pixels(main):
                    return _shortcut_then_main(shortcut, main, total)
    return []


def _shortcut_then_main(
    shortcut: ops.ConvInputGradient, main: ops.ConvInputGradient, total: ops.ConvInputGradient
) -> list[ops.Op]:
    """`total` is whichever of the two had added the other, and its epilogue goes to `main`."""
    dy, stride = shortcut.dy, shortcut.window.stride[2]
    small = Tensor(f"{total.dx.name}:subsampled", (*dy.shape[:4], total.dx.channels))
    return [
        ops.ConvInputGradient(dy, shortcut.weights, small, ops.Window(), shortcut.groups),
        replace(
            main,
            dx=total.dx,
            addend=small,
            addend_stride=stride,
            activation=total.activation,
            preactivation=total.preactivation,
        ),
    ]


def _subsamples(window: ops.Window, x: Tensor, y: Tensor) -> bool:
    """Whether y has exactly those pixels of x whose row and column are multiples of a stride."""
    stride = window.stride[2]
    grid = x.shape[1], *(ceil_div(length, stride) for length in x.shape[2:4])
    return stride > 1 and window == ops.Window(stride=(1, stride, stride)) and y.shape[1:4] == grid


def _has_pixels(dgrad: ops.ConvInputGradient) -> bool:
    """Whether it is a dense GEMM with a row for each pixel, unlike a fully connected layer's."""
    return ops.is_dense(dgrad) and dgrad.dy.shape[1:4] != (1, 1, 1)


def save_masks(program: ops.Program) -> list[ops.Op]:
    """For the ReLU after a residual sum, a dgrad reads a bit of each element in place of y."""
    sums = {last.y for last in map(_last_part, program) if _is_rectified_sum(last)}
    masks = {
        y: mask_of(y)
        for op in program
        if isinstance(op, ops.ConvInputGradient) and ops.is_dense(op)
        if (y := _last_part(op).activation.y) in sums
    }

    def with_mask(op: Any) -> ops.Op:
        last = _last_part(op)
        if isinstance(op, ops.Conv | ops.Pointwise) and last.y in masks:
            last = replace(last, mask=masks[last.y])
        elif isinstance(op, ops.ConvInputGradient) and (mask := masks.get(last.activation.y)):
            last = replace(last, activation=replace(last.activation, mask=mask))
        else:
            return op
        return replace(op, consumer=last) if op.consumer else last

    return list(map(with_mask, program))


def mask_of(y: Tensor) -> Tensor:
    """A tensor with a bit for each element of y; see ops.Pointwise."""
    shape = *y.shape[:-1], ceil_div(y.channels, 8)
    return Tensor(f"{y.name}:mask", shape, np.dtype(np.uint8), ())


def _last_part(op: ops.Op) -> Any:
    return getattr(op, "consumer", None) or op


def _is_rectified_sum(op: ops.Op) -> bool:
    match op:
        case ops.Pointwise(addend=Tensor(), pooling=None):
            return op.function.name in ("relu", "leaky_relu")
        case ops.Conv(addend=Tensor()):
            return op.function.name in ("relu", "leaky_relu") and ops.is_dense(op)
    return False
