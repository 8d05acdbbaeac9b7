"""The description of a pass that every convolution kernel takes, whichever algorithm it uses."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.kernels.cuda.conv.epilogue import Epilogue, MaxPool
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.gemm.tiles import MAX_REDUCE_GROUPS, REDUCE_IN_FLIGHT, SplitK
from cudacnn.kernels.cuda.launch import Argument, Define, GpuTarget, Launch, stored_shape
from cudacnn.kernels.ops import Conv, ConvInputGradient, ConvWeightGradient, multiply_flops
from cudacnn.kernels.tensor import Real, Tensor, ceil_div

REDUCE_THREADS = 256


class ConvProblem(Struct, frozen=True):
    """An fprop or a dgrad: a convolution of `source`, and then an epilogue.

    The channels of a `second_source` follow the source's, and the geometry counts both.
    """

    geometry: Geometry
    flops: int
    source: Tensor
    weights: Tensor
    epilogue: Epilogue
    second_source: Tensor | None = None

    @classmethod
    def fprop(cls, op: Conv) -> "ConvProblem":
        whole, epilogue = Geometry.of(op.x, op.y, op.window), Epilogue.of_fprop(op)
        geometry = whole.then_pooled() if epilogue.has(MaxPool) else whole
        flops = multiply_flops(op) // whole.pixels * geometry.pixels
        if second := op.second_source:
            both, more = stored_shape(op.weights)[2], stored_shape(second)[-1]
            geometry = replace(geometry, in_channels=both, second_channels=more)
        return cls(geometry, flops, op.x, op.weights, epilogue, second)

    @classmethod
    def dgrad(cls, op: ConvInputGradient) -> "ConvProblem":
        geometry = Geometry.of(op.dx, op.dy, op.window, dgrad=True)
        second = op.through_statistics.x if op.through_statistics else None
        if second:
            assert op.window.taps == geometry.phases == 1 and op.dy.shape[:4] == second.shape[:4]
            both, more = stored_shape(op.weights)[-1], stored_shape(second)[-1]
            geometry = replace(geometry, out_channels=both, second_channels=more)
        return cls(geometry, multiply_flops(op), op.dy, op.weights, Epilogue.of_dgrad(op), second)

    def partial_sums(self, count: int) -> Tensor | None:
        """A buffer for the sums of `count` warps or blocks, if the epilogue takes any.

        A fully connected layer's columns span several pixels, and each pixel gets its own sums.
        """
        output = self.epilogue.output
        pixels = self.geometry.destination_channels // stored_shape(output)[-1]
        shape = count * pixels, 2, output.channels
        return Tensor("partial sums", shape, Real.FULL) if self.epilogue.sums else None

    def defines(self, target: GpuTarget) -> dict[str, Define]:
        """The defines of epilogue.cuh and of the headers that it includes."""
        return self.geometry.defines() | self.epilogue.defines(target)

    def arguments(self, partials: Tensor | None) -> tuple[Argument, ...]:
        """The shape, the epilogue, the step and the partial sums, which follow the operands."""
        return self.geometry.shape(), *self.epilogue.arguments, self.epilogue.step, partials


class Splitting(NamedTuple):
    """What a wgrad kernel needs to split K, and the launch that adds up the splits, if any."""

    defines: dict[str, Define]
    results: tuple[Tensor | None, Tensor | None]  # the kernel's `d_weights` and `d_bias`
    launches: list[Launch]


class WgradProblem(Struct, frozen=True):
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

    def split(self, split_k: SplitK, in_launch: bool = False) -> Splitting:
        """Sets up wgrad.cuh to split K.

        The kernel is compiled for several splits even if there is one, so that layers share it.
        `in_launch` says that a single split takes the kernel that adds them up itself.
        """
        op, splits = self.op, split_k.splits
        apart = not (split_k.reduces_in_launch or (in_launch and splits == 1))
        defines = self.defines() | SplitK(2, separate_reduce=apart).defines()
        if splits == 1 or not apart:
            return Splitting(defines, (op.d_weights, op.d_bias), [])
        workspace = self.workspace(splits)
        defines["ACCUMULATE"] = False
        return Splitting(defines, (workspace, op.d_bias), [self.reduce(workspace)])

    def reduce(self, workspace: Tensor) -> Launch:
        """The launch that adds up a workspace's splits, into the gradients."""
        splits, rows, columns = workspace.shape
        groups = min(1 << ((splits - 1) // REDUCE_IN_FLIGHT).bit_length(), MAX_REDUCE_GROUPS)
        vectors = REDUCE_THREADS // groups
        sizes = splits, rows * columns, self.weight_rows * columns
        defines = {"THREADS": REDUCE_THREADS, "IN_FLIGHT": REDUCE_IN_FLIGHT}
        return Launch(
            "conv/wgrad_reduce.cu",
            "wgrad_reduce",
            defines | {"ACCUMULATE": self.op.accumulate},
            (ceil_div(rows * columns, 4 * vectors),),
            (vectors, groups),
            (workspace, self.op.d_weights, self.op.d_bias, *map(np.int32, sizes)),
            reduces_wgrad=True,
        )


def blocks_along_rows(
    tiles: int, channel_blocks: int, blocks_per_sm: int, target: GpuTarget
) -> int:
    """gridDim.y for one wave of persistent blocks, which get about equally many of the tiles."""
    wave = max(blocks_per_sm * target.multiprocessors // channel_blocks, 1)
    return ceil_div(tiles, ceil_div(tiles, wave))
