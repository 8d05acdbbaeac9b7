"""Fused passes of two 1 x 1 convolutions with a wide map between them, which memory alone limits.

The first convolution widens, and the second narrows. Both are dense, with a stride of 1. The wide
map is flat, has a multiple of 8 channels, and has no dropout. All maps are WORKING.
"""

from typing import ClassVar

from cudacnn.kernels.ops.base import Group
from cudacnn.kernels.ops.convolution import Conv, ConvInputGradient, ConvWeightGradient
from cudacnn.kernels.ops.pointwise import Function, FunctionName

FUNCTION_NAMES: tuple[FunctionName, ...] = ("identity", "relu", "gelu", "silu", "hard_swish")


class BackToBack(Group, frozen=True):
    FUNCTIONS: ClassVar = tuple(map(Function, FUNCTION_NAMES))
    # The limits on channels. Two narrow maps that share the place of one may each have half.
    MAX_NARROW: ClassVar = 128
    MAX_WIDE: ClassVar = 1024


class BackToBackConvs(BackToBack, frozen=True):
    """Both fprops, so that the wide map is written but not read.

    `first` has no statistics, and neither has a consumer. `second` has one source, and may have up
    to twice MAX_NARROW outputs.
    """

    first: Conv
    second: Conv


class BackToBackGradients(BackToBack, frozen=True):
    """The second convolution's wgrad and dgrad, and then the first's wgrad, of that dgrad's dx.

    dgrad takes its derivative from wgrad's x, and may have an addend with a stride of 1 or 2. Or it
    takes it at a preactivation, and has no addend. A projection shortcut into the wide map has the
    same dy as the first convolution. No wgrad accumulates.
    """

    wgrad: ConvWeightGradient
    dgrad: ConvInputGradient
    first_wgrad: ConvWeightGradient
    shortcut_wgrad: ConvWeightGradient | None = None
