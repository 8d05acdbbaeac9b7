"""Fits the Gaussians that novelty.py measures against, and sets their limits.

A limit is the distance that a chosen share of genuine images passes. With few images that is hard
to estimate, and the rules here keep a limit from being too low by luck or too high to flag
anything. Their constants were tuned on the data sets of `benchmarks.unknown`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple, get_args

import numpy as np
from threadpoolctl import threadpool_limits

from cudacnn.data.splits.folds import assign_folds
from cudacnn.inference.novelty import TINY, Distance
from cudacnn.runs.calibration import DESCRIPTORS, Gaussian

Network = Literal["frozen", "fine-tuned", "new"]  # how much its features learned from the images

RANK = 32  # of a covariance; each axis adds to a checkpoint's size and to a prediction's time
FOLDS = 10  # so that a cross-fitted Gaussian has nearly all of the images
ROUNDING = 1.001  # keeps an image that set a limit inside it, in float32
STANDARD_ERRORS = 1.5  # are added to a limit, so that few samples do not set it too low by luck
LEEWAY = 1.5  # a limit may flag this many times its share of the images that set it, but no more
# Unrelated images lie beyond this share of the way from the median distance to that of shuffled
# features. That caps a limit, provided that the BULK of genuine images lies nearer.
TOWARDS_CHANCE, BULK = 0.7, 0.85
# A class with at most this share of the commonest class's images has a poorer mean, so its images
# lie farther. They raise the limit, if there are enough of them to estimate one.
RARE_SHARE, LEAST_RARE = 1 / 3, 3


class Settings(NamedTuple):
    """How a descriptor's Gaussian is fitted, and what share of genuine images it flags.

    Each kind of network spends most of its false alarms on the descriptors that suit it best.
    """

    shrinkage: float  # the share of its mean variance that is added along every axis
    enough_images: int  # to set its limit; narrow descriptors are cheap to cross-fit
    shares: tuple[float, float, float]  # for each kind of Network, in order
    from_network: bool  # rather than from the pixels


SETTINGS = {
    "direction": Settings(0.1, 200, (0.036, 0.055, 0.006), from_network=True),
    "features": Settings(0.1, 200, (0.002, 0.002, 0.014), from_network=True),
    "pixels": Settings(0.001, 800, (0.006, 0.006, 0.018), from_network=False),
    "layout": Settings(0.001, 800, (0.002, 0.015, 0.024), from_network=False),
}


class Sample(NamedTuple):
    """Images that a limit is fitted on."""

    descriptors: list[np.ndarray]  # each images x width
    classes: np.ndarray  # whose mean each image counts towards
    groups: np.ndarray  # a key that is shared by copies, and by the images of one subject


def fit_gaussians(
    training: Sample, held_out: Sequence[np.ndarray] | None, network: Network
) -> tuple[Gaussian, ...]:
    """A Gaussian for each descriptor. `held_out` has the descriptors of other genuine images."""
    with threadpool_limits(1, "blas"):  # its rounding depends on its number of threads
        return tuple(
            _with_limit(name, points, training, held_out[at] if held_out else None, network)
            for at, (name, points) in enumerate(zip(DESCRIPTORS, training.descriptors, strict=True))
        )


def _with_limit(
    name: str, points: np.ndarray, training: Sample, held_out: np.ndarray | None, network: Network
) -> Gaussian:
    """Fits one descriptor. If too few images are held out, training images are cross-fitted too."""
    settings = SETTINGS[name]
    share = settings.shares[get_args(Network).index(network)]
    # With fewer images than dimensions, a covariance helps only the directions.
    rank = RANK if name == "direction" or len(points) > points.shape[1] else 0
    fit = functools.partial(_fit, rank, settings.shrinkage)
    distance = Distance(gaussian := fit(points, training.classes))
    crossed = rare = np.zeros(0)
    new = np.zeros(0) if held_out is None else distance(held_out)
    if len(new) < settings.enough_images:
        crossed, rare = _cross_fitted(fit, points, training, settings.enough_images)
    pooled = np.concatenate([new, crossed])

    # Images that the features have learned from seem nearer than new ones, even cross-fitted.
    learned = settings.from_network and network != "frozen"
    limit = _tolerance_limit(pooled, share / 2 if learned and not len(new) else share)
    if settings.from_network and len(rare) >= LEAST_RARE:
        limit = max(limit, _tolerance_limit(rare, 2 * share))  # they are few, so allow them more
    if name == "direction" and network == "frozen":
        shuffled = distance(np.roll(points, points.shape[1] // 2, 1))
        limit = min(limit, _short_of_strangers(pooled, shuffled, share))
    if len(new):
        # Held-out images set a floor. Where nothing was learned, training images seem nearer only
        # if they come from a few scenes, so the floor is lower by two standard errors and an image.
        by_chance = 2 * math.sqrt(share / len(new)) + 1 / len(new)
        limit = max(limit, _exceeded_by(new, LEEWAY * share if learned else share + by_chance))
    return gaussian._replace(limit=np.array([limit * ROUNDING], np.float32))


def _short_of_strangers(distances: np.ndarray, shuffled: np.ndarray, share: float) -> float:
    """The highest limit for directions, whose distances are bounded.

    A far stranger is nearly as far as a direction whose channels are shuffled. So a margin, or one
    odd training image, would otherwise put the limit past them all. If many genuine images are that
    far too, there is nothing to gain.
    """
    median, bulk, lowest = np.quantile(distances, [0.5, BULK, 1 - LEEWAY * share])
    strangers = median + TOWARDS_CHANCE * (np.median(shuffled) - median)
    return float(max(strangers, lowest)) if strangers > bulk else math.inf


def _exceeded_by(distances: np.ndarray, share: float) -> float:
    """The distance that this share of new images passes, or else the largest."""
    below = np.arange(1, len(distances) + 1) / (len(distances) + 1)
    return float(np.interp(1 - share, below, np.sort(distances)))


def _tolerance_limit(distances: np.ndarray, share: float) -> float:
    """As `_exceeded_by`, with a margin, and a log-normal tail past the largest distance."""

    def deviations(tail: float) -> float:  # Student's t, nearly: a few images misjudge the spread
        normal = NormalDist().inv_cdf(tail)
        return normal * (1 + (normal**2 + 1) / (4 * len(distances)))

    far, rarest = _exceeded_by(distances, share), 1 / max(len(distances) + 1, 3)
    stretch = deviations(share) / deviations(max(share, rarest))
    # Identical images are at a distance of 0, whose logarithm would swamp the others'.
    median = max(_exceeded_by(distances, 0.5), far / 100)
    margin = STANDARD_ERRORS * np.log(distances.clip(median / 4)).std() / math.sqrt(len(distances))
    return median * (far / median) ** stretch * math.exp(margin)


def _cross_fitted(
    fit: Callable[[np.ndarray, np.ndarray], Gaussian],
    points: np.ndarray,
    sample: Sample,
    wanted: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Measures about `wanted` points, each under a Gaussian that was fitted without it.

    Returns all those distances, and the rare classes' among them. A group stays in one fold. Unless
    there are few, it gives one distance, since its others would be little new evidence.
    """
    everyone = np.arange(len(points))
    firsts = np.unique(sample.groups, return_index=True)[1]
    folds = assign_folds(sample.classes, sample.groups if len(firsts) > 1 else everyone, FOLDS)
    scored, distances = firsts if len(firsts) >= FOLDS else everyone, np.zeros(len(points))
    for fold in np.unique(folds)[: math.ceil(FOLDS * wanted / len(scored))]:
        kept, left_out = (folds != fold) | (len(points) == 1), scored[folds[scored] == fold]
        distances[left_out] = Distance(fit(points[kept], sample.classes[kept]))(points[left_out])
    counts = np.bincount(sample.classes)[sample.classes]
    is_rare = (counts > 1) & (counts <= RARE_SHARE * counts.max())
    return distances[distances > 0], distances[(distances > 0) & is_rare]


def _fit(rank: int, shrinkage: float, points: np.ndarray, classes: np.ndarray) -> Gaussian:
    _, classes, counts = np.unique(classes, return_inverse=True, return_counts=True)
    in_order = points[classes.argsort(kind="stable")]
    means = np.add.reduceat(in_order, counts.cumsum() - counts) / counts[:, None]
    axes = np.zeros((0, points.shape[1]))
    if rank:
        offsets = (points - means[classes]) / math.sqrt(len(points))
        axes = _axes(offsets, rank, shrinkage)
    return Gaussian(means.astype(np.float32), axes.astype(np.float32), np.ones(1))


def _axes(offsets: np.ndarray, rank: int, shrinkage: float) -> np.ndarray:
    """The principal axes, scaled as a `Gaussian` holds them."""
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
