"""Test-time augmentation: the views of an image, and how their predictions are combined."""

import itertools
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.config.schema import View, VoteMode, VoteOptions
from cudacnn.pipeline.transforms import InputTransform, rotations


class VotingViews(Struct, frozen=True):
    """A VIEW record and a weight for each view. The evaluator fills in the records' `image`.

    With a `gate`, these views are only for the images that are uncertain in the gate's view.
    """

    views: np.ndarray
    weights: np.ndarray
    gate: "ConfidenceGate | None" = None
    plain: int = 0  # the position of the centre crop, or of the first view if none is that

    @staticmethod
    def of(transform: InputTransform, vote: VoteOptions | None) -> "VotingViews":
        """The views that `vote` asks for or, without it, only the centre crop."""
        plain = VotingViews._of_views(transform, [View()])
        if not vote:
            return plain
        every = VotingViews._of_views(transform, _chosen_views(transform, vote))
        is_plain = every.views == plain.views
        if vote.below == 1 or is_plain.all():
            return replace(every, plain=int(is_plain.argmax()))
        share = float(every.weights[is_plain].sum() / every.weights.sum())
        gate = ConfidenceGate(plain, vote.below, share)
        return VotingViews(every.views[~is_plain], every.weights[~is_plain], gate)

    @staticmethod
    def _of_views(transform: InputTransform, views: list[View]) -> "VotingViews":
        steps = np.array([[1, *1 / (1 + np.broadcast_to(v.scale, 2))] for v in views])
        steps[np.outer([v.flip for v in views], transform.mirror)] *= -1
        planes = rotations(np.array([v.rotate for v in views])) * steps[:, None, 1:]
        centres = transform.centre + np.array([[0, *v.shift] for v in views])
        records = transform.views(steps[:, 0], planes, centres)
        return VotingViews(records, np.array([v.weight for v in views]))

    @property
    def count(self) -> int:
        """How many views have a vote."""
        return len(self.views) + bool(self.gate and self.gate.share)


class ConfidenceGate(Struct, frozen=True):
    """An image is put to the vote only if its top probability in the plain view is below `below`.

    That depends on no other image, so a prediction is the same whatever is scored with it.
    """

    plain: VotingViews
    below: float
    share: float  # the plain view's part of a vote, in which its result is reused

    def uncertain(self, plain: "VoteTotals") -> np.ndarray:
        """The positions of the images to vote on."""
        return np.flatnonzero(is_uncertain(plain.confidence, self.below))

    def add_votes(self, totals: "VoteTotals", uncertain: np.ndarray, others: "VoteTotals") -> None:
        """Adds the other views' totals for those images into the plain view's, in place."""
        own = self.share * totals.fields[:, uncertain]
        totals.fields[:, uncertain] = own + (1 - self.share) * others.fields


def is_uncertain(confidence: np.ndarray, below: float | np.ndarray) -> np.ndarray:
    """Whether to vote on each image. A threshold of 1 takes even a probability of 1."""
    return (confidence < below) | (below == 1)


def _chosen_views(transform: InputTransform, vote: VoteOptions) -> list[View]:
    if isinstance(vote.views, list):
        return vote.views
    views = _combinations(transform) if vote.views else _one_at_a_time(transform)
    flips = [False, True] if transform.augment.flip else [False]
    return [view.model_copy(update={"flip": flip}) for view in views for flip in flips]


def _one_at_a_time(transform: InputTransform) -> list[View]:
    """The centre, with a third of the weight, and each augmentation alone at each of its limits.

    Several limits at once give views that training seldom draws, which vote worse.
    """
    scale, angle = transform.augment.scale, transform.augment.rotate
    rows, columns = _shift_limits(transform)
    if (scale or angle) and not any(rows + columns):  # these move the pixels too
        rows = columns = [-1.0, 1.0]
    views = [
        *(View(shift=[y, 0.0]) for y in rows if y),
        *(View(shift=[0.0, x]) for x in columns if x),
        *(View(scale=[by, 0.0]) for by in (-scale, scale) if by),
        *(View(scale=[0.0, by]) for by in (-scale, scale) if by),
        *(View(rotate=by) for by in (-angle, angle) if by),
    ]
    return [View(weight=len(views) / 2 or 1.0), *views]


