"""The geometry of a sliding window, for convolution and pooling alike."""

import math

from msgspec import Struct

Triple = tuple[int, int, int]


class Window(Struct, frozen=True):
    """A sliding window. Each field is (depth, height, width), and taps are numbered in that order.

    Tap t of output o reads input o * stride - padding + t * dilation. The output's shape fixes
    the number of windows, so `padding` gives only the padding before the input.
    """

    size: Triple = (1, 1, 1)
    stride: Triple = (1, 1, 1)
    padding: Triple = (0, 0, 0)
    dilation: Triple = (1, 1, 1)

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def span(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def padding_after(self, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> tuple[int, ...]:
        """How far the last window reaches past the input."""
        axes = zip(inputs, outputs, self.stride, self.span, self.padding, strict=True)
        return tuple(max((o - 1) * s + span - p - i, 0) for i, o, s, span, p in axes)
