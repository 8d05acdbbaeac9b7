"""Describes an image's colour and texture in a few numbers, from a sample of its rows."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from cudacnn.data import Preprocessing

SAMPLED_VALUES = 4096  # of an image
FAINT = 0.08  # standard deviations; gradients cut off here tell a flat background from a grainy one
COARSE_STEP, BANDS = 3, 4  # pixels; and the rows and columns of a grid over the image
LEAST_SPREAD = 0.001  # is added to a divisor, since a blank image has none
PIECE = 32  # images, whose samples fit in the cache


def sampled_lines(shape: Sequence[int]) -> np.ndarray:
    """The rows that are sampled, and then the row below each, in slices laid one below another."""
    count = shape[0] * shape[1]
    lines = np.arange(0, count, math.ceil(math.prod(shape) / SAMPLED_VALUES))
    return np.stack([lines, (lines + 1).clip(max=count - 1)])


@functools.cache
def band_weights(length: int) -> np.ndarray:
    """Length x bands: the matrix that averages an axis over each of up to BANDS equal parts."""
    count = min(BANDS, length)
    weights = np.eye(count, dtype=np.float32)[np.arange(length) * count // length]
    return weights / weights.sum(0)


def pixel_statistics(
    images: np.ndarray, rows: np.ndarray, preprocessing: Preprocessing
) -> list[np.ndarray]:
    """Two descriptors of those stored images, in units of the training set's standard deviation.

    The first has the channels' means, the corners' brightness, the square roots of some spreads
    (which are then nearly normal), and two measures of sharpness that ignore the contrast. The
    second adds where the detail lies, as the gradient in each cell of a grid. Alone, it would miss
    noise, since so many values dilute the few that are unusual.
    """
    slices, lines = np.divmod(sampled_lines(preprocessing.shape), preprocessing.shape[1])
    unit = float(preprocessing.full_scale * np.mean(preprocessing.std))
    pieces = np.split(rows[:, None, None], range(PIECE, len(rows), PIECE))
    measured = [_averages(images[piece, slices, lines], FAINT * unit) for piece in pieces]
    levels, spreads, cells = (
        np.hstack(each, dtype=float) / unit for each in zip(*measured, strict=True)
    )
    *_, across, coarse, chroma, chroma_across = spreads
    sharpness = across / (coarse + LEAST_SPREAD), chroma_across / (chroma + LEAST_SPREAD)
    overall = np.stack([*levels, *np.sqrt(spreads), *sharpness], 1)
    cells = np.sqrt(cells.T, order="C")
    cells /= cells.mean(1, keepdims=True) + math.sqrt(LEAST_SPREAD)
    return [overall, np.hstack([overall, cells])]


def _averages(sample: np.ndarray, faint: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Levels, spreads and cells, each by image, of images x 2 x lines x width x channels."""
    count, _, lines, width, channels = sample.shape
    # NumPy is slow over a short inner axis, so the channels go first.
    planes = sample.transpose(1, 4, 0, 2, 3).astype(np.float32, "C")
    planes = planes.reshape(2, channels, count, lines * width)
    grey, below = planes.mean(1)
    chroma, across = planes[0] - grey, _gradient(grey, width)
    corners = grey[:, [0, width - 1, -width, -1]].mean(1)
    spreads = [
        grey.std(1),
        np.abs(grey - below).mean(1),
        np.minimum(across, faint).mean(1),
        across.mean(1),
        _gradient(grey, width, COARSE_STEP).mean(1),
        np.abs(chroma).mean(2).mean(0),
        _gradient(chroma, width).mean(2).mean(0),
    ]
    cells = band_weights(lines).T @ across.reshape(count, lines, width) @ band_weights(width)
    return np.array([*planes[0].mean(2), corners]), np.array(spreads), cells.reshape(count, -1).T


def _gradient(lines: np.ndarray, width: int, step: int = 1) -> np.ndarray:
    """Each pixel's distance from the one `step` further along its line, or 0 if there is none."""
    distances, flat = np.empty(lines.size, np.float32), lines.ravel()
    np.subtract(flat[step:], flat[:-step], out=distances[:-step])
    distances.reshape(-1, width)[:, -step:] = 0
    return np.abs(distances, out=distances).reshape(lines.shape)
