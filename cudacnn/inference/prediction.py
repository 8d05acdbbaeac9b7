"""Labels new images with one model, or with several that vote."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from cudacnn.data.preprocessing.preparation import Image
from cudacnn.errors import Failure
from cudacnn.inference import novelty
from cudacnn.inference.chunks import Chunk, prepared_chunks
from cudacnn.inference.model import Model
from cudacnn.inference.predictor import Answers, Predictor, Votes, class_orders, most_views
from cudacnn.inference.thresholds import Decision
from cudacnn.system.console import say


@dataclass(frozen=True)
class Prediction:
    label: str  # the likeliest class, unless a threshold decides for another
    probabilities: dict[str, float]
    path: str | None = None  # None for an image in memory
    unknown: bool = False  # whether the image is unlike those of every class
    labels: list[str] | None = None  # from a multi-label model: all that reach their thresholds

    @property
    def probability(self) -> float:
        return self.probabilities[self.label]


def predict(
    models: Sequence[Predictor],
    images: Sequence[Image],
    votes: Votes,
    decide: Decision,
    failures: list[Failure] | None = None,
) -> Iterator[tuple[list[Prediction], Chunk]]:
    """Yields each chunk with its predictions. The first model's `vote.mode` counts any votes."""
    classes, orders = models[0].classes, class_orders(models)
    mode = models[0].vote.mode if any(votes) or len(models) > 1 else "soft"
    flagged = count = 0
    for chunk in prepared_chunks(models, images, failures, most_views(models, votes)):
        each, rows = [], np.arange(len(chunk.paths))
        voters = zip(models, orders, votes, chunk.pixels, chunk.statistics, strict=True)
        for model, order, vote, pixels, statistics in voters:
            own = model.answers(pixels, rows, vote, quiet=True, statistics=statistics)
            each.append(own.reordered(order))
        answers = Answers.mean(each)
        probabilities = decide.probabilities(answers.totals, mode)
        decided, unknown = decide(probabilities), answers.unknown.tolist()
        labels: Sequence[list[str] | None] = [None] * len(rows)
        if decide.multilabel:
            labels = [list(compress(classes, row)) for row in decided.tolist()]
            decided = probabilities.argmax(1)
        names = [classes[index] for index in decided.tolist()]
        by_class = [dict(zip(classes, row, strict=True)) for row in probabilities.tolist()]
        yield list(map(Prediction, names, by_class, chunk.paths, unknown, labels)), chunk
        flagged, count = flagged + sum(unknown), count + len(rows)
    if notice := novelty.change_notice(flagged, count):
        say(notice)


def embed(models: Sequence[Model], images: Sequence[Image]) -> np.ndarray:
    """Images x features: the input of each model's head, side by side."""
    chunks = [
        np.hstack([model.features(chunk.pixels[index]) for index, model in enumerate(models)])
        for chunk in prepared_chunks(models, images, None)
    ]
    width = sum(np.prod(model.network.shapes[model.head_input]) for model in models)
    return np.concatenate([np.zeros((0, width), np.float32), *chunks])
