"""The description of a pass that every convolution kernel takes, whichever algorithm it uses."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cudacnn.kernels.cuda.common.divisor import divisor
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
    Pointwise,
    PointwiseGradient,
    multiply_flops,
)
from cudacnn.kernels.tensor import Real, Tensor

REDUCE_THREADS = 128
# epilogue.cuh's Image
IMAGE = np.dtype([("divisors", "u8", 4), ("channels", "u4"), ("unpooled", "u4", 2)], align=True)


@dataclass(frozen=True)
class ConvProblem:
    """An fprop or a dgrad: a convolution from `source` to `output`, and then an epilogue.

    In a dgrad, the epilogue applies the derivative of `function` and `dropout`, whose output in
    the forward pass was `activated`, or else whose input was `x * scale + bias`. So `x` belongs to
    the epilogue, not to the convolution: it is a preactivation, which an fprop writes and a dgrad
    reads, or the input of a batch norm. The fields from `pools` on come from a fused consumer, and
    only the implicit GEMMs take them.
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
    x: Tensor | None = None
    step: Tensor | None = None  # given if the kernel is to sum the output's moments
    pools: bool = False
    unpooled: Tensor | None = None  # written instead of `output`
    argmax: Tensor | None = None
    mask: Tensor | None = None
    mean: Tensor | None = None  # given if the kernel is to sum for the gradient of x's batch norm
    inverse_std: Tensor | None = None

    @classmethod
    def fprop(cls, op: Conv) -> "ConvProblem":
        last = op.consumer or op
        problem = cls(
            Geometry.of(op.x, op.y, op.window), multiply_flops(op),
            op.x, op.weights, last.y, op.addend, last.function, last.dropout, op.scale, op.bias,
            x=op.preactivation, step=last.statistics.step if last.statistics else None,
        )  # fmt: skip
        return problem._then_pool(op.consumer) if op.consumer else problem

    def _then_pool(self, pool: Pointwise) -> "ConvProblem":
        """An odd last row or column is in no window, so it is not even computed."""
        depth, *plane = self.geometry.axes
        even = (axis._replace(outputs=axis.outputs // 2 * 2) for axis in plane)
        geometry = replace(self.geometry, axes=(depth, *even))
        return replace(
            self, geometry=geometry, flops=self.flops // self.geometry.pixels * geometry.pixels,
            scale=self.scale or pool.scale, bias=self.bias or pool.shift,
            pools=True, argmax=pool.argmax,
        )  # fmt: skip

    @classmethod
    def dgrad(cls, op: ConvInputGradient) -> "ConvProblem":
        activation = (op.consumer or op).activation
        problem = cls(
            Geometry.of(op.dx, op.dy, op.window, dgrad=True), multiply_flops(op),
            op.dy, op.weights, op.dx, op.addend, activation.function, activation.dropout,
            activated=activation.y, x=op.preactivation,
        )  # fmt: skip
        if not op.consumer:
            return problem
        if op.consumer.step:
            return problem._then_sum_for(op.consumer)
        return replace(problem, unpooled=op.consumer.dx, argmax=op.consumer.argmax)

    def _then_sum_for(self, norm: PointwiseGradient) -> "ConvProblem":
        """The output becomes the gradient before the activation, and so any addend's too."""
        x, output = norm.pooled_x or norm.x, norm.d_addend or self.output
        problem = replace(self, output=output, x=x, mean=norm.mean, inverse_std=norm.inverse_std)
        if norm.mask:
            return replace(problem, activated=None, mask=norm.mask)
        if norm.addend or norm.d_addend or self.function == IDENTITY:
            return problem
        return replace(problem, activated=None, scale=norm.scale, bias=norm.shift)

    def staged_bytes(self, target: GpuTarget) -> int:
        """The size of an element in the epilogue's staging buffer.

        It is fp32, unless the epilogue only rounds. Then the rounding can be done first.
        """
        fused = self.scale or self.bias or self.addend or self.dropout or self.function != IDENTITY
        padded = self.output.channels % CHANNEL_MULTIPLE
        rounds_only = not (fused or padded or self.pools or self.unpooled)
        return target.itemsize(self.output) if rounds_only else 4

    @property
    def sums(self) -> bool:
        return bool(self.step or self.mean)

    def partial_sums(self, count: int) -> Tensor | None:
        """For `count` warps or blocks, whose columns may span several pixels; see `flattened`."""
        pixels = self.geometry.destination_channels // stored_shape(self.output)[-1]
        shape = count * pixels, 2, self.output.channels
        return Tensor("partial sums", shape, Real.FULL) if self.sums else None

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        """Those of epilogue.cuh and of the headers that it includes."""
        return {
            **self.geometry.defines(),
            **function_defines(self.function, self.dropout),
            "OUTPUT_TYPE": target.type_name(self.unpooled or self.output),
            "ADDEND_TYPE": target.type_name(self.addend),
            "ACTIVATED_TYPE": target.type_name(self.activated),
            "X_TYPE": target.type_name(self.x),
            "HAS_SCALE": self.scale is not None,
            "HAS_BIAS": self.bias is not None,
            "HAS_ADDEND": self.addend is not None,
            "HAS_ACTIVATED": self.activated is not None,
            "HAS_MASK": self.mask is not None,
            "HAS_X": self.geometry.dgrad and self.x is not None,
            "CAN_SAVE_X": not (self.geometry.dgrad or self.function.backward_from_output),
            "SUMS": self.sums,
            "POOLS": self.pools,
            "UNPOOLS": self.unpooled is not None,
            "ROUND_ONLY": self.staged_bytes(target) == 2,
            "PADDED": self.output.channels % CHANNEL_MULTIPLE > 0,
        }

    @property
    def epilogue(self) -> tuple[Argument, ...]:
        """The arguments for EPILOGUE_PARAMETERS."""
        targets = self.dropout.targets if self.dropout else None
        result, (_, *lengths) = self.unpooled or self.output, stored_shape(self.output)
        divisors = list(map(divisor, (math.prod(lengths), *lengths[1:])))
        image = np.array([(divisors, self.output.channels, result.shape[2:4])], IMAGE)
        return (
            result, image, self.scale, self.bias, self.addend, self.activated, self.mask, targets,
            self.argmax, self.x, self.mean, self.inverse_std,
        )  # fmt: skip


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
        return {"HAS_BIAS": self.op.d_bias is not None, "ACCUMULATE": self.op.accumulate}

    def workspace(self, splits: int) -> Tensor:
        """Holds a partial result for each split, which `reduce` then adds up."""
        shape = splits, self.rows, self.geometry.out_channels
        return Tensor("split-K workspace", shape, Real.FULL)

    def reduce(self, workspace: Tensor) -> Launch:
        splits, rows, columns = workspace.shape
        vectors = 32 if splits <= 8 else 16 if splits <= 32 else 4  # leaves each lane a few splits
        warps = ceil_div(rows * columns, 4 * vectors)
        sizes = splits, rows * columns, self.weight_rows * columns, vectors.bit_length() - 1
        return Launch(
            "conv/wgrad_reduce.cu",
            "wgrad_reduce",
            {"ACCUMULATE": self.op.accumulate, "THREADS": REDUCE_THREADS},
            (ceil_div(32 * warps, REDUCE_THREADS),),
            (REDUCE_THREADS,),
            (workspace, self.op.d_weights, self.op.d_bias, *map(np.int32, sizes)),
        )


def blocks_along_rows(
    tiles: int, channel_blocks: int, blocks_per_sm: int, target: GpuTarget
) -> int:
    """gridDim.y for one wave of persistent blocks, which get about equally many of the tiles."""
    wave = max(blocks_per_sm * target.multiprocessors // channel_blocks, 1)
    return ceil_div(tiles, ceil_div(tiles, wave))
