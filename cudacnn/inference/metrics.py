"""Scores of a classifier's answers."""

import functools
import math
from dataclasses import dataclass

import numpy as np

Z_95 = 1.959964


@dataclass(frozen=True)
class Scores:
    """Per-class figures are NaN where they would divide by zero."""

    probabilities: np.ndarray
    labels: np.ndarray

    @functools.cached_property
    def predictions(self) -> np.ndarray:
        return self.probabilities.argmax(1)

    @property
    def accuracy(self) -> float:
        return float((self.predictions == self.labels).mean())

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the accuracy."""
        p, pull = self.accuracy, Z_95**2 / len(self.labels)
        spread = math.sqrt(pull * p * (1 - p) + pull**2 / 4)
        low, high = ((p + pull / 2 + sign * spread) / (1 + pull) for sign in (-1, 1))
        return max(low, 0.0), min(high, 1.0)

    @property
    def loss(self) -> float:
        return float(-np.log(self._of_truth().astype(float).clip(1e-30)).mean())

    def top(self, k: int) -> float:
        """A tie counts against the true class."""
        return float(((self.probabilities >= self._of_truth()[:, None]).sum(1) <= k).mean())

    @functools.cached_property
    def support(self) -> np.ndarray:
        return self._count(self.labels)

    @property
    def recall(self) -> np.ndarray:
        return self._hits_over(self.support)

    @property
    def precision(self) -> np.ndarray:
        return self._hits_over(self._count(self.predictions))

    @property
    def class_f1(self) -> np.ndarray:
        return self._hits_over((self.support + self._count(self.predictions)) / 2)

    @property
    def balanced_accuracy(self) -> float:
        return float(np.nanmean(self.recall))

    @property
    def f1(self) -> float:
        return float(np.nanmean(self.class_f1))

    def _of_truth(self) -> np.ndarray:
        return self.probabilities[np.arange(len(self.labels)), self.labels]

    def _count(self, classes: np.ndarray) -> np.ndarray:
        return np.bincount(classes, minlength=self.probabilities.shape[1])

    def _hits_over(self, totals: np.ndarray) -> np.ndarray:
        hits = self._count(self.labels[self.predictions == self.labels])
        return np.divide(hits, totals, out=np.full(len(hits), np.nan), where=totals > 0)
