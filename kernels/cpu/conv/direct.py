"""Convolution of few channels with a window one pixel wide, as a first layer's is once unfolded.

Copying such short patches would take nearly as long as multiplying them. Each tap's part of the
im2col matrix is a line of x as it stands, so a tile reads it there.
"""

import itertools

from cudacnn.kernels.cpu.conv import gemm, im2col
from cudacnn.kernels.cpu.conv.patches import Patches
from cudacnn.kernels.cpu.conv.problem import Correlation
from cudacnn.kernels.cpu.epilogue import Destination, Epilogue
from cudacnn.kernels.cpu.jit.control import loop, when
from cudacnn.kernels.cpu.jit.kernel import kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer, cache_line
from cudacnn.kernels.cpu.jit.simd import splat
from cudacnn.kernels.cpu.jit.values import Value, Variable, lanes, minimum
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step

MOST_CHANNELS = 24
LEAST_WIDTH = 4 * gemm.ROWS  # a line's last tile overlaps the one before

weight_gradient = im2col.weight_gradient


def suits(problem: Correlation) -> bool:
    x, along_width = problem.x, problem.axes[2]
    is_column = along_width.offsets == (0,) and along_width.length == x.shape[3] >= LEAST_WIDTH
    is_plain = problem.groups == along_width.stride == 1 and not problem.transposed
    return is_column and is_plain and x.channels <= MOST_CHANNELS and not problem.is_pointwise


def correlate(problem: Correlation, epilogue: Epilogue, context: Context) -> list[Step]:
    length, columns = problem.axes[2].length, problem.y.channels
    height, width = gemm.tile_shape(problem.rows, columns, context.target)
    packed, packing = problem.filters.pack(width)
    lines = Chunks.of_rows(problem.rows // length, length * columns)
    arguments = Patches.of(problem), problem.taps.size, packed, epilogue, columns, lines
    shape = {"channels": problem.x.channels, "height": height, "width": width}
    return [
        *problem.packing(packed, [packing], context),
        _correlate(lines.tasks, *arguments, **shape),
    ]


@kernel
def _correlate(
    task: Value,
    patches: Patches,
    taps: Value,
    packed: Pointer,
    epilogue: Epilogue,
    columns: Value,
    lines: Chunks,
    *,
    channels: int,
    height: int,
    width: int,
) -> None:
    assert patches.offsets
    grid, strides, length = patches.grid, patches.strides, patches.results.width
    vectors = range(0, width, lanes())
    for number in lines.items(task):
        image, z, y = patches.results.locate(number)
        for start in loop(0, length, height):
            left = minimum(start, length - height)
            for column in loop(0, columns, width):
                tile = [[Variable(splat(0)) for _ in vectors] for _ in range(height)]
                for tap in loop(taps):
                    dz, dy = (patches.offsets[3 * tap + axis] for axis in range(2))
                    line = z * strides[0] + dz, y * strides[1] + dy
                    with when(grid.has_line(*line)):
                        a = patches.x + grid.pixel(image, *line, left) * channels
                        b = packed + (column * taps + tap * width) * channels
                        for j in range(0, height * channels, cache_line()):
                            a.prefetch(strides[1] * length * channels + j)  # for the next line
                        for k in loop(channels):
                            b_row = [b.load(k * width + j) for j in vectors]
                            for i, accumulators in enumerate(tile):
                                element = a[k + i * channels].broadcast()
                                for accumulator, vector in zip(accumulators, b_row, strict=True):
                                    accumulator += element * vector
                first = (number * length + left) * columns + column
                places = [
                    Destination(first + i * columns + j, column + j, columns - column - j)
                    for i in range(height)
                    for j in vectors
                ]
                for place in places[:: cache_line() // lanes()]:
                    epilogue.prefetch(place.offset + 2 * height * columns)
                epilogue.store_all([each.value for each in itertools.chain(*tile)], places)
