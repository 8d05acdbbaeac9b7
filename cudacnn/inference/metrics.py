"""Accuracy, loss and the other metrics of a classifier's predictions."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

Z_95 = 1.959964
CHUNK_VALUES = 1 << 22
MAX_CLASSES_FOR_AUC = 256  # ROC AUC needs every image's probability for every class


def image_chunks(images: int, values_per_image: int) -> list[np.ndarray]:
    """Splits range(images) evenly, so that an images x classes array stays small for each part.

    With 100,000 classes and as many images, the whole of such an array would take 40 GB.
    """
    count = math.ceil(images / max(CHUNK_VALUES // values_per_image, 1))
    return np.array_split(np.arange(images), max(count, 1))


def is_at_chance(score: float, chance: float, images: int) -> bool:
    """Within two standard errors of guessing. The margin is capped, for sets of few images."""
    return score <= chance + min(2 * math.sqrt(chance * (1 - chance) / images), (1 - chance) / 4)


@dataclass(frozen=True)
class Scores:
    """Keeps a few numbers for each image. Per-class metrics are NaN where they would be 0 / 0."""

    classes: int
    labels: np.ndarray
    predictions: np.ndarray
    confidence: np.ndarray  # the prediction's probability
    label_probability: np.ndarray
    label_rank: np.ndarray  # from 1; a tie counts against the label
    probabilities: np.ndarray  # images x classes, or images x 0 past MAX_CLASSES_FOR_AUC

    @staticmethod
    def of(probabilities: np.ndarray, labels: np.ndarray) -> "Scores":
        """From images x classes."""
        images, predictions = np.arange(len(labels)), probabilities.argmax(1)
        of_label = probabilities[images, labels]
        keeps_all = probabilities.shape[1] <= MAX_CLASSES_FOR_AUC
        return Scores(
            probabilities.shape[1],
            labels,
            predictions,
            probabilities[images, predictions],
            of_label,
            (probabilities >= of_label[:, None]).sum(1),
            probabilities if keeps_all else np.zeros((len(labels), 0), np.float32),
        )

    @staticmethod
    def joined(parts: Sequence["Scores"]) -> "Scores":
        """Of different images."""
        arrays = (field.name for field in fields(Scores)[1:])
        columns = (np.concatenate([getattr(part, name) for part in parts]) for name in arrays)
        return Scores(parts[0].classes, *columns)

    def select(self, images: np.ndarray) -> "Scores":
        """Of the images that a mask picks."""
        return Scores(self.classes, *(getattr(self, f.name)[images] for f in fields(Scores)[1:]))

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
        return float(-np.log(self.label_probability.astype(float).clip(1e-30)).mean())

    def top(self, k: int) -> float:
        return float((self.label_rank <= k).mean())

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

    @property
    def class_specificity(self) -> np.ndarray:
        """Of the other classes' images, the share that is not taken for this class."""
        others = len(self.labels) - self.support
        false_alarms = self._count(self.predictions[self.predictions != self.labels])
        return _ratio(others - false_alarms, others)

    @property
    def specificity(self) -> float:
        return _mean_of_defined(self.class_specificity[self.support > 0])

    @functools.cached_property
    def class_roc_auc(self) -> np.ndarray:
        """Each class against the rest, by the Mann-Whitney statistic. A tie counts as half."""
        areas = np.full(self.classes, np.nan)
        for index, column in enumerate(self.probabilities.T):
            own, others = column[self.labels == index], np.sort(column[self.labels != index])
            if len(own) and len(others):
                below = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
                areas[index] = below.mean() / (2 * len(others))
        return areas

    @property
    def roc_auc(self) -> float:
        return _mean_of_defined(self.class_roc_auc)

    def _count(self, classes: np.ndarray) -> np.ndarray:
        return np.bincount(classes, minlength=self.classes)

    def _hits_over(self, totals: np.ndarray) -> np.ndarray:
        hits = self._count(self.labels[self.predictions == self.labels])
        return _ratio(hits, totals)


def _ratio(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    return np.divide(counts, totals, out=np.full(len(counts), np.nan), where=totals > 0)


def _mean_of_defined(values: np.ndarray) -> float:
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))
