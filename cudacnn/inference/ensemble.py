"""Scores one model, or several together, on images that none of them has learned from."""

from pathlib import Path

import numpy as np

from cudacnn.config.schema import VoteMode
from cudacnn.data import DataSplit, load_labelled, load_test_split
from cudacnn.errors import InputError
from cudacnn.inference.metrics import Scores, image_chunks
from cudacnn.inference.model import Model
from cudacnn.inference.voting import VoteTotals
from cudacnn.runs.checkpoint import HELD_OUT, SEEN


class EnsembleEvaluation:
    """On `data`, or else on the models' own test split. Each model prepares the images its way."""

    def __init__(self, models: list[Model], data: Path | None, batch: int | None = None) -> None:
        self.models, self.batch, self.classes = models, batch, models[0].classes
        first = models[0].checkpoint.path
        self.splits: list[DataSplit] = []
        for model in models:
            if set(model.classes) != set(self.classes):
                raise InputError(f"{first} and {model.checkpoint.path} know different classes")
            split, findings = (
                load_labelled(data, model.preprocessing, self.classes)
                if data
                else load_test_split(model.config.data, model.preprocessing, self.classes)
            )
            self.splits.append(split)
            if not np.array_equal(split.digests, self.splits[0].digests):
                problem = f"{first} and {model.checkpoint.path} have different test splits"
                raise InputError(f"{problem}; name images that neither has seen with --data")
        self.findings = list(findings)
        if not data:
            self._drop_newly_leaked()
        self.seen = int(self._among(SEEN).sum())
        if self.seen:
            share = f"{self.seen:,} of these {len(self.splits[0]):,} images"
            self.findings.append(f"{share} were used in training, which flatters the score")

    def _among(self, digests: str) -> np.ndarray:
        known = np.concatenate([model.checkpoint.arrays[digests] for model in self.models])
        return np.isin(self.splits[0].digests, known)

    def _drop_newly_leaked(self) -> None:
        """Once files are added or removed, a split that is carved again holds other images."""
        leaked = self._among(SEEN) & ~self._among(HELD_OUT)
        if leaked.all():
            raise InputError("the data has changed, and all of its test split was used in training")
        if leaked.any():
            self.splits = [split.select(~leaked) for split in self.splits]
            self.findings.append(
                f"the data has changed: left out {leaked.sum():,} images that were used in training"
            )

    def scores(self, vote: bool, mode: VoteMode) -> tuple[list[Scores], Scores]:
        """Of each model, and of all together."""
        views = max(len(model.voting(vote).views) for model in self.models)
        chunks = image_chunks(len(self.splits[0]), len(self.classes) * views)
        orders = [_positions(self.classes, model.classes) for model in self.models]
        scored = [self._chunk_scores(chunk, orders, vote, mode) for chunk in chunks]
        *each, together = map(Scores.joined, zip(*scored, strict=True))
        return each, together

    def _chunk_scores(
        self, chunk: np.ndarray, orders: list[np.ndarray], vote: bool, mode: VoteMode
    ) -> list[Scores]:
        """Of each model, and last of all together."""
        totals = []
        for model, split, order in zip(self.models, self.splits, orders, strict=True):
            own = model.vote_totals(split.images, split.rows[chunk], vote, self.batch)
            totals.append(VoteTotals(*(field[:, order] for field in own.fields)))
        answers = [*(own.scores() for own in totals), VoteTotals.mean(totals).scores(mode)]
        return [Scores.of(answer, self.splits[0].labels[chunk]) for answer in answers]


def _positions(names: tuple[str, ...], among: tuple[str, ...]) -> np.ndarray:
    position = {name: index for index, name in enumerate(among)}
    return np.array([position[name] for name in names])
