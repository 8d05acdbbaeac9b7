"""What every convolution kernel is told about its pass, whichever algorithm it uses."""

import math
from dataclasses import dataclass

from cudacnn.kernels.cuda.common.functions import function_defines
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.launch import (
    CHANNEL_MULTIPLE,
    Argument,
    Define,
    GpuTarget,
    Launch,
    ceil_div,
    stored_shape,
)
from cudacnn.kernels.ops import (
    IDENTITY,
    Conv,
    ConvInputGradient,
    ConvWeightGradient,
    Dropout,
    Function,
    multiply_flops,
)
from cudacnn.kernels.tensor import Real, Tensor

REDUCE_THREADS = 128


@dataclass(frozen=True)
class ConvProblem:
    """An fprop or a dgrad: a convolution from `source` to `output`, and then an epilogue.

    In a dgrad, the epilogue applies the derivative of `function` and `dropout`, whose output in
    the forward pass was `activated`.
    """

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
    step: Tensor | None = None  # given if the kernel is to sum the output's moments

    @classmethod
    def fprop(cls, op: Conv) -> "ConvProblem":
        return cls(
            Geometry.of(op.x, op.y, op.window), multiply_flops(op),
            op.x, op.weights, op.y, op.addend, op.function, op.dropout, op.scale, op.bias,
            step=op.statistics.step if op.statistics else None,
        )  # fmt: skip

    @classmethod
    def dgrad(cls, op: ConvInputGradient) -> "ConvProblem":
        return cls(
            Geometry.of(op.dx, op.dy, op.window, dgrad=True), multiply_flops(op),
            op.dy, op.weights, op.dx, op.addend, op.activation.function, op.activation.dropout,
            activated=op.activation.y,
        )  # fmt: skip

    def staged_bytes(self, target: GpuTarget) -> int:
        """The size of an element in the epilogue's staging buffer.

        It is fp32, unless the epilogue only rounds. Then the rounding can be done first.
        """
        fused = self.scale or self.bias or self.addend or self.dropout or self.function != IDENTITY
        padded = self.output.channels % CHANNEL_MULTIPLE
        return 4 if fused or padded else target.storage(self.output).itemsize

    def partial_moments(self, count: int) -> Tensor | None:
        shape = count, 2, self.output.channels
        return Tensor("partial moments", shape, Real.FULL) if self.step else None

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        """Those of epilogue.cuh and of the headers that it includes."""
        return {
            **self.geometry.defines(),
            **function_defines(self.function, self.dropout),
            "OUTPUT_TYPE": target.type_name(self.output),
            "ADDEND_TYPE": target.type_name(self.addend),
            "ACTIVATED_TYPE": target.type_name(self.activated),
            "HAS_SCALE": self.scale is not None,
            "HAS_BIAS": self.bias is not None,
            "HAS_ADDEND": self.addend is not None,
            "HAS_ACTIVATED": self.activated is not None,
            "MOMENTS": self.step is not None,
            "ROUND_ONLY": self.staged_bytes(target) == 2,
            "CHANNELS": self.output.channels,
            "PADDED_CHANNELS": stored_shape(self.output)[-1],
            "IMAGE_PIXELS": math.prod(self.output.shape[1:4]),
        }

    @property
    def epilogue(self) -> tuple[Argument, ...]:
        """The arguments for EPILOGUE_PARAMETERS."""
        targets = self.dropout.targets if self.dropout else None
        return self.output, self.scale, self.bias, self.addend, self.activated, targets


@dataclass(frozen=True)
class WgradProblem:
    """A wgrad. For each position, its result is a matrix with the bias gradient as its last row."""

    op: ConvWeightGradient
    geometry: Geometry
    positions: int  # 1, unless filters are unshared
    weight_rows: int  # taps x inputs, or 0 if only the bias has a gradient

    @classmethod
    def of(cls, op: ConvWeightGradient) -> "WgradProblem":
        geometry = Geometry.of(op.x, op.dy, op.window)
        if op.d_weights:
            positions, taps, inputs, _ = stored_shape(op.d_weights)
            return cls(op, geometry, positions, taps * inputs)
        assert op.d_bias
        return cls(op, geometry, op.d_bias.size // op.dy.channels, 0)

    @property
    def rows(self) -> int:
        return self.weight_rows + (self.op.d_bias is not None)

    def defines(self) -> dict[str, Define]:
        return {
            "WEIGHT_ROWS": self.weight_rows,
            "HAS_BIAS": self.op.d_bias is not None,
            "ACCUMULATE": self.op.accumulate,
        }

    def workspace(self, splits: int) -> Tensor:
        """Holds a partial result for each split, which `reduce` then adds up."""
        shape = splits, self.rows, self.geometry.out_channels
        return Tensor("split-K workspace", shape, Real.FULL)

    def reduce(self, workspace: Tensor) -> Launch:
        splits, rows, columns = workspace.shape
        vectors = 32 if splits <= 8 else 16 if splits <= 32 else 4  # leaves each lane a few splits
        warps = ceil_div(rows * columns, 4 * vectors)
        shape = {"SPLIT_K": splits, "OUT_C": columns, "VECTORS": vectors, "THREADS": REDUCE_THREADS}
        return Launch(
            "conv/wgrad_reduce.cu",
            "wgrad_reduce",
            self.defines() | shape,
            (ceil_div(32 * warps, REDUCE_THREADS),),
            (REDUCE_THREADS,),
            (workspace, self.op.d_weights, self.op.d_bias),
        )


def blocks_along_rows(
    tiles: int, channel_blocks: int, blocks_per_sm: int, target: GpuTarget
) -> int:
    """gridDim.y for one wave of persistent blocks, which get about equally many of the tiles."""
    wave = max(blocks_per_sm * target.multiprocessors // channel_blocks, 1)
    return ceil_div(tiles, ceil_div(tiles, wave))
