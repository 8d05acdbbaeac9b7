"""The views that vote, and the count of their votes."""

import itertools
from dataclasses import dataclass

import numpy as np

from cudacnn.config.schema import View, VoteMode, VoteOptions
from cudacnn.pipeline.transforms import Frame, rotations


@dataclass(frozen=True)
class Ballot:
    """VIEW records, with the image left open, and each one's weight."""

    views: np.ndarray
    weights: np.ndarray

    @staticmethod
    def of(frame: Frame, vote: VoteOptions | None) -> "Ballot":
        """With no `vote`, just the plain view."""
        views = (vote.views or _following(frame)) if vote else [View()]
        steps = np.array([[1, *1 / (1 + np.broadcast_to(v.scale, 2))] for v in views])
        steps[np.outer([v.flip for v in views], frame.mirror)] *= -1
        linear = rotations(np.array([v.rotate for v in views])) * steps[:, None, :]
        centres = frame.centre + np.array([[0, *v.shift] for v in views])
        return Ballot(frame.views(linear, centres), np.array([v.weight for v in views]))


def _following(frame: Frame) -> list[View]:
    """Each augmentation that is on, at its extremes and at rest, in every combination."""
    augment = frame.augment
    before = frame.crop[1:] // 2
    extremes = zip(-before - augment.shift, frame.crop[1:] - before + augment.shift, strict=True)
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
class Tally:
    """Weighted means over heads, views and models, each images x classes."""

    probabilities: np.ndarray
    log_probabilities: np.ndarray
    votes: np.ndarray

    @staticmethod
    def of(logits: np.ndarray, weights: np.ndarray) -> "Tally":
        """From voters x images x classes."""
        with np.errstate(invalid="ignore"):  # a NaN stays one, for the caller to find
            shifted = logits - logits.max(2, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(2, keepdims=True))
        votes = logits.argmax(2)[..., None] == np.arange(logits.shape[2])
        shares = (weights / weights.sum()).astype(np.float32)
        return Tally(
            *(np.einsum("v,vnk->nk", shares, each) for each in (np.exp(logs), logs, votes))
        )

    @staticmethod
    def joined(tallies: list["Tally"]) -> "Tally":
        """Of different images."""
        return Tally(*map(np.concatenate, zip(*(t.fields for t in tallies), strict=True)))

    @staticmethod
    def mean(tallies: list["Tally"]) -> "Tally":
        """Of different models."""
        return Tally(*(np.mean(each, 0) for each in zip(*(t.fields for t in tallies), strict=True)))

    @property
    def fields(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.probabilities, self.log_probabilities, self.votes

    def scores(self, mode: VoteMode = "soft") -> np.ndarray:
        """Each row sums to 1, and its largest entry is the answer."""
        if mode == "soft":
            return self.probabilities
        if mode == "logits":
            odds = np.exp(self.log_probabilities - self.log_probabilities.max(1, keepdims=True))
        else:  # probabilities are too faint here to do more than break ties
            odds = self.votes.astype(float).round(5) + 1e-6 * self.probabilities.astype(float)
        return odds / odds.sum(1, keepdims=True)
