"""Measures how unlike the training images an image is. Above a novelty of 1, it is `unknown`.

An image has four descriptors, and each has a Mahalanobis distance to the nearest class mean. The
direction of the features suits pretrained networks. A small network that was trained from scratch
needs their length too. The more a network has learned from its own classes alone, the more
strangers get ordinary features, which the descriptors of the pixels (pixel_statistics.py) catch.
"""

import math
from collections.abc import Sequence

import numpy as np

from cudacnn.inference.pixel_statistics import OVERALL
from cudacnn.runs.calibration import Gaussian

EXPECTED, MOST_FLAGGED = 0.04, 0.08  # shares of genuine images, by any descriptor
LEAST_FOR_NOTICE = 5  # unknown images
TINY = 1e-12  # keeps lengths and distances above zero


def descriptors(features: np.ndarray, statistics: np.ndarray, channels: int) -> list[np.ndarray]:
    """The four descriptors, from the head's pooled input and the images' `pixel_statistics`.

    With their grid, the statistics miss noise, since so many values dilute the few that are
    unusual. So they are also measured without it.
    """
    features, statistics = features.astype(float), statistics.astype(float, "C")
    lengths = np.sqrt(np.vecdot(features, features) + TINY**2)
    return [features / lengths[:, None], features, statistics[:, : channels + OVERALL], statistics]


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
