"""Launches depthwise convolutions; see depthwise.cuh and toeplitz.cuh."""

from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.common.functions import function_defines
from cudacnn.kernels.cuda.common.packs import PACK
from cudacnn.kernels.cuda.conv.epilogue import Epilogue
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.grouped.strips import THREADS, StripTile, Tiling, destination_plane
from cudacnn.kernels.cuda.conv.problem import ConvProblem, WgradProblem
from cudacnn.kernels.cuda.gemm.tiles import REGISTERS_PER_SM, element_bytes, shared_bytes_per_block
from cudacnn.kernels.cuda.launch import Argument, Call, Defines, GpuTarget, Launch, calls
from cudacnn.kernels.cuda.norm.statistics import with_statistics
from cudacnn.kernels.tensor import Tensor, ceil_div

OTHER_REGISTERS = 40  # of a thread, besides those that `_fma_tile` counts
MAX_BLOCKS_PER_SM = 4
TRANSPOSED_ROW_BYTES = 4608  # of a block; see depthwise.cuh's Transposer
EXCHANGE_BYTES = 17408  # see fprop_dgrad_toeplitz.cu's Exchange
SUMS_BYTES = 8448  # of static shared memory, which partial_sums.cuh takes


def fprop_dgrad(
    problem: ConvProblem, target: GpuTarget, source_function: ops.Function | None = None
) -> tuple[Launch, Tensor | None]:
    geometry = problem.geometry
    tile = _tile("fprop_dgrad", geometry, problem.epilogue, target)
    tiling = Tiling.of(geometry, tile, target)
    moments = problem.partial_sums(tiling.grid[1])
    defines = problem.defines(target)
    if tile.kernel == "fprop_dgrad_depthwise":
        defines["ACTIVATES_SOURCE"] = bool(source_function)
    if source_function:
        defines |= function_defines(source_function, None)
    arguments = problem.source, problem.weights, *problem.arguments(moments)
    return _launch(geometry, tile, tiling, target, defines, arguments, problem.flops), moments


def wgrad(problem: WgradProblem, target: GpuTarget) -> list[Call]:
    op, geometry = problem.op, problem.geometry
    tile = _tile("wgrad", geometry, None, target)
    tiling = Tiling.of(geometry, tile, target)
    workspace = problem.workspace(tiling.grid[1])
    defines = {"HAS_BIAS": op.d_bias is not None}
    arguments = op.x, op.dy, geometry.shape(), workspace
    launch = _launch(geometry, tile, tiling, target, defines, arguments, ops.multiply_flops(op))
    return [launch, problem.reduce(workspace)]


@calls.register
def _activated(op: ops.ActivatedDepthwise, target: GpuTarget) -> list[Call]:
    problem = replace(ConvProblem.fprop(op.conv), source=op.activation.x)
    launch, moments = fprop_dgrad(problem, target, op.activation.function)
    return with_statistics(launch, moments, op.conv.statistics, target)


@calls.register
def _gradients(op: ops.DepthwiseGradients, target: GpuTarget) -> list[Call]:
    dgrad, problem = op.dgrad, WgradProblem.of(op.wgrad)
    geometry = replace(problem.geometry, dgrad=True)
    tile = _fma_tile("gradients", geometry, None, target)
    tiling = Tiling.of(geometry, tile, target)
    workspace = problem.workspace(tiling.grid[1])
    defines = function_defines(dgrad.activation.function, None)
    defines["ACTIVATES_X"] = bool(op.activation)
    x = op.activation.x if op.activation else op.wgrad.x
    arguments = x, dgrad.dy, dgrad.weights, geometry.shape(), dgrad.dx, workspace
    flops = 2 * ops.multiply_flops(dgrad)
    launch = _launch(geometry, tile, tiling, target, defines, arguments, flops)
    return [launch, problem.reduce(workspace)]


def _launch(
    geometry: Geometry,
    tile: StripTile,
    tiling: Tiling,
    target: GpuTarget,
    defines: Defines,
    arguments: tuple[Argument, ...],
    flops: int,
) -> Launch:
    return Launch(
        f"conv/grouped/{tile.kernel}.cu",
        tile.kernel,
        {**defines, **tile.defines(geometry, target)},
        tiling.grid,
        (THREADS,),
        (*arguments, tiling.argument()),
        tile.shared_bytes,
        flops,
        tiling.choices(),
    )


