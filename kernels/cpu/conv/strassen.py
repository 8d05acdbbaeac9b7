"""Large 1x1 convolutions by one level of Strassen's algorithm: 7 products of halves, in place of 8.

The halves of the rows are an image's even and odd pixels, so images never mix. The weights' sums
are formed as they are packed, and the inputs' by the task that multiplies them, in its own cache.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudacnn.kernels.cpu.conv import gemm, inner_product
from cudacnn.kernels.cpu.conv.gemm import PACK_ROWS, Matrix, Prefetch
from cudacnn.kernels.cpu.conv.problem import Correlation
from cudacnn.kernels.cpu.conv.tiling import Tiling
from cudacnn.kernels.cpu.epilogue import Destination, Epilogue
from cudacnn.kernels.cpu.jit.control import loop, vectors, when
from cudacnn.kernels.cpu.jit.kernel import INDEX, Scratch, kernel, previous_task
from cudacnn.kernels.cpu.jit.pointers import Pointer, cache_line
from cudacnn.kernels.cpu.jit.values import Int, Value, lanes, minimum, real
from cudacnn.kernels.cpu.lowering import Chunks, Context, Step, unravel, workspace
from cudacnn.kernels.ops import Window
from cudacnn.kernels.tensor import ceil_div

# For each product, the signs of the quadrants 11, 12, 21 and 22 of a and of b in its operands, and
# its own sign in each quadrant of c.
A, B, C = zip(
    ((1, 0, 0, 1), (1, 0, 0, 1), (1, 0, 0, 1)),
    ((0, 0, 1, 1), (1, 0, 0, 0), (0, 0, 1, -1)),
    ((1, 0, 0, 0), (0, 1, 0, -1), (0, 1, 0, 1)),
    ((0, 0, 0, 1), (-1, 0, 1, 0), (1, 0, 1, 0)),
    ((1, 1, 0, 0), (0, 0, 0, 1), (-1, 1, 0, 0)),
    ((-1, 0, 1, 0), (1, 1, 0, 0), (0, 0, 0, 1)),
    ((0, 1, 0, -1), (0, 0, 1, 1), (1, 0, 0, 0)),
    strict=True,
)
PRODUCTS = len(C)

BLOCK_PAIRS = 48
WIDEST_VECTOR_BYTES = 32  # AVX-512 multiplies so quickly that the sums cost what they save
# What the sums cost for each input, output and weight, in multiplications. Weights that are packed
# once cost only their reading.
INPUT_COST, OUTPUT_COST, WEIGHT_COST, PACKED_WEIGHT_COST = 9, 15, 24, 5
BALANCED_COST = 1.3  # times as much where the products are quicker, and the sums must be balanced


class Pairs(NamedTuple):
    """Of neighbouring pixels. The last of an odd number is paired with itself."""

    per_image: Int
    pixels: Int  # of an image

    def __call__(self, pair: Value) -> tuple[Value, Value]:
        origin, first = pair // self.per_image * self.pixels, pair % self.per_image * 2
        return origin + first, origin + minimum(first + 1, self.pixels - 1)


def pays(problem: Correlation, context: Context) -> bool:
    target, (inputs, outputs) = context.target, problem.filters.shape
    is_matrix = problem.is_pointwise and problem.groups == 1 and problem.window == Window()
    if not is_matrix or inputs % 2 or outputs % 2 or target.vector_bytes > WIDEST_VECTOR_BYTES:
        return False
    pixels, images = problem.rows // problem.x.shape[0], problem.images_to_plan_for(context)
    rows, pairs = images * pixels, images * ceil_div(pixels, 2)
    weight_cost = PACKED_WEIGHT_COST if problem.packs_once(context) else WEIGHT_COST
    tiling = Tiling.of(pairs, pairs, inputs // 2, outputs // 2, target)
    whole = Tiling.of(rows, rows, inputs, outputs, target, problem.transposed)
    if whole.balanced and whole.balanced is not tiling.balanced:
        return False  # the quicker product alone gains more
    products = PRODUCTS * pairs * inputs // 2 * ceil_div(outputs // 2, tiling.width) * tiling.width
    sums = rows * (INPUT_COST * inputs + OUTPUT_COST * outputs) + weight_cost * inputs * outputs
    return products + sums * (BALANCED_COST if tiling.balanced else 1) < rows * inputs * outputs


def correlate(problem: Correlation, epilogue: Epilogue, context: Context) -> list[Step]:
    pixels, target = problem.rows // problem.x.shape[0], context.target
    pairs = Pairs(per_image := ceil_div(pixels, 2), pixels)
    rows, planned = problem.x.shape[0] * per_image, problem.images_to_plan_for(context) * per_image
    k_size, columns = (count // 2 for count in problem.filters.shape)
    height, width, _ = tiling = Tiling.of(rows, planned, k_size, columns, target)
    blocks, panels = gemm.row_blocks(rows, BLOCK_PAIRS, height), Chunks(columns, width)

    packed = workspace(panels.tasks * PRODUCTS * tiling.packed_rows(k_size) * width)
    tensors = problem.weights, _terms(k_size, columns, problem.transposed), packed
    parts, transposed = Chunks(k_size, PACK_ROWS), problem.transposed
    packing = [_pack(PRODUCTS * parts.tasks, *tensors, parts, columns, transposed, tiling=tiling)]
    if tiling.balanced:
        packing.append(inner_product.balancing(packed, k_size))

    stride = k_size + target.lanes if tiling.balanced else gemm.row_stride(k_size, target)
    sums, products = (Scratch(PRODUCTS * blocks.size * n) for n in (stride, width))
    scratches = sums, stride, products, Scratch(2 * blocks.size, INDEX)
    arguments = problem.x, packed, epilogue, pairs, k_size, blocks, panels, *scratches
    return [
        *problem.packing(packed, packing, context),
        _correlate(blocks.tasks * panels.tasks, *arguments, tiling=tiling),
    ]


def _terms(k_size: int, columns: int, transposed: bool) -> np.ndarray:
    """For each sum of weights, the offset and the sign of its two quadrants. A sign may be 0."""
    down, right = (k_size, 2 * k_size * columns) if transposed else (2 * k_size * columns, columns)
    offsets, terms = (0, right, down, down + right), []
    for signs in B:
        used = [(offset, sign) for offset, sign in zip(offsets, signs, strict=True) if sign]
        terms.append([*used, (used[0][0], 0)][:2])
    return np.array(terms, INDEX)


@kernel
def _pack(
    task: Value,
    weights: Pointer,
    terms: Pointer,
    packed: Pointer,
    parts: Chunks,
    columns: Value,
    transposed: bool,
    *,
    tiling: Tiling,
) -> None:
    product, part = unravel(task, parts)
    first, first_sign, second, second_sign = (terms[4 * product + i] for i in range(4))

    def load(at: Value) -> Value:
        signs = first_sign.to(real()), second_sign.to(real())
        return weights.load(first + at) * signs[0] + weights.load(second + at) * signs[1]

    k_size, rows, width = parts.total, tiling.packed_rows(parts.total), tiling.width
    panels = gemm.Panels(packed + product * rows * width, PRODUCTS * rows, width)
    panels.fill(
        load, 2 * (k_size if transposed else columns), parts.bounds(part), columns, transposed
    )


def _combined(signs: Sequence[int], terms: Sequence[Value]) -> Value:
    added, subtracted = ([t for s, t in zip(signs, terms, strict=True) if s == n] for n in (1, -1))
    return functools.reduce(operator.sub, subtracted, functools.reduce(operator.add, added))


@kernel
def _correlate(
    task: Value,
    x: Pointer,
    packed: Pointer,
    epilogue: Epilogue,
    pairs: Pairs,
    k_size: Value,
    blocks: Chunks,
    panels: Chunks,
    sums: Pointer,
    stride: Value,
    products: Pointer,
    pixels: Pointer,
    *,
    tiling: Tiling,
) -> None:
    height, width, balanced = tiling
    block, panel = unravel(task, panels)
    first, last = blocks.bounds(block)
    rows, columns = last - first, panels.total
    with when(previous_task() // panels.tasks != block):
        row_step, k_step = (lanes(), height) if balanced else (stride, 1)
        for top in loop(0, rows, height):
            for row in loop(top, minimum(top + height, rows)):
                pixels[2 * row], pixels[2 * row + 1] = pair = pairs(first + row)
                starts = [x + (2 * pixel + i) * k_size for pixel in pair for i in range(2)]
                for k in vectors(k_size):
                    quadrants = [start.load(k) for start in starts]
                    for p, signs in enumerate(A):
                        at = (p * blocks.size + top) * stride + (row - top) * row_step + k * k_step
                        sums.store(at, _combined(signs, quadrants))
            if balanced:
                for number in loop(PRODUCTS):
                    inner_product.balance_rows(sums + (number * blocks.size + top) * stride, k_size)

    def destinations(row: Value, quadrant: Int, step: int) -> list[Destination]:
        """The destination of every `step`th column of the panel, in one quadrant's row."""
        start, left = pixels[2 * row + quadrant // 2] * 2 * columns, quadrant % 2 * columns
        own = [panel * width + j for j in range(0, width, step)]
        return [Destination(start + left + j, left + j, columns - j) for j in own]

    # The block's tiles share out the prefetching of the next block's pixels.
    following, tiles = x + pairs(last)[0] * 2 * k_size, (rows + height - 1) // height
    share = 4 * height // (PRODUCTS * panels.tasks) + 1
    panel_size = tiling.packed_rows(k_size) * width
    for product in loop(PRODUCTS):
        number, top = panel * PRODUCTS + product, product * blocks.size
        a, b = Matrix(sums + top * stride, stride, 1), packed + number * panel_size
        matmul = tiling.gemm(a, b, products + top * width, rows, k_size)
        for row in matmul.tiles():
            next_x = Prefetch(following + (number * tiles + row // height) * k_size * share, share)
            next_a = [] if balanced else [matmul.next_a(row)]  # balanced tiles are read in order
            matmul.multiply_tile(row, matmul.next_b(row), *next_a, next_x)
        for row in loop(product, rows, PRODUCTS):
            for i in range(4):
                for place in destinations(row, i, cache_line()):
                    epilogue.prefetch(place.offset)
    for row in loop(rows):  # the four quadrants replace the first four products
        for j in range(0, width, lanes()):
            starts = [products + (p * blocks.size + row) * width + j for p in range(PRODUCTS)]
            terms = [start.load() for start in starts]
            for start, signs in zip(starts, zip(*C, strict=True), strict=False):
                start.store(0, _combined(signs, terms))
    for pixel in loop(2):  # the two quadrants of a pixel are stored together
        for row in loop(rows):
            halves = 2 * pixel, 2 * pixel + 1
            starts = [products + (each * blocks.size + row) * width for each in halves]
            results = [start.load(j) for start in starts for j in range(0, width, lanes())]
            places = [place for each in halves for place in destinations(row, each, lanes())]
            epilogue.store_all(results, places)
