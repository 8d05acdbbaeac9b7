"""Describes an image's colour and texture in a few numbers, from a sample of its rows."""

import functools
import math

import numpy as np

from cudacnn.data.dataset import Preprocessing

SAMPLED_VALUES = 4096  # of an image
FAINT = 0.08  # standard deviations; gradients cut off here tell a flat background from a grainy one
COARSE_STEP, BANDS = 3, 4  # pixels; and the rows and columns of a grid over the image
LEAST_SPREAD = 0.001  # is added to a divisor, since a blank image has none
OVERALL = 10  # statistics of the whole image, besides a mean for each channel
PIECE = 1 << 16  # sampled values, which fit in the cache


@functools.cache
def sampled_lines(shape: tuple[int, ...]) -> np.ndarray:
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


def pixel_statistics(images: np.ndarray, rows: np.ndarray, stored: Preprocessing) -> np.ndarray:
    """Rows x statistics of those stored images, in units of the training set's standard deviation.

    They are the channels' means, the corners' brightness, the square roots of some spreads (which
    are then nearly normal), and two measures of sharpness that ignore the contrast. The rest say
    where the detail lies, as the gradient in each cell of a grid.
    """
    slices, lines = np.divmod(sampled_lines(stored.shape), stored.shape[1])
    unit = stored.full_scale * sum(stored.std) / len(stored.std)
    count = max(PIECE // (lines.shape[1] * math.prod(stored.shape[2:])), 1)
    pieces = (rows[at : at + count, None, None] for at in range(0, len(rows), count))
    return np.concatenate([_of_sample(images[piece, slices, lines], unit) for piece in pieces])


def _of_sample(sample: np.ndarray, unit: float) -> np.ndarray:
    """The statistics of a sample of images x 2 x lines x width x channels.

    For one image, NumPy's calls cost more than their arithmetic, so the differences share an array.
    """
    count, _, lines, width, channels = sample.shape
    # NumPy is slow over a short inner axis, so the channels go first.
    planes = np.divide(sample.transpose(1, 4, 0, 2, 3), unit, dtype=np.float32, order="C")
    grey, below = planes.sum(1) / channels
    levels = _means(planes[0])
    differences = np.empty((5 + 2 * channels, count, lines, width), np.float32)
    variance, down, faint, fine, coarse = differences[:5]
    chroma, fine_chroma = differences[5:].reshape(2, *planes.shape[1:])
    np.square(grey - (sum(levels) / channels)[:, None, None], out=variance)
    np.subtract(grey, below, out=down)
    np.subtract(planes[0], grey, out=chroma)
    _gradient(grey, 1, fine)
    _gradient(grey, COARSE_STEP, coarse)
    _gradient(chroma, 1, fine_chroma)
    faint[:] = 0
    np.abs(differences, out=differences)
    np.minimum(fine, FAINT, out=faint)

    means = _means(differences)
    # Unlike NumPy, Python's `sum` adds in the same order for any number of images.
    colours = sum(means[5:].reshape(2, channels, count).swapaxes(0, 1)) / channels
    spreads = np.concatenate([np.sqrt(means[:1]), means[1:5], colours])
    sharpness = means[3] / (means[4] + LEAST_SPREAD), colours[1] / (colours[0] + LEAST_SPREAD)
    corners = grey.reshape(count, -1)[:, [0, width - 1, -width, -1]].T.sum(0, keepdims=True) / 4
    cells = np.sqrt(band_weights(lines).T @ fine @ band_weights(width))
    cells /= _means(cells)[:, None, None] + math.sqrt(LEAST_SPREAD)
    columns = levels, corners, np.sqrt(spreads), sharpness, cells.reshape(count, -1).T
    return np.concatenate(columns).T


def _means(planes: np.ndarray) -> np.ndarray:
    """The mean over the last two axes."""
    values = planes.reshape(*planes.shape[:-2], -1)
    return values.sum(-1) / values.shape[-1]


def _gradient(planes: np.ndarray, step: int, out: np.ndarray) -> None:
    """Each pixel's difference from the one `step` further along its line, or 0 if there is none."""
    flat = planes.ravel()
    np.subtract(flat[step:], flat[:-step], out=out.ravel()[:-step])
    out[..., -step:] = 0
