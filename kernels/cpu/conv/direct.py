"""Convolution of few channels, with no padding along the width, as in a first layer.

Copying such short patches would take nearly as long as multiplying them. Each row of the filter
meets consecutive elements of x, so a tile reads them there.
"""

from cudacnn.kernels.cpu.conv import gemm
from cudacnn.kernels.cpu.conv.patches import Patches
from cudacnn.kernels.cpu.conv.problem import Correlation
from cudacnn.kernels.cpu.epilogue import Destination, Epilogue
from cudacnn.kernels.cpu.jit.control import loop, when
from cudacnn.kernels.cpu.jit.kernel import kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer, cache_line
from cudacnn.kernels.cpu.jit.values import Value, lanes, minimum
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step

LONGEST_RUN = 24  # the elements that a row of the filter meets
LEAST_WIDTH = 4 * gemm.ROWS  # a line's last tile overlaps the one before


def suits(problem: Correlation) -> bool:
    x, (length, stride, offsets, *_) = problem.x, problem.axes[2]
    taps = len(offsets)
    is_unpadded = offsets == tuple(range(taps)) and (length - 1) * stride + taps <= x.shape[3]
    is_plain = problem.groups == 1 and not (problem.transposed or problem.is_pointwise)
    return is_unpadded and is_plain and taps * x.channels <= LONGEST_RUN and length >= LEAST_WIDTH


def correlate(problem: Correlation, epilogue: Epilogue, context: Context) -> list[Step]:
    (length, stride, offsets, *_), channels = problem.axes[2], problem.x.channels
    columns, taps = problem.y.channels, len(offsets)
    height, width = gemm.tile_shape(problem.rows, columns, context.target)
    packed, packing = problem.filters.pack(width)
    lines = Chunks.of_rows(problem.rows // length, length * columns)
    launch = _correlate(
        lines.tasks, Patches.of(problem), problem.taps.size, taps, packed, epilogue, columns, lines,
        step=stride * channels, height=height, width=width,
    )  # fmt: skip
    return [*problem.packing(packed, [packing], context), launch]


@kernel
def _correlate(
    task: Value,
    patches: Patches,
    taps: Value,
    row_taps: Value,
    packed: Pointer,
    epilogue: Epilogue,
    columns: Value,
    lines: Chunks,
    *,
    step: int,
    height: int,
    width: int,
) -> None:
    assert patches.offsets
    grid, strides, length = patches.grid, patches.strides, patches.results.width
    channels, vectors = patches.channels, range(0, width, lanes())
    for number in lines.items(task):
        image, z, y = patches.results.locate(number)
        for start in loop(0, length, height):
            left = minimum(start, length - height)
            for column in loop(0, columns, width):
                tile = gemm.Tile(height, width)
                for tap in loop(0, taps, row_taps):
                    dz, dy = (patches.offsets[3 * tap + axis] for axis in range(2))
                    line = z * strides[0] + dz, y * strides[1] + dy
                    with when(grid.has_line(*line)):
                        a = patches.x + (grid.pixel(image, *line, 0) * channels + left * step)
                        b = packed + (column * taps + tap * width) * channels
                        for j in range(0, height * step, cache_line()):
                            a.prefetch(strides[1] * grid.width * channels + j)  # for the next line
                        rows = [a + i * step for i in range(height)]
                        tile.add_product(rows, 1, b, row_taps * channels)
                first = (number * length + left) * columns + column
                places = [
                    Destination(first + i * columns + j, column + j, columns - column - j)
                    for i in range(height)
                    for j in vectors
                ]
                for place in places[:: cache_line() // lanes()]:
                    epilogue.prefetch(place.offset + 2 * height * columns)
                epilogue.store_all(tile.values(), places)
