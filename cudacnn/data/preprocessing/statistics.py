"""The mean and standard deviation that normalise each channel."""

import math

import numpy as np
from msgspec.structs import asdict

from cudacnn.data.cache import cached_arrays
from cudacnn.data.dataset import DataSplit, Layout, Preprocessing
from cudacnn.data.options import Normalize
from cudacnn.data.parallel import parallel_map
from cudacnn.errors import InputError

STATISTICS_VERSION = 1  # raise it when the same images would give other moments
MAX_MEASURED_VALUES = 2**28  # larger sets are sampled evenly
CACHED_FROM_VALUES = 2**21
CHUNK_VALUES, CHUNKS_PER_TASK = 2**21, 8
EXACT_FLOAT32_ROWS = 256  # float32 sums this many squared bytes exactly: 256 * 255^2 < 2^24


def normalisation(layout: Layout, train: DataSplit, given: Normalize | None) -> Preprocessing:
    """Adds the given mean and deviation to the layout, or else those of the training images."""
    channels = layout.shape[3]
    if given is None:
        mean, std = (moment / layout.full_scale for moment in _known_moments(layout, train))
        std[std == 0] = 1  # a constant channel
    else:
        mean, std = np.array(given.mean, float), np.array(given.std, float)
        if not {mean.size, std.size} <= {1, channels}:
            raise InputError(
                f"data.normalize has {mean.size} means and {std.size} deviations for images of "
                f"{channels} channel(s); change it, or set data.channels"
            )
    mean_each, std_each = (tuple(np.broadcast_to(v, channels).tolist()) for v in (mean, std))
    return Preprocessing(**asdict(layout), mean=mean_each, std=std_each)


def _known_moments(layout: Layout, train: DataSplit) -> np.ndarray:
    if len(train) * math.prod(layout.shape) < CACHED_FROM_VALUES:
        return _moments(train)
    key = f"{STATISTICS_VERSION} {layout.to_json()}".encode() + train.digests.tobytes()
    return cached_arrays("statistics", key, lambda: {"moments": _moments(train)})["moments"]


def _moments(train: DataSplit) -> np.ndarray:
    """Each channel's mean, and then its standard deviation."""
    values, channels = math.prod(train.images.shape[1:]), train.images.shape[-1]
    rows = train.rows[:: math.ceil(len(train) * values / MAX_MEASURED_VALUES)]
    step = max(1, CHUNK_VALUES // values)
    accumulator = np.float32 if train.images.dtype == np.uint8 else np.float64

    def sums_of(task: np.ndarray) -> np.ndarray:
        """Sums each value over these images, and its square."""
        totals = np.zeros((2, values), accumulator)
        for first in range(0, len(task), step):
            chunk = train.read(task[first : first + step]).reshape(-1, values)
            totals[0] += np.einsum("ij->j", chunk, dtype=accumulator)
            totals[1] += np.einsum("ij,ij->j", chunk, chunk, dtype=accumulator)
        return totals

    length = min(EXACT_FLOAT32_ROWS, CHUNKS_PER_TASK * step)
    tasks = np.split(rows, range(length, len(rows), length))
    sums, squares = sum(parallel_map(sums_of, tasks), np.zeros((2, values)))
    mean, square = (total.reshape(-1, channels).mean(0) / len(rows) for total in (sums, squares))
    variance = square - mean**2
    # A variance this small is rounding error in a constant channel.
    return np.stack([mean, np.sqrt(np.where(variance > 1e-10 * square, variance, 0))])
