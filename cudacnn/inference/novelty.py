"""Measures how unlike the training images an image is. Above a novelty of 1, it is `unknown`.

An image has four descriptors, and each has a Mahalanobis distance to the nearest class mean. The
direction of the features suits pretrained networks. A small network that was trained from scratch
needs their length too. The more a network has learned from its own classes alone, the more
strangers get ordinary features, which the descriptors of the pixels (pixel_statistics.py) catch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cudacnn.inference.pixel_statistics import OVERALL
from cudacnn.runs.calibration import DESCRIPTORS, Gaussian

RANK = 32
FOLDS, MARGIN = 10, 1.001  # the margin is for rounding
EXPECTED, MOST_FLAGGED = 0.04, 0.08  # shares of genuine images, by any descriptor
LEAST_FOR_NOTICE = 5
TINY = 1e-12


class Settings(NamedTuple):
    """How a descriptor's Gaussian is fitted, and what share of genuine images it flags."""

    shrinkage: float  # the share of its mean variance that is added along every axis
    enough_images: int  # to set its limit; narrow descriptors are cheap to cross-fit
    shares: tuple[float, float, float]  # for a frozen, a fine-tuned and a new network
    from_network: bool


SETTINGS = {
    "direction": Settings(0.1, 200, (0.036, 0.03, 0.006), from_network=True),
    "features": Settings(0.1, 200, (0.006, 0.002, 0.014), from_network=True),
    "pixels": Settings(0.001, 800, (0.006, 0.01, 0.018), from_network=False),
    "layout": Settings(0.001, 800, (0.002, 0.018, 0.024), from_network=False),
}


class Sample(NamedTuple):
    """Images that a limit is fitted on."""

    descriptors: list[np.ndarray]  # each images x width
    groups: np.ndarray  # the class whose mean each image counts towards


def descriptors(features: np.ndarray, statistics: np.ndarray, channels: int) -> list[np.ndarray]:
    """From the head's input, averaged over any positions, and the image's `pixel_statistics`.

    With their grid, the statistics miss noise, since so many values dilute the few that are
    unusual. So they are also measured without it.
    """
    features, statistics = features.astype(float), statistics.astype(float, "C")
    return [_unit(features), features, statistics[:, : channels + OVERALL], statistics]


def _unit(points: np.ndarray) -> np.ndarray:
    return points / np.sqrt(np.vecdot(points, points) + TINY**2)[:, None]


