"""Launches Muon's orthogonalisation: two launches, then three an iteration, for all matrices."""

import functools
import itertools

import numpy as np

from cudacnn.kernels.cuda.gemm.tiles import Tile
from cudacnn.kernels.cuda.launch import (
    Argument,
    Call,
    GpuTarget,
    Launch,
    arena_offsets,
    calls,
    ceil_div,
    stored_shape,
    stored_size,
)
from cudacnn.kernels.ops import NEWTON_SCHULZ, MuonMatrix, Orthogonalize
from cudacnn.kernels.tensor import Arena, Real, Tensor, constant

SIDE = 64  # small, as the Gram matrices of a whole network hardly fill a GPU
SWEEPERS = 512  # threads of a block that only passes over memory

Homes = tuple[Arena | Tensor, ...]


@calls.register
def _orthogonalize(op: Orthogonalize, target: GpuTarget) -> list[Call]:
    batches: dict[Homes, list[MuonMatrix]] = {}
    for matrix in op.matrices:
        batches.setdefault(tuple(t.arena or t for t in _tensors(matrix)), []).append(matrix)
    return [call for batch in batches.items() for call in _batch(op, *batch, target)]


def _tensors(matrix: MuonMatrix) -> tuple[Tensor, ...]:
    return matrix.value, matrix.gradient, matrix.velocity


def _offset(tensor: Tensor) -> int:
    return arena_offsets(tensor.arena)[tensor.arena.parts.index(tensor)] if tensor.arena else 0


def _batch(
    op: Orthogonalize, homes: Homes, matrices: list[MuonMatrix], target: GpuTarget
) -> list[Call]:
    """The matrices' values share one arena, and so do their gradients and velocities."""
    records: list[tuple[int, ...]] = []
    tall_jobs: list[tuple[int, ...]] = []
    square_jobs: list[tuple[int, ...]] = []
    flops = np.zeros(2, np.int64)  # of a product with X, and of one without
    # The tallest first: their Gram tiles take longest.
    for index, matrix in enumerate(sorted(matrices, key=lambda m: -max(_sides(m.value)))):
        width, height = sorted(ceil_div(side, SIDE) * SIDE for side in _sides(matrix.value))
        records.append((
            *map(_offset, _tensors(matrix)), *_sides(matrix.value), matrix.value.channels,
            matrix.group, matrix.renormalize, len(tall_jobs) * SIDE**2, len(square_jobs) * SIDE**2,
            height, width, len(tall_jobs),
        ))  # fmt: skip
        tall_jobs += itertools.product([index], range(0, height, SIDE), range(0, width, SIDE))
        square_jobs += itertools.product([index], range(0, width, SIDE), range(0, width, SIDE))
        short, long = sorted((matrix.value.size // matrix.value.channels, matrix.value.channels))
        flops += 2 * short**2 * long, 2 * short**3

    table, tall, square = (
        constant("muon table", np.array(rows, np.int32))
        for rows in (records, tall_jobs, square_jobs)
    )
    x, spare = (Tensor("muon x", (len(tall_jobs) * SIDE**2,)) for _ in range(2))
    a, b = (Tensor("muon gram", (len(square_jobs) * SIDE**2,)) for _ in range(2))
    squares = Tensor("muon squares", (len(tall_jobs), 2), Real.FULL, ())
    values, gradients, velocities = homes
    launch = functools.partial(_launch, target, table)
    tall_flops, square_flops = flops.tolist()

    launches: list[Call] = [
        launch("momentum", tall, op.rates, values, gradients, velocities, squares),
        launch("normalize", tall, squares, values, gradients, x),
    ]
    for left in reversed(range(op.iterations)):
        launches += [
            launch("gram", square, x, a, flops=tall_flops),
            launch("polynomial", square, a, b, flops=square_flops),
            launch("step", tall, x, b, spare if left else None, gradients, flops=tall_flops),
        ]
        x, spare = spare, x
    return launches


def _sides(value: Tensor) -> tuple[int, int]:
    columns = stored_shape(value)[-1]
    return stored_size(value) // columns, columns


def _launch(
    target: GpuTarget, table: Tensor, name: str, jobs: Tensor, *arguments: Argument, flops: int = 0
) -> Launch:
    tile = Tile(SIDE, SIDE, 2, 2, 16 if target.tier == "plain" else 64, stages=4)
    newton = {f"NEWTON_{letter}": value for letter, value in zip("ABC", NEWTON_SCHULZ, strict=True)}
    return Launch(
        "optim/muon.cu",
        f"muon_{name}",
        tile.defines(target) | newton | {"SWEEPERS": SWEEPERS},
        jobs.shape[:1],
        (tile.threads if flops else SWEEPERS,),
        (table, jobs, *arguments),
        tile.ring_bytes(target) if flops else 0,
        flops,
    )
