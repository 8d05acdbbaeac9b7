"""The views that vote, and the count of their votes."""

import itertools
from dataclasses import dataclass

import numpy as np

from cudacnn.config.schema import View, VoteMode, VoteOptions
from cudacnn.pipeline.transforms import InputTransform, rotations


@dataclass(frozen=True)
class VotingViews:
    """VIEW records, with the image left open, and each one's weight."""

    views: np.ndarray
    weights: np.ndarray

    @staticmethod
    def of(transform: InputTransform, vote: VoteOptions | None) -> "VotingViews":
        """With no `vote`, just the plain view."""
        views = (vote.views or _following(transform)) if vote else [View()]
        steps = np.array([[1, *1 / (1 + np.broadcast_to(v.scale, 2))] for v in views])
        steps[np.outer([v.flip for v in views], transform.mirror)] *= -1
        linear = rotations(np.array([v.rotate for v in views])) * steps[:, None, :]
        centres = transform.centre + np.array([[0, *v.shift] for v in views])
        return VotingViews(transform.views(linear, centres), np.array([v.weight for v in views]))


def _following(transform: InputTransform) -> list[View]:
    """Each augmentation that is on, at its extremes and at rest, in every combination."""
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
        """From voters x images x classes."""
        with np.errstate(invalid="ignore"):  # a NaN stays one, for the caller to find
            shifted = logits - logits.max(2, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(2, keepdims=True))
        votes = logits.argmax(2)[..., None] == np.arange(logits.shape[2])
        shares = (weights / weights.sum()).astype(np.float32)
        return VoteTotals(
            *(np.einsum("v,vnk->nk", shares, each) for each in (np.exp(logs), logs, votes))
        )

    @staticmethod
    def joined(all_totals: list["VoteTotals"]) -> "VoteTotals":
        """Of different images."""
        return VoteTotals(*map(np.concatenate, zip(*(t.fields for t in all_totals), strict=True)))

    @staticmethod
    def mean(all_totals: list["VoteTotals"]) -> "VoteTotals":
        """Of different models."""
        return VoteTotals(
            *(np.mean(each, 0) for each in zip(*(t.fields for t in all_totals), strict=True))
        )

    @property
    def fields(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.probabilities, self.log_probabilities, self.votes

    def reordered(self, classes: np.ndarray) -> "VoteTotals":
        return VoteTotals(*(field[:, classes] for field in self.fields))

    def scores(self, mode: VoteMode = "soft") -> np.ndarray:
        """Each row sums to 1, and its largest entry is the answer."""
        if mode == "soft":
            return self.probabilities
        if mode == "logits":
            odds = np.exp(self.log_probabilities - self.log_probabilities.max(1, keepdims=True))
        else:  # probabilities are too faint here to do more than break ties
            odds = self.votes.astype(float).round(5) + 1e-6 * self.probabilities.astype(float)
        return odds / odds.sum(1, keepdims=True)
