"""Accuracy, loss and the other metrics of a classifier's predictions."""

import functools
import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

Z_95 = 1.959964
CHUNK_VALUES = 1 << 22
MAX_CLASSES_FOR_AUC = 256  # ROC AUC needs every image's probability for every class
CALIBRATION_BINS = 10


def image_chunks(images: int, values_per_image: int) -> list[np.ndarray]:
    """Splits range(images) evenly, so that an images x classes array stays small for each part.

    With 100,000 classes and as many images, the whole of such an array would take 40 GB.
    """
    count = math.ceil(images / max(CHUNK_VALUES // values_per_image, 1))
    return np.array_split(np.arange(images), max(count, 1))


def is_at_chance(score: float, chance: float, images: int) -> bool:
    """Whether a score is within two standard errors of guessing, or less if images are few."""
    return score <= chance + min(2 * math.sqrt(chance * (1 - chance) / images), (1 - chance) / 4)


def wilson_interval(share: float, images: int) -> tuple[float, float]:
    """The 95% interval for a share of that many images, or NaNs for none."""
    if not images:
        return math.nan, math.nan
    pull = Z_95**2 / images
    spread = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = (float(share + pull / 2 + sign * spread) / (1 + pull) for sign in (-1, 1))
    return max(float(low), 0.0), min(float(high), 1.0)


class Curve(NamedTuple):
    """One class's precision and recall at each threshold, from the highest to the lowest."""

    probabilities: np.ndarray  # the distinct ones
    taken: np.ndarray  # how many images have at least that probability
    hits: np.ndarray  # how many of those are of the class

    @staticmethod
    def of(probabilities: np.ndarray, is_positive: np.ndarray) -> "Curve":
        order = np.argsort(-probabilities)
        last = np.flatnonzero(np.diff(probabilities[order], append=-1))
        return Curve(probabilities[order[last]], last + 1, is_positive[order].cumsum()[last])

    @property
    def precision(self) -> np.ndarray:
        return self.hits / self.taken

    @property
    def recall(self) -> np.ndarray:
        return self.hits / self.hits[-1]

    @property
    def average_precision(self) -> float:
        return float((np.diff(self.recall, prepend=0) * self.precision).sum())


class Scores(Struct, frozen=True, dict=True):
    """Keeps a few numbers for each image. Per-class metrics are NaN where they would be 0 / 0."""

    classes: int
    labels: np.ndarray
    predictions: np.ndarray
    confidence: np.ndarray  # the prediction's probability
    label_probability: np.ndarray
    label_rank: np.ndarray  # from 1; a tie counts against the label
    probabilities: np.ndarray  # images x classes, or images x 0 past MAX_CLASSES_FOR_AUC

    @staticmethod
    def of(
        probabilities: np.ndarray, labels: np.ndarray, predictions: np.ndarray | None = None
    ) -> "Scores":
        """Scores probabilities of images x classes. `predictions` default to the likeliest."""
        if labels.ndim == 2:
            return MultiLabelScores.of(probabilities, labels, predictions)
        images = np.arange(len(labels))
        predictions = probabilities.argmax(1) if predictions is None else predictions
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
        """Concatenates the scores of different images."""
        _, *columns = zip(*map(astuple, parts), strict=True)
        return type(parts[0])(parts[0].classes, *map(np.concatenate, columns))

    def select(self, images: np.ndarray) -> Self:
        """Keeps the images that a mask or an array of positions picks."""
        return type(self)(self.classes, *(column[images] for column in astuple(self)[1:]))

    @property
    def multilabel(self) -> bool:
        return self.labels.ndim == 2

    @property
    def correct(self) -> np.ndarray:
        return self.predictions == self.labels

    @property
    def accuracy(self) -> float:
        return float(self.correct.mean())

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.accuracy, len(self.labels))

    @property
    def loss(self) -> float:
        return float(-np.log(self.label_probability.astype(float).clip(1e-30)).mean())

    @property
    def calibration_error(self) -> float:
        """The expected calibration error: the mean gap between confidence and accuracy, by bin."""
        return _calibration_error(self.confidence, self.correct)

    def top(self, k: int) -> float:
        return float((self.label_rank <= k).mean())

    @functools.cached_property
    def support(self) -> np.ndarray:
        """How many images are of each class."""
        return self._count(self.labels)

    @functools.cached_property
    def predicted(self) -> np.ndarray:
        """How many images are taken for each class."""
        return self._count(self.predictions)

    @functools.cached_property
    def hits(self) -> np.ndarray:
        """How many images are rightly taken for each class."""
        return self._count(self.labels[self.correct])

    @property
    def recall(self) -> np.ndarray:
        return _ratio(self.hits, self.support)

    @property
    def precision(self) -> np.ndarray:
        return _ratio(self.hits, self.predicted)

    @property
    def recall_intervals(self) -> list[tuple[float, float]]:
        return [*map(wilson_interval, self.recall, self.support)]

    @property
    def precision_intervals(self) -> list[tuple[float, float]]:
        return [*map(wilson_interval, self.precision, self.predicted)]

    @property
    def class_f1(self) -> np.ndarray:
        return _ratio(2 * self.hits, self.support + self.predicted)

    @property
    def balanced_accuracy(self) -> float:
        return _mean_of_defined(self.recall)

    @property
    def chance(self) -> float:
        """The balanced accuracy of the same predictions, shuffled among the images."""
        present = self.support > 0
        return float(present[self.predictions].mean() / present.sum())

    @property
    def f1(self) -> float:
        return _mean_of_defined(self.class_f1)

    @property
    def class_specificity(self) -> np.ndarray:
        """The share of the other classes' images that is not taken for this class."""
        others = len(self.labels) - self.support
        return _ratio(others - (self.predicted - self.hits), others)

    @property
    def specificity(self) -> float:
        return _mean_of_defined(self.class_specificity[self.support > 0])

    @functools.cached_property
    def curves(self) -> dict[int, Curve]:
        """The curve of each class that has images, if every probability was kept."""
        return {
            index: Curve.of(column, self._is_of(index))
            for index, column in enumerate(self.probabilities.T)
            if self.support[index]
        }

    @property
    def class_average_precision(self) -> np.ndarray:
        areas = np.full(self.classes, np.nan)
        areas[list(self.curves)] = [curve.average_precision for curve in self.curves.values()]
        return areas

    @property
    def mean_average_precision(self) -> float:
        return _mean_of_defined(self.class_average_precision)

    @property
    def class_roc_auc(self) -> np.ndarray:
        """The ROC AUC of each class against the rest. A tie counts as half."""
        areas = np.full(self.classes, np.nan)
        for index, curve in self.curves.items():
            if (false_alarms := curve.taken - curve.hits)[-1]:
                rates = np.append(0, false_alarms / false_alarms[-1])
                areas[index] = np.trapezoid(np.append(0, curve.recall), rates)
        return areas

    @property
    def roc_auc(self) -> float:
        return _mean_of_defined(self.class_roc_auc)

    def _count(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=self.classes)

    def _is_of(self, index: int) -> np.ndarray:
        return self.labels == index


class MultiLabelScores(Scores, frozen=True):
    """Scores of several labels an image. `labels` and `predictions` are images x classes of bool.

    An image is correct if all its labels are. Its `confidence` and `label_probability` are those of
    its weakest label.
    """

    @staticmethod
    def of(
        probabilities: np.ndarray, labels: np.ndarray, predictions: np.ndarray | None = None
    ) -> "MultiLabelScores":
        predictions = probabilities >= 0.5 if predictions is None else predictions
        confidence, of_labels = (
            probability_of(each, probabilities).min(1) for each in (predictions, labels)
        )
        unranked = np.zeros((len(labels), 0), int)
        return MultiLabelScores(
            labels.shape[1], labels, predictions, confidence, of_labels, unranked, probabilities
        )

    @property
    def correct(self) -> np.ndarray:
        return (self.predictions == self.labels).all(1)

    @property
    def loss(self) -> float:
        """The binary cross-entropy, summed over the labels."""
        right = probability_of(self.labels, self.probabilities.astype(float))
        return float(-np.log(right.clip(1e-30)).sum(1).mean())

    @property
    def calibration_error(self) -> float:
        return _calibration_error(self.probabilities.ravel(), self.labels.ravel())

    @functools.cached_property
    def hits(self) -> np.ndarray:
        return self._count(self.labels & self.predictions)

    @property
    def balanced_accuracy(self) -> float:
        return _mean_of_defined((self.recall + self.class_specificity) / 2)

    @property
    def chance(self) -> float:
        return 0.5

    def _count(self, labels: np.ndarray) -> np.ndarray:
        return labels.sum(0)

    def _is_of(self, index: int) -> np.ndarray:
        return self.labels[:, index]


def probability_of(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The probability that each label is present, or absent, as the boolean `labels` has it."""
    return np.where(labels, probabilities, 1 - probabilities)


def label_names(labels: np.ndarray, classes: Sequence[str], separator: str = ";") -> list[str]:
    """Each image's class, or its labels as one text."""
    if labels.ndim == 1:
        return [classes[index] for index in labels.tolist()]
    return [separator.join(compress(classes, row)) for row in labels.tolist()]


def _calibration_error(claimed: np.ndarray, happened: np.ndarray) -> float:
    bins = (claimed * CALIBRATION_BINS).astype(int).clip(0, CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, claimed.astype(float) - happened)).sum() / len(claimed))


def _ratio(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    return np.divide(counts, totals, out=np.full(len(counts), np.nan), where=totals > 0)


def _mean_of_defined(values: np.ndarray) -> float:
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))