def _combinations(transform: InputTransform) -> list[View]:
    """CUDA-CNN's views: every combination of the augmentations, each off or at a limit."""
    augment = transform.augment
    shifts = dict.fromkeys([(0.0, 0.0), *itertools.product(*_shift_limits(transform))])
    scales, angles = (dict.fromkeys([0.0, -most, most]) for most in (augment.scale, augment.rotate))
    return [
        View(shift=list(shift), scale=[tall, wide], rotate=angle)
        for shift, tall, wide, angle in itertools.product(shifts, scales, scales, angles)
    ]


def _shift_limits(transform: InputTransform) -> list[list[float]]:
    """The least and the greatest offset from the centre crop in training: of rows, of columns."""
    shift, crops = transform.augment.shift, transform.crop[1:]
    return [[float(-(crop // 2) - shift), float(crop - crop // 2 + shift)] for crop in crops]


class VoteTotals(Struct, frozen=True):
    """Weighted means over heads, views and models."""

    fields: np.ndarray  # 3 x images x classes: the probabilities, the logits and the votes
    multilabel: bool = False  # each class has a sigmoid of its own, in place of one softmax

    @staticmethod
    def of(logits: np.ndarray, weights: np.ndarray, multilabel: bool = False) -> "VoteTotals":
        """Averages logits of voters x images x classes, where a voter is one head on one view."""
        with np.errstate(invalid="ignore"):  # NaNs pass through, and the caller reports them
            if multilabel:
                each = np.array([_sigmoid(logits), logits, logits > 0])
            else:
                # `argmax` is far quicker than `max` over a few classes.
                is_top = logits.argmax(2, keepdims=True) == np.arange(logits.shape[2])
                shifted = logits - logits[is_top].reshape(len(logits), -1, 1)
                logs = shifted - np.log(np.exp(shifted).sum(2, keepdims=True))
                each = np.array([np.exp(logs), logs, is_top])
        if len(weights) == 1:
            return VoteTotals(each[:, 0], multilabel)
        shares = (weights / weights.sum()).astype(np.float32)
        return VoteTotals(np.einsum("v,fvnk->fnk", shares, each), multilabel)

    @staticmethod
    def joined(parts: Sequence["VoteTotals"]) -> "VoteTotals":
        """Concatenates the totals of different images."""
        if len(parts) == 1:
            return parts[0]
        return VoteTotals(np.concatenate([part.fields for part in parts], 1), parts[0].multilabel)

    @property
    def probabilities(self) -> np.ndarray:
        return self.fields[0]

    def __len__(self) -> int:
        return self.fields.shape[1]

    def select(self, images: np.ndarray) -> "VoteTotals":
        return VoteTotals(self.fields[:, images], self.multilabel)

    @property
    def confidence(self) -> np.ndarray:
        """Each image's top probability or, with several labels, that of its least certain."""
        if self.multilabel:
            return np.maximum(self.probabilities, 1 - self.probabilities).min(1)
        return self.probabilities.max(1)

    def scores(self, mode: VoteMode = "soft") -> np.ndarray:
        """The vote's result, as images x classes. With one label, each row sums to 1.

        Several labels are decided by thresholds on probabilities, so their votes are not counted.
        """
        probabilities, logits, votes = self.fields
        if self.multilabel and mode == "logits":
            return _sigmoid(logits)
        if self.multilabel or mode == "soft":
            return probabilities
        if mode == "logits":
            weights = np.exp(logits - logits.max(1, keepdims=True))
        else:  # a majority vote, in which the scaled-down probabilities only break ties
            weights = votes.astype(float).round(5) + 1e-6 * probabilities.astype(float)
        return weights / weights.sum(1, keepdims=True)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    """A sigmoid that is NaN for an infinite logit, as a softmax is, so an overflow is noticed."""
    return np.exp(-np.logaddexp(0, -logits)) + 0 * logits
