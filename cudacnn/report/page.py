"""Gathers the report's parts. Users' names reach only the template, which escapes them."""

import functools
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from cudacnn.data import Dataset, DataSplit
from cudacnn.inference.metrics import Scores
from cudacnn.inference.model import Model
from cudacnn.inference.out_of_fold import TEST_FOLD, OutOfFold
from cudacnn.report import diagram, pictures
from cudacnn.report.activation_maps import ActivationMap
from cudacnn.report.curves import curves
from cudacnn.runs.history import Row
from cudacnn.system.console import duration, printable, quantity
from cudacnn.system.files import replace_file

MISTAKES, SUSPECTS, PAIRS = 12, 36, 10
LABELLED_CLASSES = 20  # past this, a confusion matrix has no room for names and counts
LISTED_CLASSES = 1000


@dataclass(frozen=True)
class Mistake:
    source: str
    label: str
    answer: str
    probability: float
    picture: str
    heat: str | None


@dataclass(frozen=True)
class Scored:
    """The images that a report is about."""

    name: str  # of the split, or "given"
    split: DataSplit
    scores: Scores
    warnings: Sequence[str] = ()
    voters: Sequence[Path] = ()  # where several models gave the scores
    voted_images: int | None = None  # how many were scored from several views, in a vote
    data: Path | None = None  # where the images are, if not in the run's own data


def write_report(
    path: Path, model: Model, dataset: Dataset, history: list[Row], scores: Scores | None = None
) -> None:
    """`scores` are the model's on the validation split, if training still has them."""
    splits = {"validation": dataset.validation, "test": dataset.test, "training": dataset.train}
    split_name, split = next((name, split) for name, split in splits.items() if split)
    if dataset.validation and (model.calibration.held_out or not scores):
        scores = model.validation_scores(split)
    scored = Scored(split_name, split, scores or model.scores(split))
    write_page(path, model, scored, [history], dataset)


def write_folds_report(path: Path, models: list[Model], dataset: Dataset, folds: OutOfFold) -> None:
    in_fold = folds.folds != TEST_FOLD
    scored = Scored("out-of-fold", folds.split.select(in_fold), folds.scores.select(in_fold))
    histories = [model.checkpoint.record.progress.history for model in models]
    write_page(path, models[0], scored, histories, dataset, folds)


def write_page(
    path: Path,
    model: Model,
    scored: Scored,
    histories: list[list[Row]],
    dataset: Dataset | None = None,
    folds: OutOfFold | None = None,
) -> None:
    """`histories` has one run's rows, or each fold's."""
    split, scores = scored.split, scored.scores
    activation_map = ActivationMap(model.network, model.checkpoint.arrays, model.backend)
    epoch, data = model.checkpoint.record.progress.epoch, model.config.data
    if folds:  # no heat maps, since the reader is checking the labels
        first = np.arange(min(folds.disagreements, SUSPECTS))
        mistakes = _mistakes(model, folds.split, folds.scores, first, None)
    else:
        wrong = np.flatnonzero(scores.predictions != scores.labels)
        worst = wrong[np.argsort(-scores.confidence[wrong], kind="stable")[:MISTAKES]]
        mistakes = _mistakes(model, split, scores, worst, activation_map)
    page = _template().render(
        record=model.checkpoint.record,
        checkpoint=model.checkpoint.path.name,
        device=model.backend.description,
        network=model.network,
        classes=model.classes,
        dataset=dataset,
        histories=histories,
        folds=folds,
        relative=functools.partial(_relative, places=[scored.data, data.images, data.path]),
        scored=scored,
        split_name=scored.name,
        scores=scores,
        metric=model.config.train.metric,
        listed_classes=_listed_classes(scores),
        curves=curves(histories, epoch),
        diagram=diagram.draw(model.network, model.config.layers),
        filters=pictures.first_filters(model.network, model.checkpoint.arrays),
        mapped_layers=activation_map.layers,
        mistakes=mistakes,
        **_confusion(scores),
    )
    replace_file(path, page.encode(errors="backslashreplace"))


def _mistakes(
    model: Model,
    split: DataSplit,
    scores: Scores,
    samples: np.ndarray,
    activation_map: ActivationMap | None,
) -> list[Mistake]:
    confidence, preprocessing = scores.confidence, model.preprocessing
    mistakes = []
    for sample, stored in zip(samples, split.read(split.rows[samples]), strict=True):
        view, answer = model.view(stored), scores.predictions[sample]
        heat = activation_map.heat(model.normalised(stored), answer) if activation_map else None
        mistakes.append(
            Mistake(
                split.paths[sample] if split.paths else f"image {split.rows[sample]}",
                model.classes[scores.labels[sample]],
                model.classes[answer],
                confidence[sample],
                *pictures.view_and_heat(view, heat, preprocessing.dtype == "uint8"),
            )
        )
    return mistakes


def _relative(text: str, places: Sequence[str | Path | None]) -> str:
    """Shortens the paths in a text, to start from the first of those folders, or files' folders."""
    for place in map(Path, filter(None, places)):
        folder = (place.parent if place.is_file() else place).absolute()
        if folder != folder.parent:
            text = text.replace(f"{folder}{os.sep}", "")
    return text


def _confusion(scores: Scores) -> dict[str, object]:
    """The matrix, as cells or as a chart, and the commonest (label, prediction, count) errors."""
    cells, counts = np.unique([scores.labels, scores.predictions], axis=1, return_counts=True)
    errors = np.flatnonzero(cells[0] != cells[1])
    commonest = errors[np.argsort(-counts[errors], kind="stable")[:PAIRS]]
    pairs = [(*cells[:, error], counts[error]) for error in commonest]
    if scores.classes > LABELLED_CLASSES:
        from cudacnn.report import charts  # matplotlib is slow to import

        shares = counts / scores.support[cells[0]]
        return {"pairs": pairs, "matrix": charts.confusion(cells, shares, scores.classes)}
    dense = np.zeros((scores.classes, scores.classes), int)
    dense[*cells] = counts
    return {"pairs": pairs, "counts": dense.tolist()}


def _listed_classes(scores: Scores) -> list[int]:
    """All of them in order or, if they are too many, those with the most mistakes."""
    if scores.classes <= LISTED_CLASSES:
        return list(range(scores.classes))
    missed = np.bincount(scores.labels, scores.predictions != scores.labels, scores.classes)
    return np.argsort(-missed, kind="stable")[:LISTED_CLASSES].tolist()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cudacnn.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "percent": lambda share: "-" if math.isnan(share) else f"{share:.1%}",
        "commas": "{:,}".format,
        "quantity": quantity,
        "duration": duration,
        "stdev": statistics.stdev,
    }
    return environment.get_template("template.html")
