"""Shape arithmetic: windows, output grids and broadcasting. A wrong shape raises ValueError."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from cudacnn.kernels.ops import Triple, Window
from cudacnn.kernels.tensor import Tensor

Axis = Literal["channels", "depth", "height", "width"]
AXES: tuple[Axis, ...] = get_args(Axis)


def describe(shape: Sequence[int]) -> str:
    """Formats a sample's D x H x W x C for users: channels first, without unused axes."""
    depth, height, width, channels = shape
    if depth > 1:
        return f"{channels}x{depth}x{height}x{width}"
    return f"{channels}x{height}x{width}" if height * width > 1 else str(channels)


def channels_first(x: Tensor) -> tuple[int, ...]:
    return (x.channels, *x.shape[1:4])


def grid_of(shape: Sequence[int]) -> Triple:
    """The depth, height and width of a channel-first shape that may leave out the first of them."""
    depth, height, width = (1, 1, 1, *shape[1:])[-3:]
    return depth, height, width


def broadcast_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """The shape that results from two N x D x H x W x C shapes."""
    if any(m != n and 1 not in (m, n) for m, n in zip(a, b, strict=True)):
        raise ValueError(f"{describe(a[1:])} and {describe(b[1:])} do not broadcast")
    return tuple(map(max, a, b))


def require_windows_on_pixels(window: Window, inputs: Sequence[int], grid: Sequence[int]) -> None:
    for axis, (length, count) in enumerate(zip(inputs, grid, strict=True)):
        starts = np.arange(count) * window.stride[axis] - window.padding[axis]
        first_inside = np.maximum(starts, starts % window.dilation[axis])
        if count < 1 or (first_inside >= np.minimum(length, starts + window.span[axis])).any():
            raise ValueError("with this padding, some windows would hold no pixel")


def triple(value: int | Sequence[int], depth: int, neutral: int) -> Triple:
    """Expands a size to depth, height and width. A single number sets the depth only in volumes."""
    if isinstance(value, int):
        return (value if depth > 1 else neutral, value, value)
    d, h, w = (neutral, *value)[-3:]
    return d, h, w


def slide(
    x: Tensor,
    size: int | Sequence[int],
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    ceil: bool = False,
) -> tuple[Window, tuple[int, ...]]:
    """Returns the window and the output grid. `end` pads as much as `same`, but all after x."""
    depth = x.shape[1]
    sizes, strides, dilations = (triple(value, depth, 1) for value in (size, stride, dilation))
    spans = Window(sizes, dilation=dilations).span
    if isinstance(padding, str):
        totals = [0 if padding == "valid" else span - 1 for span in spans]
    else:
        totals = [2 * margin for margin in triple(padding, depth, 0)]
    before = triple([0 if padding == "end" else total // 2 for total in totals], depth, 0)
    grid = []
    axes = zip(x.shape[1:4], spans, strides, totals, before, strict=True)
    for length, span, step, total, lead in axes:
        if length + total < span:
            reach = "x".join(map(str, spans[1:] if spans[0] == 1 else spans))
            raise ValueError(f"a {reach} window does not fit its input of {describe(x.shape[1:])}")
        count = (math.ceil if ceil else math.floor)((length + total - span) / step) + 1
        starts_outside = ceil and (count - 1) * step >= length + lead
        grid.append(count - 1 if starts_outside else count)
    return Window(sizes, strides, before, dilations), tuple(grid)
