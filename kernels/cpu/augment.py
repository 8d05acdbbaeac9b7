"""Makes a batch from stored images, as `ops.Augment` describes."""

import numpy as np

from cudacnn.kernels import random, records
from cudacnn.kernels.cpu import windows
from cudacnn.kernels.cpu.memory import Memory, run
from cudacnn.kernels.ops import ELASTIC_RADIUS, ELASTIC_SIGMA, NOISE_SALT, Augment, Unfold, Window

PIXELS_A_RUN = 1 << 15


@run.register
def _augment(op: Augment, memory: Memory) -> None:
    images, views, keys = memory[op.images], memory[op.views], memory[op.targets]["key"]
    count, depth, height, width, _ = op.y.shape
    grid = (depth, height, op.unfold.width if op.unfold else width)
    batch = np.empty((count, *grid, images.shape[4]), memory.real)
    for chosen in windows.image_runs(count, PIXELS_A_RUN // (depth * height * grid[2])):
        first, *others = views[chosen].T
        pixels = _render(op, images, first, grid, memory.real)
        for image, (top, bottom, left, right) in zip(pixels, first["box"], strict=True):
            image[:, top:bottom, left:right] = 0
        for second in others:
            partners = _render(op, images, second, grid, memory.real)
            for image, partner, view in zip(pixels, partners, second, strict=True):
                box = np.s_[:, view["box"][0] : view["box"][1], view["box"][2] : view["box"][3]]
                image[box] += view["share"] * (partner[box] - image[box])
        if op.noise:
            draws = random.uniform(keys[chosen, None], NOISE_SALT, np.arange(pixels[0].size))
            pixels += op.noise * (2 * draws.reshape(pixels.shape) - 1)
        batch[chosen] = pixels
    memory[op.y] = _unfold(batch, op.unfold, op.y.shape) if op.unfold else batch


def _unfold(batch: np.ndarray, unfold: Unfold, shape: tuple[int, ...]) -> np.ndarray:
    window = Window((1, 1, unfold.taps), (1, 1, unfold.stride), (0, 0, unfold.padding))
    return windows.patches(windows.pad(batch, window, shape), window, shape)


def _render(
    op: Augment, images: np.ndarray, views: np.ndarray, grid: tuple[int, ...], real: np.dtype
) -> np.ndarray:
    stored = images[views["image"]].astype(real) / real.type(op.full_scale)
    z, y, x = (_coordinates(views["warp"][:, axis].astype(real), grid) for axis in range(3))
    if op.elastic:
        y, x = (q + op.elastic * _field(views["key"], a, grid, real) for a, q in enumerate((y, x)))
    if op.retouch:
        for image, view in zip(stored, views, strict=True):
            if view["tone"] != records.TONE_NONE:
                image[...] = _toned(image, view["tone"], int(view["tone_level"]))
    values = _sample(stored, z, y, x, op.fill)
    if op.retouch and views["sharpen"].any():
        corners = [(dy, dx) for dy in (-0.5, 0.5) for dx in (-0.5, 0.5)]
        blur = sum(_sample(stored, z, y + dy, x + dx, op.fill) for dy, dx in corners) / 4
        values += views["sharpen"].reshape(-1, 1, 1, 1, 1) * (values - blur)
    if op.recolour:
        values = _recoloured(values, views["colour"].astype(real))
        if images.dtype.kind != "f":
            values.clip(0, 1, out=values)
    mean, std = np.array(op.mean, real), np.array(op.std, real)
    return (values - mean) / std


def _coordinates(row: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """row @ (z, y, x, 1). Axes that it does not depend on stay 1 long, which spares most work."""
    row = row.T.reshape(4, -1, 1, 1, 1)
    steps = np.indices(grid, row.dtype, sparse=True)
    return sum((row[axis] * steps[axis] for axis in range(3) if row[axis].any()), row[3])


def _field(keys: np.ndarray, axis: int, grid: tuple[int, ...], real: np.dtype) -> np.ndarray:
    _, height, width = grid
    draws = 2 * random.uniform(keys[:, None], axis, np.arange(height * width)) - 1
    return _blur(height, real) @ draws.reshape(-1, 1, height, width) @ _blur(width, real)


def _blur(size: int, real: np.dtype) -> np.ndarray:
    def bell(offsets: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * (offsets / ELASTIC_SIGMA) ** 2) * (abs(offsets) <= ELASTIC_RADIUS)

    total = bell(np.arange(-ELASTIC_RADIUS, ELASTIC_RADIUS + 1)).sum()
    return (bell(np.subtract.outer(np.arange(size), np.arange(size))) / total).astype(real)


def _sample(
    stored: np.ndarray, z: np.ndarray, y: np.ndarray, x: np.ndarray, fill: str
) -> np.ndarray:
    count, depth, height, width, channels = stored.shape
    pixels = stored.reshape(-1, channels)
    [(plane, present)] = _neighbours(np.floor(z + 0.5), depth, fill)
    plane = plane + np.arange(count, dtype=np.int64).reshape(-1, 1, 1, 1) * depth
    columns = _neighbours(x, width, fill)
    first, *others = (
        pixels.take((plane * height + row) * width + column, axis=0)
        * (present * row_share * column_share)[..., None]
        for row, row_share in _neighbours(y, height, fill)
        for column, column_share in columns
    )
    return sum(others, first)


def _neighbours(q: np.ndarray, size: int, fill: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """The stored indices on either side of each coordinate, and the share of each."""
    floor = np.floor(q)
    beyond, below = q - floor, floor.astype(np.int32)
    pairs = [(below, 1 - beyond)] + [(below + 1, beyond)] * bool(beyond.any())
    if fill == "reflect" and size > 1:
        low, high = int(below.min()), int(below.max()) + 2
        mirror = size - 1 - abs(np.arange(low, high, dtype=np.int32) % (2 * size - 2) - size + 1)
        return [(mirror.take(index - low), share) for index, share in pairs]
    if fill == "black":
        pairs = [(index, share * ((index >= 0) & (index < size))) for index, share in pairs]
    return [(index.clip(0, size - 1), share) for index, share in pairs]


def _toned(image: np.ndarray, tone: int, tone_level: int) -> np.ndarray:
    levels = np.rint(255 * image).clip(0, 255).astype(np.uint8)
    planes = np.moveaxis(levels, -1, 0)
    return np.stack([_curve(plane, tone, tone_level)[plane] / 255 for plane in planes], axis=-1)


def _curve(plane: np.ndarray, tone: int, tone_level: int) -> np.ndarray:
    level = np.arange(256)
    if tone == records.TONE_POSTERIZE:
        return level & -(256 >> tone_level)
    if tone == records.TONE_SOLARIZE:
        return np.where(level >= tone_level, 255 - level, level)
    lowest, highest = int(plane.min()), int(plane.max())
    if lowest == highest:
        return level
    rank = level if tone == records.TONE_STRETCH else np.bincount(plane.ravel(), None, 256).cumsum()
    return (rank - rank[lowest]) * 255 // (rank[highest] - rank[lowest])


def _recoloured(values: np.ndarray, colour: np.ndarray) -> np.ndarray:
    pixels = values.reshape(len(values), -1, values.shape[4])
    if values.shape[4] == 3:
        pixels = pixels @ colour[:, :, :3].swapaxes(1, 2) + colour[:, None, :, 3]
    else:
        pixels = pixels * colour[:, :1, :1] + colour[:, :1, 3:]
    return pixels.reshape(values.shape)