def _tile(name: str, geometry: Geometry, epilogue: Epilogue | None, target: GpuTarget) -> StripTile:
    """Chooses between tensor cores and FMAs. `name` is the pass, as in the kernels' names.

    Only data-centre cards have the shared memory for the Toeplitz kernels. On the others, and on
    any card up to 5 x 5, FMAs nearly keep up with memory anyway.
    """
    plane = geometry.axes[1:]
    fits = all(axis.size in (6, 7) and axis.stride == 1 and axis.padding < 6 for axis in plane)
    if fits and target.tier != "plain" and target.shared_bytes > 128 << 10:
        return _toeplitz_tile(name, epilogue, target)
    return _fma_tile(name, geometry, epilogue, target)


def _toeplitz_tile(name: str, epilogue: Epilogue | None, target: GpuTarget) -> StripTile:
    height, width, stages, blocks = 4, 8, 3, 2
    copies = height * (2 if epilogue else 3)  # a thread's, each step
    shared = stages * _copy_bytes(copies, target) + (EXCHANGE_BYTES if epilogue else 0)
    return StripTile(
        f"{name}_toeplitz", height, width, stages, shared, blocks, band_multiple=height
    )


def _fma_tile(
    name: str, geometry: Geometry, epilogue: Epilogue | None, target: GpuTarget
) -> StripTile:
    """The tile of a kernel on the FMA pipes.

    With no epilogue, it is for wgrad or, given dgrad's geometry, for both gradients at once.
    """
    _, rows, columns = geometry.axes
    _, image_width = destination_plane(geometry)
    # The maps of 224-pixel images are multiples of 7 wide, and most others of 8.
    fits_seven = image_width % 7 == 0 and not (geometry.dgrad and columns.stride > 1)
    width = 4 if image_width <= 4 else 7 if fits_seven else 8
    if geometry.dgrad:
        height, finished_rows, source_rows = max(rows.size, rows.stride), rows.stride, 1
        source_columns = ceil_div(width + columns.span, columns.stride)
    else:
        height, finished_rows, source_rows = ceil_div(rows.size, rows.stride), 1, rows.stride
        source_columns = (width - 1) * columns.stride + columns.size

    copies = source_rows * ceil_div(source_columns, 8) + (0 if epilogue else finished_rows)
    stage_bytes = _copy_bytes(copies, target)
    stages = 1 if target.is_turing else _stages(geometry, stage_bytes)
    shared, static = stages * stage_bytes, 0
    registers = OTHER_REGISTERS + geometry.taps
    registers += stage_bytes // (4 * THREADS) if target.is_turing else 0
    if epilogue or geometry.dgrad:
        shared += finished_rows * TRANSPOSED_ROW_BYTES
    if epilogue or not geometry.dgrad:
        registers += height * width + source_rows * source_columns
    else:
        window = ceil_div(rows.size, rows.stride) * source_columns
        registers += geometry.taps + window + 2 * finished_rows * width
    if epilogue:
        vectors = sum(bool(epilogue.tensor(name)) for name in ("scale", "bias")) + 2 * epilogue.sums
        loads = sum(bool(epilogue.tensor(n)) for n in ("addend", "activated", "preactivation"))
        registers += PACK * vectors + loads * finished_rows * 2 * element_bytes(target)
        static = SUMS_BYTES * epilogue.sums
    else:  # in the end, the same memory holds each thread's gradients
        shared = max(shared, (geometry.taps + 1) * THREADS * 4)

    blocks = min(REGISTERS_PER_SM // (THREADS * registers), MAX_BLOCKS_PER_SM)
    while blocks > 1 and shared + static > shared_bytes_per_block(target, blocks):
        blocks -= 1
    return StripTile(f"{name}_depthwise", height, width, stages, shared, blocks)


def _stages(geometry: Geometry, stage_bytes: int) -> int:
    """The ring's depth, as timed on an H100. More than the latency needs would slow a layer."""
    if stage_bytes > 6 << 10 or any(axis.stride > 1 for axis in geometry.axes):
        return 2
    return 3 if stage_bytes > 4 << 10 and geometry.taps <= 9 else 4


def _copy_bytes(copies: int, target: GpuTarget) -> int:
    """What a block's threads copy, if each copies that many packs."""
    return copies * THREADS * PACK * element_bytes(target)
