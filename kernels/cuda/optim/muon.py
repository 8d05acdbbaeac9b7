"""Launches Muon's orthogonalisation: for all matrices, two launches and three per iteration."""

import functools
import itertools

import numpy as np

from cudacnn.kernels.cuda.common.packs import PACK
from cudacnn.kernels.cuda.gemm.tiles import TURING_STAGES, Tile
from cudacnn.kernels.cuda.launch import (
    Argument,
    Call,
    GpuTarget,
    Launch,
    arena_offsets,
    calls,
    matrix_shape,
)
from cudacnn.kernels.ops import NEWTON_SCHULZ, MuonMatrix, Orthogonalize
from cudacnn.kernels.tensor import Arena, Real, Tensor, ceil_div, constant

TILE = 64  # small, since even a whole network's Gram matrices hardly fill a GPU
ELEMENTWISE_THREADS = TILE**2 // PACK  # in a block of the two kernels that have no GEMM
STAGED_WIDTH = TILE + 8  # floats; the padding spreads the accumulators' rows over the banks

Buffers = tuple[Arena | Tensor, ...]


@calls.register
def _orthogonalize(op: Orthogonalize, target: GpuTarget) -> list[Call]:
    batches: dict[Buffers, list[MuonMatrix]] = {}
    for matrix in op.matrices:
        batches.setdefault(tuple(t.arena or t for t in _tensors(matrix)), []).append(matrix)
    return [call for batch in batches.items() for call in _batch(op, *batch, target)]


def _tensors(matrix: MuonMatrix) -> tuple[Tensor, ...]:
    return matrix.value, matrix.gradient, matrix.velocity


def _offset(tensor: Tensor) -> int:
    return arena_offsets(tensor.arena)[tensor.arena.parts.index(tensor)] if tensor.arena else 0


def _batch(
    op: Orthogonalize, buffers: Buffers, matrices: list[MuonMatrix], target: GpuTarget
) -> list[Call]:
    """The matrices' values share one arena, and so do their gradients and velocities."""
    records: list[tuple[int, ...]] = []
    x_tiles: list[tuple[int, ...]] = []
    square_tiles: list[tuple[int, ...]] = []
    flops = np.zeros(2, np.int64)  # of one GEMM that involves X, and of one that does not
    # The tallest go first, since their Gram tiles take longest.
    for index, matrix in enumerate(sorted(matrices, key=lambda m: -max(matrix_shape(m.value)))):
        width, height = sorted(ceil_div(side, TILE) * TILE for side in matrix_shape(matrix.value))
        records.append((  # muon.cu's Matrix
            *map(_offset, _tensors(matrix)),
            *matrix_shape(matrix.value), matrix.value.channels, matrix.group,
            len(x_tiles) * TILE**2, len(square_tiles) * TILE**2,
            height, width, len(x_tiles),
        ))  # fmt: skip
        x_tiles += itertools.product([index], range(0, height, TILE), range(0, width, TILE))
        square_tiles += itertools.product([index], range(0, width, TILE), range(0, width, TILE))
        short, long = sorted((matrix.value.size // matrix.value.channels, matrix.value.channels))
        flops += 2 * short**2 * long, 2 * short**3

    matrix_table, x_table, square_table = (
        constant("muon table", np.array(rows, np.int32))
        for rows in (records, x_tiles, square_tiles)
    )
    x, next_x = (Tensor("muon x", (len(x_tiles) * TILE**2,)) for _ in range(2))
    a, b = (Tensor("muon gram", (len(square_tiles) * TILE**2,)) for _ in range(2))
    squares = Tensor("muon squares", (len(x_tiles), 2), Real.FULL, ())
    values, gradients, velocities = buffers
    launch = functools.partial(_launch, target, matrix_table)
    x_flops, square_flops = flops.tolist()

    launches: list[Call] = [
        launch(
            "momentum", x_table, op.loss_scale, op.rates, values, gradients, velocities, squares
        ),
        launch("normalize", x_table, op.loss_scale, op.rates, squares, values, gradients, x),
    ]
    for remaining in reversed(range(op.iterations)):
        launches += [
            launch("gram", square_table, x, a, np.int32(False), flops=x_flops),
            launch("gram", square_table, a, b, np.int32(True), flops=square_flops),
            launch("step", x_table, x, b, next_x if remaining else None, gradients, flops=x_flops),
        ]
        x, next_x = next_x, x
    return launches


def _launch(
    target: GpuTarget,
    matrix_table: Tensor,
    name: str,
    tiles: Tensor,
    *arguments: Argument,
    flops: int = 0,
) -> Launch:
    k = 16 if target.tier == "plain" else 64
    tile = Tile(TILE, TILE, 2, 2, k, stages=TURING_STAGES if target.is_turing else 4)
    newton = {f"NEWTON_{letter}": value for letter, value in zip("ABC", NEWTON_SCHULZ, strict=True)}
    sizes = {"ELEMENTWISE_THREADS": ELEMENTWISE_THREADS, "STAGED_WIDTH": STAGED_WIDTH}
    return Launch(
        "optim/muon.cu",
        f"muon_{name}",
        tile.defines(target) | newton | sizes,
        tiles.shape[:1],
        (tile.threads if flops else ELEMENTWISE_THREADS,),
        (matrix_table, tiles, *arguments),
        max(tile.pipeline_bytes(target), 4 * TILE * STAGED_WIDTH) if flops else 0,
        flops,
    )
