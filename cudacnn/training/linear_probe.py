"""Fits a linear head on fixed features by ridge regression, which needs no iterations.

On pretrained features it is as accurate as logistic regression. One eigendecomposition serves every
penalty, so choosing the penalty by cross-validation costs little.
"""

from typing import NamedTuple

import numpy as np

from cudacnn.data.classes import class_counts
from cudacnn.inference.scaling import fit_temperature, prior_shift

# As shares of the features' total variance. Of equally good ones, the first is taken.
PENALTIES = (0.01, 0.03, 0.003, 0.1, 0.001, 0.3, 3e-4, 1.0, 1e-4, 1e-5)
MIN_VARIANCE_SHARE = 0.01  # of the mean variance, so that a nearly constant feature stays small
MIN_OUTPUT_VARIANCE = 1e-6  # keeps the logits finite if the outputs are exact


class LinearProbe(NamedTuple):
    weight: np.ndarray  # classes x features
    bias: np.ndarray
    out_of_fold: np.ndarray  # logits, images x classes
    scored: np.ndarray  # the images whose class is in another fold too

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T + self.bias


class Ridge:
    """Weighted least squares with an intercept, on standardised features."""

    def __init__(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        shares = weights / weights.sum()
        self._mean, self._intercept = shares @ features, shares @ targets
        x, y = features - self._mean, targets - self._intercept
        variances = np.einsum("n,nd,nd->d", shares, x, x)
        deviations = np.sqrt(variances + MIN_VARIANCE_SHARE * variances.mean() + 1e-12)
        x *= np.sqrt(shares)[:, None] / deviations
        y *= np.sqrt(shares)[:, None]
        if len(x) < x.shape[1]:  # the dual problem is the smaller one
            self._eigenvalues, vectors = np.linalg.eigh(x @ x.T)
            basis, self._projected = x.T @ vectors, vectors.T @ y
        else:
            self._eigenvalues, basis = np.linalg.eigh(x.T @ x)
            self._projected = basis.T @ (x.T @ y)
        self._basis = basis / deviations[:, None]

    def solve(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """The weights, features x targets, and the biases."""
        divisors = self._eigenvalues + penalty * len(self._mean)
        weights = self._basis @ (self._projected / divisors[:, None])
        return weights, self._intercept - self._mean @ weights


def fit_probe(
    features: np.ndarray, labels: np.ndarray, classes: int, weights: np.ndarray, folds: np.ndarray
) -> LinearProbe:
    """Chooses the penalty out of fold, fits on all images, and scales the outputs as logits.

    `labels` are as a DataSplit has them. `weights` and `folds` have an entry for each image.
    """
    multilabel = labels.ndim == 2
    targets = labels if multilabel else labels[:, None] == np.arange(classes)
    outputs = np.zeros((len(PENALTIES), *targets.shape), np.float32)
    scored = np.zeros(len(labels), bool)
    for fold in set(folds.tolist()):
        held_out, others = folds == fold, (folds != fold) & (weights > 0)
        if others.any():
            ridge = Ridge(features[others], targets[others], weights[others])
            solutions = map(ridge.solve, PENALTIES)
            outputs[:, held_out] = [features[held_out] @ w + b for w, b in solutions]
            scored[held_out] = multilabel or targets[others].any(0)[labels[held_out]]
    scored &= weights > 0

    ridge = Ridge(features, targets, weights)
    if not targets[scored].any():  # such as with one image of each class
        weight, bias = ridge.solve(PENALTIES[0])
        return LinearProbe(weight.T, bias - 0.5, outputs[0], np.zeros_like(scored))
    separations = [_Separation.of(o[scored], targets[scored], weights[scored]) for o in outputs]
    best = max(range(len(PENALTIES)), key=lambda index: separations[index].sensitivity)
    scale, offset = separations[best].as_logits(class_counts(labels, classes), multilabel)
    logits = outputs[best] * scale + offset
    shift = prior_shift(labels, weights, classes)
    temperature = fit_temperature(logits[None, scored], labels[scored], -shift)
    weight, bias = ridge.solve(PENALTIES[best])
    scale, offset = scale / temperature, offset / temperature
    return LinearProbe((weight * scale).T, bias * scale + offset, logits / temperature, scored)


class _Separation(NamedTuple):
    """For each class, how its out-of-fold output differs between its images and the others."""

    gap: np.ndarray  # between the two means
    midpoint: np.ndarray
    variance: np.ndarray  # about them
    prior: np.ndarray  # the class's share of the images' weights

    @staticmethod
    def of(outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> "_Separation":
        shares = weights / weights.sum()
        prior = shares @ targets
        inside = shares @ (outputs * targets) / prior.clip(1e-12)
        outside = shares @ (outputs * ~targets) / (1 - prior).clip(1e-12)
        variance = shares @ (outputs - np.where(targets, inside, outside)) ** 2
        has_both = targets.any(0) & ~targets.all(0)
        gap = np.where(has_both, inside - outside, 0)
        midpoint = np.where(has_both, inside + outside, 1) / 2
        return _Separation(gap, midpoint, variance + MIN_OUTPUT_VARIANCE, prior.clip(1e-3, 0.999))

    @property
    def sensitivity(self) -> float:
        """The index d', which is a steadier guide to the penalty than a few images' errors are."""
        return float(self.gap.mean() / np.sqrt(self.variance.mean()))

    def as_logits(self, counts: np.ndarray, multilabel: bool) -> tuple[np.ndarray, np.ndarray]:
        """The scale and offset that linear discriminant analysis gives each output."""
        if multilabel:
            scale = self.gap.clip(0) / self.variance
            return scale, np.log(self.prior / (1 - self.prior)) - scale * self.midpoint
        scale = np.full(len(counts), max(self.gap.mean() / self.variance.mean(), 1))
        # Ridge shrinks a rare class's output more on new images than on its own, and the midpoints
        # make up for that. Among classes of one size, they would only add noise.
        imbalance = 1 - counts[counts > 0].min() / counts.max()
        return scale, imbalance * (np.log(self.prior) - scale * self.midpoint)
