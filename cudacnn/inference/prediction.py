"""Labels new images with one model, or with several that vote."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cudacnn.data.preprocessing.preparation import Image
from cudacnn.errors import Failure
from cudacnn.inference.chunks import Prepared, prepared_chunks
from cudacnn.inference.model import Model, Votes, most_views
from cudacnn.inference.voting import VoteTotals


@dataclass(frozen=True)
class Prediction:
    label: str
    probabilities: dict[str, float]
    path: str | None = None  # None for an image in memory

    @property
    def probability(self) -> float:
        return self.probabilities[self.label]


def predict(
    models: Sequence[Model],
    images: Sequence[Image],
    votes: Votes,
    failures: list[Failure] | None = None,
) -> Iterator[tuple[Prediction, Prepared]]:
    """The first model's `vote.mode` combines models and views, as it does for `test`."""
    classes = models[0].classes
    orders = [model.class_order(models[0]) for model in models]
    mode = models[0].config.vote.mode if any(votes) or len(models) > 1 else "soft"
    for chunk in prepared_chunks(models, images, failures, most_views(models, votes)):
        totals = []
        for index, (model, order, vote) in enumerate(zip(models, orders, votes, strict=True)):
            stored = np.stack([each.pixels[index] for each in chunk])
            own = model.vote_totals(stored, np.arange(len(chunk)), vote, quiet=True)
            totals.append(own.reordered(order))
        for each, row in zip(chunk, VoteTotals.mean(totals).scores(mode), strict=True):
            probabilities = dict(zip(classes, row.tolist(), strict=True))
            yield Prediction(classes[row.argmax()], probabilities, each.path), each


def embed(models: Sequence[Model], images: Sequence[Image]) -> np.ndarray:
    """Images x features: the input of each model's head, side by side."""
    chunks = [
        np.hstack(
            [
                model.features(np.stack([each.pixels[index] for each in chunk]))
                for index, model in enumerate(models)
            ]
        )
        for chunk in prepared_chunks(models, images, None)
    ]
    width = sum(np.prod(model.network.shapes[model.head_input]) for model in models)
    return np.concatenate([np.zeros((0, width), np.float32), *chunks])
