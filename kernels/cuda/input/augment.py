"""Launches the kernels that gather and augment a batch."""

import math

import numpy as np

from cudacnn.kernels.backend import TooLarge
from cudacnn.kernels.cuda.common.packs import element_types
from cudacnn.kernels.cuda.launch import Call, Defines, GpuTarget, Launch, calls
from cudacnn.kernels.ops import ELASTIC_RADIUS, ELASTIC_SIGMA, NOISE_SALT, Augment, Unfold
from cudacnn.kernels.records import EDITED_VIEW
from cudacnn.kernels.tensor import Tensor, ceil_div, constant

IMAGE_TYPES = {"uint8": "u8", "uint16": "u16", "float32": "float"}
LEVELS = 256
SHARED_BYTES = 48 << 10  # so that several blocks fit on an SM

# Tiles are as wide as the image, unless there is elastic distortion. Each tile blurs a halo around
# its own part of the field, so those tiles are square and have more threads.
WIDE_PIXELS, WIDE_THREADS = 1024, 256
SQUARE_SIDE, SQUARE_THREADS = 32, 512


@calls.register
def _augment(op: Augment, target: GpuTarget) -> list[Call]:
    count, depth, height, columns, _ = op.y.shape
    *stored, channels = op.images.shape[1:]
    unfold = op.unfold or Unfold(columns, taps=1, stride=1, padding=0)
    tile_rows, tile_columns = _tile(op, unfold)
    threads = SQUARE_THREADS if op.elastic else WIDE_THREADS
    pixel: Defines = {
        "IMAGE_TYPE": IMAGE_TYPES[target.storage(op.images).name],
        "FULL_SCALE": float(op.full_scale),
        "CHANNELS": channels,
    }
    defines: Defines = {
        **pixel,
        **element_types(target, y=op.y),
        **dict(zip(("STORED_DEPTH", "STORED_HEIGHT", "STORED_WIDTH"), stored, strict=True)),
        "DEPTH": depth,
        "HEIGHT": height,
        "WIDTH": unfold.width,
        "COLUMNS": columns,
        "TAPS": unfold.taps,
        "STRIDE": unfold.stride,
        "PADDING": unfold.padding,
        "TILE_ROWS": tile_rows,
        "TILE_COLUMNS": tile_columns,
        "THREADS": threads,
        "VIEW_TYPE": "EditedView" if op.views.dtype == EDITED_VIEW else "View",
        "VIEWS": op.views.shape[1],
        "FILL": op.fill,
        "ELASTIC": int(bool(op.elastic)),
        "RADIUS": ELASTIC_RADIUS,
        "NOISY": int(bool(op.noise)),
        "NOISE_SALT": NOISE_SALT,
        "RETOUCH": int(op.retouch),
        "RECOLOUR": int(op.recolour),
    }

    launches: list[Call] = []
    curves = None
    if op.retouch:
        grid = (op.views.size, channels)
        curves = Tensor("augment.curves", (*grid, LEVELS), np.dtype(np.uint8))
        sizes, tensors = {**pixel, "PIXELS": math.prod(stored)}, (op.images, op.views, curves)
        launches.append(
            Launch("input/tone_curves.cu", "tone_curves", sizes, grid, (LEVELS,), tensors)
        )

    distances = np.arange(-ELASTIC_RADIUS, ELASTIC_RADIUS + 1)
    gaussian = np.exp(-0.5 * (distances / ELASTIC_SIGMA) ** 2)
    normalisation = np.empty((channels, 2))
    normalisation[:, 0], normalisation[:, 1] = op.mean, 1 / np.array(op.std)
    tables = (
        constant("augment.gaussian", gaussian / gaussian.sum()),
        constant("augment.normalisation", normalisation),
    )
    amounts = (np.float32(op.elastic), np.float32(op.noise))
    arguments = (op.images, op.views, op.targets, curves, *tables, op.y, *amounts)
    tiles = count * depth * ceil_div(height, tile_rows) * ceil_div(columns, tile_columns)
    shared = _shared_bytes(op, unfold, tile_rows, tile_columns)
    main = Launch("input/augment.cu", "augment", defines, (tiles,), (threads,), arguments, shared)
    return [*launches, main]


def _tile(op: Augment, unfold: Unfold) -> tuple[int, int]:
    _, _, height, width, _ = op.y.shape
    columns = _even_piece(width, (SQUARE_SIDE if op.elastic else WIDE_PIXELS) // unfold.stride)
    rows = _even_piece(
        height, SQUARE_SIDE if op.elastic else WIDE_PIXELS // (columns * unfold.stride)
    )
    while _shared_bytes(op, unfold, rows, columns) > SHARED_BYTES:
        if rows == columns == 1:
            raise TooLarge(f"images of {op.images.channels} channels are too deep for the GPU")
        if rows > columns:
            rows = ceil_div(rows, 2)
        else:
            columns = ceil_div(columns, 2)
    return rows, columns


def _even_piece(size: int, limit: int) -> int:
    """The length of the fewest equal pieces that are at most `limit` long."""
    return ceil_div(size, ceil_div(size, max(limit, 1)))


def _shared_bytes(op: Augment, unfold: Unfold, rows: int, columns: int) -> int:
    width, halo = (columns - 1) * unfold.stride + unfold.taps, 2 * ELASTIC_RADIUS
    field_rows = 2 * op.views.shape[1] * (rows + halo) if op.elastic else 0
    staged = rows * width * op.images.channels
    return 4 * (field_rows * width + max(field_rows * (width + halo), staged))
