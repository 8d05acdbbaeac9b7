"""A step's convolutions as their layers describe them, and the text that names one in a profile."""

import math
import re
from typing import NamedTuple

from cudacnn.kernels import ops

Pair = tuple[int, int]
DIRECTIONS = {ops.Conv: "fprop", ops.ConvInputGradient: "dgrad", ops.ConvWeightGradient: "wgrad"}


class Convolution(NamedTuple):
    """One pass of a layer, as PyTorch sees it."""

    direction: str
    batch: int
    plane: Pair
    inputs: int
    outputs: int
    kernel: Pair
    stride: Pair
    padding: Pair
    groups: int

    def __str__(self) -> str:
        shape, kernel = ("x".join(map(str, n)) for n in ((self.batch, *self.plane), self.kernel))
        window = f"{kernel} stride {self.stride[0]} padding {self.padding[0]}"
        groups = f", {self.groups} groups" * (self.groups > 1)
        return f"{self.direction} {shape}, {self.inputs} to {self.outputs}, {window}{groups}"

    @classmethod
    def parse(cls, text: str) -> "Convolution":
        """Reads what `str` wrote, which gives both axes the first one's stride and padding."""
        batch, height, width, inputs, outputs, *rest = map(int, re.findall(r"\d+", text))
        kernel_h, kernel_w, stride, padding, groups, *_ = *rest, 1
        window = (kernel_h, kernel_w), (stride, stride), (padding, padding)
        return cls(text.split()[0], batch, (height, width), inputs, outputs, *window, groups)

    @property
    def output_plane(self) -> Pair:
        axes = zip(self.plane, self.kernel, self.stride, self.padding, strict=True)
        height, width = (max(n + 2 * pad - size, 0) // stride + 1 for n, size, stride, pad in axes)
        return height, width

    @property
    def destination(self) -> tuple[int, int, int]:
        """The height, width and channels of dx in dgrad, and otherwise of y."""
        is_dgrad = self.direction == "dgrad"
        return (*self.plane, self.inputs) if is_dgrad else (*self.output_plane, self.outputs)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def phases(self) -> int:
        """A strided dgrad's pixels fall into this many classes, which share out the taps."""
        return math.prod(self.stride) if self.direction == "dgrad" else 1


def convolutions_of(program: ops.Program) -> dict[ops.Op, Convolution]:
    """Leaves out fully connected layers, which PyTorch does not give to cuDNN."""
    unfolds = {op.y: op.unfold for op in program if isinstance(op, ops.Augment)}
    found = {}
    for op in program:
        whole = op
        if isinstance(op, ops.DepthwisePass):  # both gradients count as dgrad
            op = op.conv if isinstance(op, ops.ActivatedDepthwise) else op.dgrad
        if not isinstance(op, ops.ConvPass):
            continue
        x, y, weights = ops.conv_tensors(op)
        batch, _, height, width, inputs = x.shape
        kernel, stride, padding = op.window.size[1:], op.window.stride[1:], op.window.padding[1:]
        if unfold := unfolds.get(x):  # cuDNN gets the first layer as it was written
            width, inputs = unfold.width, inputs // unfold.taps
            kernel, stride = (kernel[0], unfold.taps), (stride[0], unfold.stride)
            padding = padding[0], unfold.padding
        if weights and y.shape[2:4] != (1, 1):
            direction, shape = DIRECTIONS[type(op)], (batch, (height, width), inputs, y.channels)
            found[whole] = Convolution(direction, *shape, kernel, stride, padding, op.groups)
    return found
