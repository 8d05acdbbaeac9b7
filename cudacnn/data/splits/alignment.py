"""Aligns pairs of thumbnails by an affine warp, and says how much fine detail they then share.

Warps are 3 x 3 matrices on (x, y, 1), where an image spans -1 to 1 each way.
"""

import numpy as np

from cudacnn.data.splits.thumbnails import SIDE

ITERATIONS = (3, 3)  # on blurred thumbnails, which converge from further off, and then on sharp
BLURS = (2.0, 0.8)  # in pixels
DAMPING = 2e-3  # keeps a warp still along directions that a plain image does not constrain
DETAIL_BLURS = (0.7, 2.0)  # detail is the difference of these two Gaussians
LEAST_OVERLAP = 0.5  # a smaller one is matched too easily, so counts for less

_CENTRES = ((np.arange(SIDE) + 0.5) * 2 / SIDE - 1).astype(np.float32)
_X, _Y = (grid.ravel() for grid in np.meshgrid(_CENTRES, _CENTRES))
_POINTS = np.stack([_X, _Y, np.ones_like(_X)])


def gaussian(centres: np.ndarray, sigma: float) -> np.ndarray:
    """Weights over a thumbnail's rows or columns that sample it at `centres`, blurred."""
    weights = np.exp(-0.5 * ((centres[..., None] - _CENTRES) * SIDE / 2 / sigma) ** 2)
    return (weights / weights.sum(-1, keepdims=True)).astype(np.float32)


def similarity(fixed: np.ndarray, moving: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """For each pair, the correlation of their detail, from -1 to 1, once `warps` are refined."""
    fixed, moving = fixed.astype(np.float32), moving.astype(np.float32)
    for iterations, sigma in zip(ITERATIONS, BLURS, strict=True):
        warps = _refined(_blurred(fixed, sigma), _blurred(moving, sigma), warps, iterations)
    detail, other, weights = _flat(_detail(fixed)), _warped(_detail(moving), warps), _overlap(warps)
    scores = np.sum(_standardised(detail, weights) * _standardised(other, weights) * weights, 1)
    return scores * np.minimum(weights.sum(1) / (LEAST_OVERLAP * _window(_X, _Y).sum()), 1)


def _refined(
    fixed: np.ndarray, moving: np.ndarray, warps: np.ndarray, iterations: int
) -> np.ndarray:
    """Refines warps by inverse compositional Lucas-Kanade. Standardising ignores exposure."""
    weights = _overlap(warps)
    template = _standardised(_flat(fixed), weights)
    down, across = np.gradient(template.reshape(fixed.shape), 2 / SIDE, axis=(1, 2))
    gradients = np.stack([_flat(across), _flat(down)], 1)
    jacobian = (gradients[:, :, None] * _POINTS).reshape(len(fixed), 6, -1)
    weighted = jacobian * weights[:, None]
    hessian = weighted @ jacobian.mT
    hessian += np.eye(6) * (DAMPING * np.trace(hessian, axis1=1, axis2=2) + 1e-6)[:, None, None]
    inverse = np.linalg.inv(hessian)
    for _ in range(iterations):
        errors = _standardised(_warped(moving, warps), weights) - template
        steps = np.tile(np.eye(3, dtype=np.float32), (len(fixed), 1, 1))
        steps[:, :2] += (inverse @ (weighted @ errors[..., None])).reshape(-1, 2, 3).clip(-0.2, 0.2)
        warps = warps @ np.linalg.inv(steps)
    return warps


def _warped(images: np.ndarray, warps: np.ndarray) -> np.ndarray:
    import cv2

    x, y = warps[:, 0] @ _POINTS, warps[:, 1] @ _POINTS
    columns, rows = (np.clip((along + 1) * (SIDE / 2) - 0.5, 0, SIDE - 1) for along in (x, y))
    rows += np.arange(len(images), dtype=np.float32)[:, None] * SIDE  # they are stacked as one
    return cv2.remap(images.reshape(-1, SIDE), columns, rows, cv2.INTER_LINEAR)


def _overlap(warps: np.ndarray) -> np.ndarray:
    """Each pixel's weight, which is 0 unless both images cover it."""
    return np.minimum(_window(_X, _Y), _window(warps[:, 0] @ _POINTS, warps[:, 1] @ _POINTS))


def _window(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A round weight that leaves out the rim and the corners, which turning fills with black."""
    return np.clip((1 - np.sqrt(x * x + y * y)) * 8, 0, 1)


def _detail(images: np.ndarray) -> np.ndarray:
    """A band-pass filter with even contrast, so that one shared outline or border is not enough."""
    fine, coarse = (_blurred(images, sigma) for sigma in DETAIL_BLURS)
    detail = fine - coarse
    return detail / (_blurred(np.abs(detail), 2.0) + 2)


def _blurred(images: np.ndarray, sigma: float) -> np.ndarray:
    weights = gaussian(_CENTRES, sigma)
    return weights @ images @ weights.T


def _flat(images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), -1)


def _standardised(pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Scales each row to a weighted mean of 0 and a weighted sum of squares of 1."""
    means = np.vecdot(pixels, weights) / (weights.sum(1) + 1e-6)
    pixels = pixels - means[:, None]
    return pixels / np.sqrt(np.vecdot(pixels * weights, pixels) + 1e-6)[:, None]