class Novelty:
    """Measures described images against a Gaussian for each descriptor."""

    def __init__(self, gaussians: Sequence[Gaussian]) -> None:
        self._parts = [(Distance(gaussian), gaussian.limit.item()) for gaussian in gaussians]

    def __call__(self, described: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(described, self._parts, strict=True)
        return np.maximum.reduce([distance(points) / limit for points, (distance, limit) in pairs])


class Distance:
    """The squared Mahalanobis distance of each point to a Gaussian's nearest mean.

    With p = point - centre, it is |p|^2 - |axes @ p|^2 + min(weights @ p + biases). The centre
    keeps those terms small, since they mostly cancel. Dot products give each point the same result
    in any batch, and wake none of BLAS's threads.
    """

    def __init__(self, gaussian: Gaussian) -> None:
        self.centre, self.axes = gaussian.means.mean(0), gaussian.axes.astype(float)
        means = gaussian.means.astype(float) - self.centre
        shrunk = means - np.einsum("ca,aw->cw", np.vecdot(means[:, None], self.axes), self.axes)
        self.weights, self.biases = -2 * shrunk, np.vecdot(means, shrunk)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        points = points - self.centre
        on_axes = np.vecdot(points[:, None], self.axes)
        nearest = (np.vecdot(points[:, None], self.weights) + self.biases).min(1)
        return np.maximum(np.vecdot(points, points) - np.vecdot(on_axes, on_axes) + nearest, TINY)


def fit_gaussians(
    training: Sample, held_out: Sequence[np.ndarray] | None, pretrained: bool, frozen: bool
) -> tuple[Gaussian, ...]:
    """`held_out` describes other genuine images. `frozen` features did not learn from `training`.

    If too few images are held out to set a limit, training images are cross-fitted too. They seem
    more familiar than new ones to a network that has learned from them, so the held-out images
    still set a floor, and without any, the limit is set wider. Their pixels seem so only if they
    come in bursts or from a few scenes, so that floor is lower by what chance could explain.
    """
    from threadpoolctl import threadpool_limits

    gaussians = []
    with threadpool_limits(1, "blas"):  # its rounding depends on its number of threads
        for at, name in enumerate(DESCRIPTORS):
            points, settings = training.descriptors[at], SETTINGS[name]
            share = settings.shares[0 if frozen else 1 if pretrained else 2]
            learned = settings.from_network and not frozen
            # With fewer images than dimensions, a covariance would be mostly noise.
            fit = functools.partial(_fit, name, RANK * (len(points) > points.shape[1]))
            gaussian = fit(points, training.groups)
            pooled = new = Distance(gaussian)(held_out[at]) if held_out else np.zeros(0)
            if len(new) < settings.enough_images:
                crossed = _cross_fitted(fit, points, training.groups, settings.enough_images)
                pooled = np.concatenate([new, crossed])
            # Distances between directions are bounded, and strangers lie just under the bound.
            rule = _exceeded_by if name == "direction" else _extrapolated
            limit = rule(pooled, share / 2 if learned and not held_out else share)
            if held_out and (learned or not settings.from_network):
                by_chance = 2 * math.sqrt(share / len(new)) + 1 / len(new)
                limit = max(limit, _exceeded_by(new, 1.5 * share if learned else share + by_chance))
            gaussians.append(gaussian._replace(limit=np.array([limit * MARGIN], np.float32)))
    return tuple(gaussians)


def _exceeded_by(distances: np.ndarray, share: float) -> float:
    """The distance that this share of new images passes, or else the largest."""
    below = np.arange(1, len(distances) + 1) / (len(distances) + 1)
    return float(np.interp(1 - share, below, np.sort(distances)))


def _extrapolated(distances: np.ndarray, share: float) -> float:
    """As `_exceeded_by`, but a share that is rarer than any one image has a log-normal tail."""
    from statistics import NormalDist  # a prediction need not wait for it

    def deviations(tail: float) -> float:  # Student's t, nearly: a few images misjudge the spread
        normal = NormalDist().inv_cdf(tail)
        return normal * (1 + (normal**2 + 1) / (4 * len(distances)))

    median, rarest = _exceeded_by(distances, 0.5), 1 / max(len(distances) + 1, 3)
    stretch = deviations(share) / deviations(max(share, rarest))
    return median * (_exceeded_by(distances, share) / median) ** stretch


def _cross_fitted(
    fit: Callable[[np.ndarray, np.ndarray], Gaussian],
    points: np.ndarray,
    groups: np.ndarray,
    wanted: int,
) -> np.ndarray:
    """The distances of about that many points, under Gaussians that were fitted without them."""
    count, folds = len(points), groups.argsort(kind="stable").argsort() % FOLDS
    parts: list[np.ndarray] = []
    for fold in range(min(FOLDS, count, math.ceil(FOLDS * wanted / count))):
        kept = (folds != fold) | (count == 1)
        parts.append(Distance(fit(points[kept], groups[kept]))(points[folds == fold]))
    return np.concatenate(parts)


def _fit(descriptor: str, rank: int, points: np.ndarray, groups: np.ndarray) -> Gaussian:
    _, groups, counts = np.unique(groups, return_inverse=True, return_counts=True)
    in_order = points[groups.argsort(kind="stable")]
    means = np.add.reduceat(in_order, counts.cumsum() - counts) / counts[:, None]
    axes = np.zeros((0, points.shape[1]))
    if rank:
        offsets = (points - means[groups]) / math.sqrt(len(points))
        axes = _axes(offsets, rank, SETTINGS[descriptor].shrinkage)
    elif descriptor == "direction":  # the distance is then the cosine's
        means = _unit(means)
    return Gaussian(means.astype(np.float32), axes.astype(np.float32), np.ones(1))


def _axes(offsets: np.ndarray, rank: int, shrinkage: float) -> np.ndarray:
    variances, directions = _principal_axes(offsets, rank)
    total, width = np.square(offsets).sum(), offsets.shape[1]
    remaining = max(total - variances.sum(), 0) / max(width - len(variances), 1)
    floor = remaining + shrinkage * total / width + TINY
    return directions * np.sqrt(variances / (variances + floor))[:, None]


def _principal_axes(offsets: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest variances and their directions, by subspace iteration: an SVD is too slow."""
    rank = min(rank, *offsets.shape)
    basis = np.eye(rank)
    if rank < offsets.shape[1]:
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
