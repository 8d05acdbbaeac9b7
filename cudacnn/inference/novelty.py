"""Measures how unlike the training images an image is. Above a novelty of 1, it is `unknown`.

An image has three descriptors, and each has a Mahalanobis distance to the nearest class mean. The
direction of the features suits pretrained networks. A small network that was trained from scratch
needs their length too, and any network may give noise or a blank page ordinary features, which is
what the pixels' statistics are for.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from cudacnn.data import Preprocessing
from cudacnn.runs.calibration import Gaussian

SAMPLED_VALUES = 4096  # of an image, for its statistics
RANK = 32
# For each descriptor: the share of its mean variance that is added along every axis, and the share
# of genuine images that its limit flags. Pretrained features need most of that for their direction.
SHRINKAGE = (0.1, 0.1, 0.001)
PRETRAINED_SHARES, EQUAL_SHARES = np.array([0.036, 0.007, 0.007]), np.full(3, 0.016)
EXPECTED, MOST_FLAGGED = 0.04, 0.08  # shares of genuine images, by any descriptor
FOLDS, ENOUGH_IMAGES = 10, 200  # to set the limits
LEAST_FOR_NOTICE = 5
TINY = 1e-12


class Sample(NamedTuple):
    """Images that a limit is fitted on."""

    descriptors: list[np.ndarray]  # each images x width
    groups: np.ndarray  # the class whose mean each image counts towards


def row_step(shape: Sequence[int]) -> int:
    """The statistics of an image of this shape are taken from one row in so many."""
    return math.ceil(math.prod(shape) / SAMPLED_VALUES)


def pixel_statistics(
    images: np.ndarray, rows: np.ndarray, preprocessing: Preprocessing
) -> np.ndarray:
    """Of those stored images: each channel's mean, the corners', the contrast and the sharpness.

    The sharpness is measured across and down. Pixels are in units of the training set's mean
    standard deviation, and a volume counts as its slices laid one below another.
    """
    depth, height, width, channels = shape = preprocessing.shape
    lines = np.arange(0, depth * height, row_step(shape))
    # NumPy is slow over a short inner axis, so each row's channels stay interleaved.
    here, below = (
        images[rows[:, None], *np.divmod(chosen, height)].reshape(len(rows), len(lines), -1)
        for chosen in (lines, (lines + 1).clip(max=depth * height - 1))
    )
    here = here.astype(np.float32)
    means = here.mean(1).reshape(len(rows), width, channels).mean(1)
    corners = here[:, [0, -1]][..., np.r_[:channels, -channels:0]].mean((1, 2))
    scratch = np.concatenate([here[..., channels:], here[..., -channels:]], axis=2)  # one across
    across, down, contrast = (
        np.abs(np.subtract(here, other, out=scratch), out=scratch).mean((1, 2))
        for other in (scratch, below, np.tile(means, width)[:, None])
    )
    unit = preprocessing.full_scale * np.mean(preprocessing.std)
    return np.hstack(
        [
            means / unit,
            corners[:, None] / unit,
            np.sqrt(np.stack([contrast, across, down], 1) / unit),
        ]
    )


def descriptors(features: np.ndarray, statistics: np.ndarray) -> list[np.ndarray]:
    """`features` are the head's input, averaged over any positions."""
    features = features.astype(float)
    return [_unit(features), features, statistics.astype(float)]


def _unit(points: np.ndarray) -> np.ndarray:
    return points / np.sqrt(np.vecdot(points, points)).clip(TINY)[:, None]


class Novelty:
    """Measures described images against some Gaussians.

    Dot products give each image the same result in any batch, and wake none of BLAS's threads.
    """

    def __init__(self, gaussians: Sequence[Gaussian]) -> None:
        self._limits = np.array([gaussian.limit.item() for gaussian in gaussians])
        pairs = [(each.means.astype(float), each.axes.astype(float)) for each in gaussians]
        self._parts = [(means, axes, np.vecdot(means[:, None], axes)) for means, axes in pairs]

    def __call__(self, described: Sequence[np.ndarray]) -> np.ndarray:
        return (self.distances(described) / self._limits).max(1)

    def distances(self, described: Sequence[np.ndarray]) -> np.ndarray:
        """Images x descriptors, each to the nearest mean."""
        columns = [
            _squared(points, means) - _squared(np.vecdot(points[:, None], axes), means_on_axes)
            for points, (means, axes, means_on_axes) in zip(described, self._parts, strict=True)
        ]
        return np.stack([column.min(1) for column in columns], 1).clip(TINY)


