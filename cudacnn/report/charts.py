"""What the template needs to draw a confusion matrix and precision-recall curves."""

import math
from typing import NamedTuple

import numpy as np

from cudacnn.inference.metrics import Scores
from cudacnn.report.pictures import shaded

PAIRS = 10
LABELLED_CLASSES = 20  # past this, a confusion matrix has no room for names and counts
MAX_CELLS = 224  # along a side; any more would be thinner than a pixel or two
COLOURS = ("#1f6feb", "#cf222e", "#1a7f37", "#bc4c00", "#8250df", "#1b7c83", "#bf3989", "#59636e")
MAX_POINTS = 150


class Confusion(NamedTuple):
    pairs: list[tuple[int, int, int]]  # the commonest mistakes: label, prediction and count
    counts: list[list[int]] | None  # the matrix, if it is small
    picture: str | None  # or else the share of each true class, as a data URI


class Line(NamedTuple):
    """One class's precision against its recall, in percent."""

    column: int  # the class
    colour: str
    average_precision: float
    points: str  # as SVG lists them
    decided: tuple[float, float] | None  # the point that the predictions give


def confusion(scores: Scores) -> Confusion:
    """The confusion matrix. Past MAX_CELLS classes, a pixel shows its block's largest share."""
    pairs, counts = np.unique(
        scores.labels.astype(np.int64) * scores.classes + scores.predictions, return_counts=True
    )
    cells = np.array(np.divmod(pairs, scores.classes))
    errors = np.flatnonzero(cells[0] != cells[1])
    commonest = errors[np.argsort(-counts[errors], kind="stable")[:PAIRS]]
    listed = [(cells[0, error], cells[1, error], counts[error]) for error in commonest]
    if scores.classes <= LABELLED_CLASSES:
        dense = np.zeros((scores.classes, scores.classes), int)
        dense[*cells] = counts
        return Confusion(listed, dense.tolist(), None)
    side = math.ceil(scores.classes / MAX_CELLS)
    blocks = np.zeros((math.ceil(scores.classes / side),) * 2)
    np.maximum.at(blocks, tuple(cells // side), counts / scores.support[cells[0]])
    return Confusion(listed, None, shaded(np.sqrt(blocks)))


def precision_recall(scores: Scores) -> list[Line]:
    """A line for each class or, if there are many, for those of the lowest average precision."""
    areas, recall, precision = scores.class_average_precision, scores.recall, scores.precision
    lines = []
    worst = sorted(scores.curves, key=lambda index: areas[index])[: len(COLOURS)]
    for index, colour in zip(sorted(worst), COLOURS, strict=False):
        curve = scores.curves[index]
        # Each step of the line ends where the recall grows, as in the average precision.
        grows = np.flatnonzero(np.diff(curve.hits, prepend=0))
        ends = grows[::-1][:: math.ceil(len(grows) / MAX_POINTS)][::-1]
        across = np.append(0, curve.recall[ends]).repeat(2)[1:-1]
        steps = zip(100 * across, 100 * curve.precision[ends].repeat(2), strict=True)
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in steps)
        decided = (100 * recall[index], 100 * precision[index]) if scores.predicted[index] else None
        lines.append(Line(index, colour, areas[index], points, decided))
    return lines
