"""Each image's prediction by a model that did not train on it, to find the wrong labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from msgspec import Struct

from cudacnn.data import DataSplit
from cudacnn.inference.ensemble import EnsembleEvaluation
from cudacnn.inference.metrics import Scores, label_names
from cudacnn.inference.model import Model
from cudacnn.system.files import write_csv

COLUMNS = ("path", "label", "prediction", "probability", "label_probability", "fold")
TEST_FOLD = 0


class OutOfFold(Struct, frozen=True):
    """The scored images of all folds, with the likeliest wrong labels first."""

    split: DataSplit
    scores: Scores
    folds: np.ndarray  # each image's, from 1, or TEST_FOLD

    @classmethod
    def predict(cls, models: list[Model], held_out: Sequence[DataSplit], with_test: bool) -> Self:
        """Each model labels its own fold. All of them vote on the test split, if it is wanted."""
        splits, folds = list(held_out), list(range(1, len(models) + 1))
        parts = [*map(Model.validation_scores, models, splits)]
        if with_test:
            evaluation = EnsembleEvaluation(models, None)
            splits.append(evaluation.splits[0])
            parts.append(evaluation.scores("soft").together)
            folds.append(TEST_FOLD)
        scores = Scores.joined(parts)
        order = np.lexsort((scores.label_probability, scores.correct))
        of_image = np.repeat(folds, [len(split) for split in splits])
        return cls(DataSplit.joined(splits).select(order), scores.select(order), of_image[order])

    @property
    def fold_scores(self) -> list[Scores]:
        return [self.scores.select(self.folds == fold) for fold in range(1, self.folds.max() + 1)]

    @property
    def disagreements(self) -> int:
        """How many rows have a prediction that is not their label. They are the first ones."""
        return int((~self.scores.correct).sum())

    def write_csv(self, path: Path, classes: Sequence[str]) -> None:
        """Writes a row for each image. One from an array has its index for a path."""
        scores = self.scores
        rows = zip(
            self.split.paths or self.split.rows.tolist(),
            label_names(scores.labels, classes),
            label_names(scores.predictions, classes),
            scores.confidence.astype(float).round(6).tolist(),
            scores.label_probability.astype(float).round(6).tolist(),
            ("test" if fold == TEST_FOLD else fold for fold in self.folds.tolist()),
            strict=True,
        )
        write_csv(path, [COLUMNS, *rows])
