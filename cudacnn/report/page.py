"""Gathers the report's parts. Users' names reach only the template, which escapes them."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from cudacnn.data import Dataset, DataSplit
from cudacnn.inference.metrics import Scores, label_names, probability_of
from cudacnn.inference.model import Model
from cudacnn.inference.out_of_fold import TEST_FOLD, OutOfFold
from cudacnn.report import charts, diagram
from cudacnn.report.curves import curves
from cudacnn.report.pictures import first_filters, png_uri, view_and_overlay
from cudacnn.report.template import load_template
from cudacnn.runs import folders
from cudacnn.runs.history import Row
from cudacnn.system.files import replace_file

EXAMPLES, SUSPECTS = 12, 36
LISTED_CLASSES = 1000


class Example(Struct, frozen=True):
    """One pictured image."""

    source: str
    label: str
    answer: str
    probability: float
    picture: str
    heat: str | None = None


class Scored(Struct, frozen=True):
    """The images that a report is about."""

    name: str  # of the split, or "given"
    split: DataSplit
    scores: Scores
    warnings: Sequence[str] = ()
    voters: Sequence[Path] = ()  # where several models gave the scores
    voted_images: int | None = None  # how many were scored from several views, in a vote
    data: Path | None = None  # where the images are, if not in the run's own data


def write_report(path: Path, model: Model, dataset: Dataset, history: list[Row]) -> None:
    """Writes a run's report on its validation split, or else on its test or training split."""
    splits = {"validation": dataset.validation, "test": dataset.test, "training": dataset.train}
    name, split = next((name, split) for name, split in splits.items() if split)
    scores = model.validation_scores(split) if name == "validation" else model.scores(split)
    write_page(path, model, Scored(name, split, scores), [history], dataset)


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
    """Writes the report. `histories` has one run's rows, or each fold's."""
    split, scores = scored.split, scored.scores
    if folds:  # no heat maps, since the reader is checking the labels
        first = np.arange(min(folds.disagreements, SUSPECTS))
        examples = _examples(model, folds.split, folds.scores, first)
    elif len(wrong := np.flatnonzero(~scores.correct)):
        margins = scores.label_probability if scores.multilabel else -scores.confidence
        worst = wrong[np.argsort(margins[wrong], kind="stable")[:EXAMPLES]]
        examples = _examples(model, split, scores, worst, bool(model.activation_map.layers))
    else:
        least_confident = np.argsort(scores.confidence, kind="stable")[:EXAMPLES]
        examples = _examples(model, split, scores, least_confident)
    data, record = model.config.data, model.checkpoint.record
    page = load_template().render(
        title=_run_name(model.path.parent if folds else model.path),
        data_name=", ".join(Path(source).name for source in data.paths) or data.dataset,
        record=record,
        model=model,
        network=model.network,
        classes=model.classes,
        dataset=dataset,
        histories=histories,
        folds=folds,
        relative=functools.partial(_relative, places=[scored.data, data.images, *data.paths]),
        scored=scored,
        split_name=scored.name,
        scores=scores,
        metric=model.config.train.metric,
        listed_classes=_listed_classes(scores),
        curves=curves(histories, record.progress.epoch),
        confusion=None if scores.multilabel else charts.confusion(scores),
        lines=charts.precision_recall(scores),
        diagram=diagram.draw(model.network, model.config.layers),
        filters=first_filters(model.network, model.checkpoint.arrays),
        examples=examples,
    )
    replace_file(path, page.encode(errors="backslashreplace"))


def _run_name(member: Path) -> str:
    """The name of the run that a checkpoint or a fold is in, or of a checkpoint that left it."""
    folder = member.absolute().parent
    if not folders.origin_of(folder):
        return member.stem
    is_nested = folders.origin_of(folder.parent)
    return f"{folder.parent.name}/{folder.name}" if is_nested else folder.name


def _examples(
    model: Model, split: DataSplit, scores: Scores, samples: np.ndarray, with_heat: bool = False
) -> list[Example]:
    images, scores = split.read(split.rows[samples]), scores.select(samples)
    heats: Sequence[np.ndarray | None] = [None] * len(samples)
    if with_heat:
        explained = scores.predictions
        if scores.multilabel:  # the label that it got most wrong
            explained = probability_of(scores.labels, scores.probabilities).argmin(1)
        heats = model.heat_maps(images, explained.tolist())
    labels, answers = (
        label_names(each, model.classes, ", ") for each in (scores.labels, scores.predictions)
    )
    is_8_bit = model.preprocessing.dtype == "uint8"
    return [
        Example(
            split.paths[sample] if split.paths else f"image {split.rows[sample]}",
            labels[at] or "no label",
            answers[at] or "no label",
            scores.confidence[at],
            *map(png_uri, view_and_overlay(model.view(images[at]), heats[at], is_8_bit)),
        )
        for at, sample in enumerate(samples)
    ]


def _relative(text: str, places: Sequence[str | Path | None]) -> str:
    """Shortens the paths in a text, to start from the first of those folders, or files' folders."""
    for place in map(Path, filter(None, places)):
        folder = (place.parent if place.is_file() else place).absolute()
        if folder != folder.parent:
            text = text.replace(f"{folder}{os.sep}", "")
    return text


def _listed_classes(scores: Scores) -> list[int]:
    """The classes to list: all in order or, if they are too many, those with the most mistakes."""
    if scores.classes <= LISTED_CLASSES:
        return list(range(scores.classes))
    return np.argsort(scores.hits - scores.support, kind="stable")[:LISTED_CLASSES].tolist()
