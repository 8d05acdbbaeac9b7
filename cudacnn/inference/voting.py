"""Test-time augmentation: the views of an image, and how their predictions are combined."""

import itertools
from dataclasses import dataclass

import numpy as np

from cudacnn.config.schema import View, VoteMode, VoteOptions
from cudacnn.pipeline.transforms import InputTransform, rotations


@dataclass(frozen=True)
class VotingViews:
    """A VIEW record and a weight for each view. The evaluator fills in the records' `image`."""

    views: np.ndarray
    weights: np.ndarray

    @staticmethod
    def of(transform: InputTransform, vote: VoteOptions | None) -> "VotingViews":
        """Without `vote`, there is one view: the centre crop."""
        views = (vote.views or _views_of_augmentations(transform)) if vote else [View()]
        steps = np.array([[1, *1 / (1 + np.broadcast_to(v.scale, 2))] for v in views])
        steps[np.outer([v.flip for v in views], transform.mirror)] *= -1
        linear = rotations(np.array([v.rotate for v in views])) * steps[:, None, :]
        centres = transform.centre + np.array([[0, *v.shift] for v in views])
        return VotingViews(transform.views(linear, centres), np.array([v.weight for v in views]))


def _views_of_augmentations(transform: InputTransform) -> list[View]:
    """Every combination of the training augmentations, each either off or at one of its limits."""
    augment = transform.augment
    before = transform.crop[1:] // 2
    extremes = zip(
        -before - augment.shift, transform.crop[1:] - before + augment.shift, strict=True
    )
    shifts = dict.fromkeys([(0, 0), *itertools.product(*extremes)])
    scales, angles = (dict.fromkeys([0.0, -most, most]) for most in (augment.scale, augment.rotate))
    flips = [False, True] if augment.flip else [False]
    return [
        View(shift=[float(y), float(x)], flip=flip, scale=[tall, wide], rotate=angle)
        for (y, x), flip, tall, wide, angle in itertools.product(
            shifts, flips, scales, scales, angles
        )
    ]


@dataclass(frozen=True)
class VoteTotals:
    """Weighted means over heads, views and models, each images x classes."""

    probabilities: np.ndarray
    log_probabilities: np.ndarray
    votes: np.ndarray

    @staticmethod
    def of(logits: np.ndarray, weights: np.ndarray) -> "VoteTotals":
        """From logits of voters x images x classes, where a voter is one head on one view."""
        with np.errstate(invalid="ignore"):  # NaNs pass through, and the caller reports them
            shifted = logits - logits.max(2, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(2, keepdims=True))
        votes = logits.argmax(2)[..., None] == np.arange(logits.shape[2])
        shares = (weights / weights.sum()).astype(np.float32)
        return VoteTotals(
            *(np.einsum("v,vnk->nk", shares, each) for each in (np.exp(logs), logs, votes))
        )

    @staticmethod
    def joined(parts: list["VoteTotals"]) -> "VoteTotals":
        """Concatenates the totals of different images."""
        return VoteTotals(*map(np.concatenate, zip(*(part.fields for part in parts), strict=True)))

    @staticmethod
    def mean(parts: list["VoteTotals"]) -> "VoteTotals":
        """Averages several models' totals for the same images."""
        return VoteTotals(
            *(np.mean(each, 0) for each in zip(*(part.fields for part in parts), strict=True))
        )

    @property
    def fields(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.probabilities, self.log_probabilities, self.votes

    def reordered(self, classes: np.ndarray) -> "VoteTotals":
        """With the columns in the order of those class indices."""
        return VoteTotals(*(field[:, classes] for field in self.fields))

    def scores(self, mode: VoteMode = "soft") -> np.ndarray:
        """Images x classes. Each row sums to 1, and its largest entry is the prediction."""
        if mode == "soft":
            return self.probabilities
        if mode == "logits":
            weights = np.exp(self.log_probabilities - self.log_probabilities.max(1, keepdims=True))
        else:  # a majority vote, in which the scaled-down probabilities only break ties
            weights = self.votes.astype(float).round(5) + 1e-6 * self.probabilities.astype(float)
        return weights / weights.sum(1, keepdims=True)
