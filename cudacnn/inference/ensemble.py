"""Scores one model, or several together, on images that none of them has learned from."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cudacnn.config.schema import VoteMode
from cudacnn.data import DataSplit
from cudacnn.data.held_out import HeldOut, load_held_out, load_labelled
from cudacnn.data.samples import SPLITS, TEST
from cudacnn.errors import InputError
from cudacnn.inference.metrics import Scores, image_chunks
from cudacnn.inference.predictor import Answers, Predictor, Votes, class_orders, most_views
from cudacnn.inference.thresholds import Decision, decision_for, with_weighted_winner


class EnsembleScores(NamedTuple):
    each: list[Scores]
    together: Scores
    unknown: np.ndarray  # whether each image is flagged
    confidence: np.ndarray  # models x images: what a model's gate compares with `vote.below`


class EnsembleEvaluation:
    """Loads the images at `data`, or else the models' own `split`, as each model prepares them."""

    def __init__(
        self,
        models: Sequence[Predictor],
        data: Path | None,
        split: int = TEST,
        decide: Decision | None = None,
    ) -> None:
        self.models, self.classes = models, models[0].classes
        self._orders, self._decide = class_orders(models), decide or decision_for(models)
        found: list[HeldOut] = []
        for model in models:
            run = model.provenance
            found.append(
                load_labelled(data, run, self.classes)
                if data
                else load_held_out(run, self.classes, split)
            )
            if not np.array_equal(found[-1].split.digests, found[0].split.digests):
                problem = f"{models[0].path} and {model.path} have different {SPLITS[split]} splits"
                raise InputError(f"{problem}; name images that neither has seen with --data")
        self.splits = [each.split for each in found]
        self._left_out = [each.left_out for each in found]
        self.findings = list(found[0].findings)
        self.seen = np.logical_or.reduce([each.seen for each in found])  # by any of the models
        if self.seen.any():
            share = f"{self.seen.sum():,} of these {len(self.seen):,} images, or copies of them,"
            self.findings.append(f"{share} were used in training, which flatters the score")

    def scores(self, mode: VoteMode, votes: Votes | None = None) -> EnsembleScores:
        """Scores each model, and all together. Without `votes`, each has only the plain view."""
        return self._scores(self.splits, mode, votes or [None] * len(self.models))

    def left_out_scores(self, mode: VoteMode) -> Scores | None:
        """Scores the images that the data's own split lost, as copies of training images."""
        splits = [split for split in self._left_out if split]
        if len(splits) < len(self.models) or len({each.digests.tobytes() for each in splits}) > 1:
            return None
        return self._scores(splits, mode, [None] * len(splits)).together

    def _scores(self, splits: list[DataSplit], mode: VoteMode, votes: Votes) -> EnsembleScores:
        scores, unknown, confidence = [], [], []
        views = most_views(self.models, votes)
        for chunk in image_chunks(len(splits[0]), len(self.classes) * views):
            voters = zip(self.models, splits, self._orders, votes, strict=True)
            answers = [
                model.answers(split.images, split.rows[chunk], vote).reordered(order)
                for model, split, order, vote in voters
            ]
            mean, labels = Answers.mean(answers), splits[0].labels[chunk]
            probabilities = [
                with_weighted_winner(own.totals.scores(), model.class_weights[order])
                for own, model, order in zip(answers, self.models, self._orders, strict=True)
            ]
            probabilities.append(self._decide.probabilities(mean.totals, mode))
            scores.append([Scores.of(p, labels, self._decide(p)) for p in probabilities])
            unknown.append(mean.unknown)
            confidence.append([own.totals.confidence for own in answers])
        *each, together = map(Scores.joined, zip(*scores, strict=True))
        return EnsembleScores(each, together, np.concatenate(unknown), np.hstack(confidence))