def _squared(points: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Points x means: the squared Euclidean distances."""
    lengths = np.vecdot(points, points)[:, None] + np.vecdot(means, means)
    return lengths - 2 * np.vecdot(points[:, None], means)


def fit_gaussians(
    training: Sample, held_out: Sequence[np.ndarray] | None, pretrained: bool, frozen: bool
) -> tuple[Gaussian, ...]:
    """`held_out` describes other genuine images. `frozen` features did not learn from `training`.

    If too few images are held out to set the limits, training images are cross-fitted too. A
    network that has learned from them finds them more familiar than new ones, so the held-out
    images then still set a floor, and without any, the limits are set wider.
    """
    from threadpoolctl import threadpool_limits

    # With fewer images than dimensions, a covariance would be mostly noise.
    ranks = [RANK * (len(each) > each.shape[1]) for each in training.descriptors]
    with threadpool_limits(1, "blas"):  # its rounding depends on its number of threads
        gaussians = _fit(training, ranks)
        new = Novelty(gaussians).distances(held_out) if held_out else np.zeros((0, len(ranks)))
        pooled = new
        if len(new) < ENOUGH_IMAGES:
            pooled = np.vstack([new, _cross_fitted(training, ranks)])
    shares = PRETRAINED_SHARES if pretrained else EQUAL_SHARES
    limits = _limits(pooled, shares if frozen or len(new) else shares / 2)
    if not frozen and 0 < len(new) < ENOUGH_IMAGES:
        limits = np.maximum(limits, _exceeded_by(new, 1.5 * shares))
    return tuple(
        gaussian._replace(limit=np.array([limit * 1.001], np.float32))  # a margin for rounding
        for gaussian, limit in zip(gaussians, limits, strict=True)
    )


def _exceeded_by(distances: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """For each descriptor, the distance that this share of new images passes, or the largest."""
    below = np.arange(1, len(distances) + 1) / (len(distances) + 1)
    pairs = zip(shares, np.sort(distances.T), strict=True)
    return np.array([np.interp(1 - share, below, ascending) for share, ascending in pairs])


def _limits(distances: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """A share that is rarer than any one image is extrapolated to, as of a log-normal tail.

    The direction's is not: its distances are bounded, and strangers lie just under the bound.
    """
    deviations = np.vectorize(NormalDist().inv_cdf)
    stretch = deviations(shares) / deviations(shares.clip(1 / max(len(distances) + 1, 3)))
    stretch[0], median = 1, _exceeded_by(distances, np.full(len(shares), 0.5))
    return median * (_exceeded_by(distances, shares) / median) ** stretch


def _cross_fitted(sample: Sample, ranks: Sequence[int]) -> np.ndarray:
    """The distances of some images under Gaussians that were fitted without them."""
    count = len(sample.groups)
    folds = sample.groups.argsort(kind="stable").argsort() % FOLDS
    parts: list[np.ndarray] = []
    for fold in range(min(FOLDS, count, math.ceil(FOLDS * ENOUGH_IMAGES / count))):
        kept = (folds != fold) | (count == 1)
        rest = Sample([each[kept] for each in sample.descriptors], sample.groups[kept])
        own = [each[folds == fold] for each in sample.descriptors]
        parts.append(Novelty(_fit(rest, ranks)).distances(own))
    return np.vstack(parts)


def _fit(sample: Sample, ranks: Sequence[int]) -> list[Gaussian]:
    _, groups, counts = np.unique(sample.groups, return_inverse=True, return_counts=True)
    order, gaussians = groups.argsort(kind="stable"), list[Gaussian]()
    for points, rank, shrinkage in zip(sample.descriptors, ranks, SHRINKAGE, strict=True):
        means = np.add.reduceat(points[order], counts.cumsum() - counts) / counts[:, None]
        axes = np.zeros((0, points.shape[1]))
        if rank:
            axes = _axes((points - means[groups]) / math.sqrt(len(points)), rank, shrinkage)
        elif not gaussians:  # the distance between directions is then the cosine's
            means = _unit(means)
        gaussians.append(Gaussian(means.astype(np.float32), axes.astype(np.float32), np.ones(1)))
    return gaussians


def _axes(offsets: np.ndarray, rank: int, shrinkage: float) -> np.ndarray:
    variances, directions = _principal_axes(offsets, rank)
    total, width = np.square(offsets).sum(), offsets.shape[1]
    remaining = max(total - variances.sum(), 0) / max(width - len(variances), 1)
    floor = remaining + shrinkage * total / width + TINY
    return directions * np.sqrt(variances / (variances + floor))[:, None]


def _principal_axes(offsets: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest variances and their directions, by subspace iteration: an SVD is too slow."""
    rank = min(rank, *offsets.shape)
    basis = np.random.default_rng(0).standard_normal((offsets.shape[1], rank))
    for _ in range(2):
        basis = np.linalg.qr(offsets.T @ (offsets @ basis)).Q
    projected = offsets @ basis
    variances, rotation = np.linalg.eigh(projected.T @ projected)
    return variances.clip(0), (basis @ rotation).T


def change_notice(flagged: int, images: int) -> str | None:
    """A warning, if far more images are unknown than genuine ones would be, even by chance."""
    most = MOST_FLAGGED * images
    if flagged < max(LEAST_FOR_NOTICE, 1.5 * most, most + 3 * math.sqrt(most * (1 - MOST_FLAGGED))):
        return None
    return (
        f"{flagged:,} of the {images:,} images ({flagged / images:.0%}) are unknown, far more than "
        f"the {EXPECTED:.0%} or so expected. The images may have changed since the model was "
        "trained, so check its answers before you rely on them"
    )
