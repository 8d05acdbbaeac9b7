"""All that `test` and `predict` need of a model, and how several models' answers are combined."""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from cudacnn.config import VoteOptions
from cudacnn.errors import Failure, InputError
from cudacnn.inference.voting import VoteTotals
from cudacnn.runs.calibration import HeldOutPredictions
from cudacnn.system.console import say

if TYPE_CHECKING:
    from cudacnn.data import Preprocessing
    from cudacnn.data.provenance import Provenance

Votes = Sequence[VoteOptions | None]  # one for each of several models


class Answers(NamedTuple):
    totals: VoteTotals  # calibrated
    novelty: np.ndarray  # of each image; over 1 if it is unknown, and 0 if the model cannot tell

    @property
    def unknown(self) -> np.ndarray:
        return self.novelty > 1

    def reordered(self, classes: np.ndarray) -> "Answers":
        """The same answers, with their columns in the order of those class indices."""
        fields = self.totals.fields.take(classes, 2)
        return Answers(VoteTotals(fields, self.totals.multilabel), self.novelty)

    @staticmethod
    def mean(parts: Sequence["Answers"]) -> "Answers":
        """Averages several models' answers for the same images."""
        if len(parts) == 1:
            return parts[0]
        fields = np.mean([part.totals.fields for part in parts], 0)
        novelties = np.array([part.novelty for part in parts])
        novelty = novelties.sum(0) / np.count_nonzero(novelties, 0).clip(1)
        return Answers(VoteTotals(fields, parts[0].totals.multilabel), novelty)


class Predictor(Protocol):
    """A checkpoint's `Model`, or an `ExportedModel`."""

    path: Path
    classes: tuple[str, ...]
    multilabel: bool
    preprocessing: "Preprocessing"
    vote: VoteOptions  # how it votes, when it is asked to
    batch_size: int

    @property
    def device(self) -> str:
        """What it runs on, in words for the user."""

    @property
    def is_best_of_run(self) -> bool:
        """Whether the validation split chose it among its run's epochs."""

    @property
    def thresholds(self) -> np.ndarray:
        """Its own threshold for each class, or NaN where it has none."""

    @property
    def class_weights(self) -> np.ndarray:
        """The weights that pick the label; all 1 if its probabilities allow for them already."""

    @property
    def provenance(self) -> "Provenance":
        """Where its data is, and which images it has seen."""

    def held_out_predictions(self) -> HeldOutPredictions:
        """What thresholds are chosen on. Raises InputError if it has none."""

    def views(self, vote: VoteOptions | None) -> int:
        """How many views of an image have a vote."""

    def answers(
        self,
        images: np.ndarray,
        rows: np.ndarray,
        vote: VoteOptions | None = None,
        quiet: bool = False,
        statistics: np.ndarray | None = None,
    ) -> Answers:
        """Answers for those rows of stored images, whose `pixel_statistics` may be given."""


def require_finite(model: Predictor, outputs: np.ndarray) -> None:
    if not np.isfinite(outputs).all():
        raise Failure(f"{model.path} gives outputs that are not finite")


def class_orders(models: Sequence[Predictor]) -> list[np.ndarray]:
    """For each model, its index of each of the first model's classes."""
    first, orders = models[0], []
    for model in models:
        paths = f"{first.path} and {model.path}"
        if set(model.classes) != set(first.classes):
            raise InputError(f"{paths} know different classes")
        if model.multilabel != first.multilabel:
            raise InputError(f"{paths} cannot vote together, since only one is multi-label")
        position = {name: index for index, name in enumerate(model.classes)}
        orders.append(np.array([position[name] for name in first.classes]))
    return orders


def votes_of(models: Sequence[Predictor], vote: bool, below: float | None) -> Votes:
    """Each model's options, or None for no vote. `below` asks for one, and replaces their own."""
    if below is None and not vote:
        return [None] * len(models)
    votes = [model.vote for model in models]
    if below is not None:
        if isinstance(below, bool) or not isinstance(below, Real) or not 0 < below <= 1:
            problem = "the probability to vote below must be a number above 0 and at most 1"
            raise InputError(f"{problem}, not `{below}`")
        votes = [each.model_copy(update={"below": float(below)}) for each in votes]
    if most_views(models, votes) == 1 and not any(isinstance(v.views, list) for v in votes):
        say(
            "There are no other views to vote with: this model has only one view of an image. "
            "A run has more if it trained with `augment` or lists `vote.views`; an export never has"
        )
    return votes


def most_views(models: Sequence[Predictor], votes: Votes) -> int:
    return max(model.views(vote) for model, vote in zip(models, votes, strict=True))
