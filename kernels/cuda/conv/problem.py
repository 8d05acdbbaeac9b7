"""A convolution and its input gradient as one thing: a product, then an epilogue."""

import math
from dataclasses import dataclass

from cudacnn.kernels.cuda.common.functions import function_defines
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.launch import (
    CHANNEL_MULTIPLE,
    Argument,
    Define,
    GpuTarget,
    stored_shape,
)
from cudacnn.kernels.ops import IDENTITY, Conv, ConvInputGradient, Dropout, Function, multiply_flops
from cudacnn.kernels.tensor import Real, Tensor


@dataclass(frozen=True)
class Pass:
    """Backward, `activated` is the output of the function and dropout whose slope is applied."""

    geometry: Geometry
    flops: int
    source: Tensor
    weights: Tensor
    output: Tensor
    addend: Tensor | None
    function: Function
    dropout: Dropout | None
    scale: Tensor | None = None
    bias: Tensor | None = None
    activated: Tensor | None = None
    step: Tensor | None = None  # given where the output's moments are wanted

    @classmethod
    def forward(cls, op: Conv) -> "Pass":
        return cls(
            Geometry.of(op.x, op.y, op.window), multiply_flops(op),
            op.x, op.weights, op.y, op.addend, op.function, op.dropout, op.scale, op.bias,
            step=op.statistics.step if op.statistics else None,
        )  # fmt: skip

    @classmethod
    def backward(cls, op: ConvInputGradient) -> "Pass":
        return cls(
            Geometry.of(op.dx, op.dy, op.window, backward=True), multiply_flops(op),
            op.dy, op.weights, op.dx, op.addend, op.activation.function, op.activation.dropout,
            activated=op.activation.y,
        )  # fmt: skip

    def slab_width(self, target: GpuTarget) -> int:
        """The bytes of a sum on its way out: 2 if it needs only rounding, which can come first."""
        extras = self.scale or self.bias or self.addend or self.dropout or self.function != IDENTITY
        padded = self.output.channels % CHANNEL_MULTIPLE
        return 4 if extras or padded else target.storage(self.output).itemsize

    def moments(self, parts: int) -> Tensor | None:
        shape = parts, 2, self.output.channels
        return Tensor("partial moments", shape, Real.FULL) if self.step else None

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        """What conv/epilogue.cuh reads."""
        return {
            **self.geometry.defines(),
            **function_defines(self.function, self.dropout),
            "OUTPUT": target.type_name(self.output),
            "ADDEND": target.type_name(self.addend),
            "ACTIVATED": target.type_name(self.activated),
            "SCALED": self.scale is not None,
            "BIASED": self.bias is not None,
            "ADDED": self.addend is not None,
            "HAS_ACTIVATED": self.activated is not None,
            "MOMENTS": self.step is not None,
            "BARE": self.slab_width(target) == 2,
            "CHANNELS": self.output.channels,
            "STORED_C": stored_shape(self.output)[-1],
            "IMAGE_PIXELS": math.prod(self.output.shape[1:4]),
        }

    @property
    def epilogue(self) -> tuple[Argument, ...]:
        """The arguments for EPILOGUE_PARAMETERS."""
        targets = self.dropout.targets if self.dropout else None
        return self.output, self.scale, self.bias, self.addend, self.activated, targets
