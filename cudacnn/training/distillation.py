"""`train.teacher`: a model answers once for each image, and its answers become the targets."""

import numpy as np
from msgspec.structs import replace

from cudacnn.config import Config
from cudacnn.data import Dataset, DataSplit
from cudacnn.errors import InputError
from cudacnn.inference.chunks import prepared_chunks
from cudacnn.inference.model import Model
from cudacnn.inference.thresholds import decision_for
from cudacnn.kernels.backend import Backend
from cudacnn.runs.checkpoint import Checkpoint, read_checkpoint
from cudacnn.runs.folders import find_model

ANSWERS = "teacher:answers"  # a checkpoint's tensor, so that a run resumes without its teacher
MAX_ANSWERS = 1 << 26  # images x classes; the device and each checkpoint hold them all
TEMPERATURE = 2  # softens the answers, so that they also say which classes look alike
LABEL_SHARE = 0.5  # of a labelled image's target; the rest is the teacher's answer
PIECE = 4096  # images of an array that are in memory at once


def read_teacher(config: Config) -> Checkpoint | None:
    try:
        return read_checkpoint(find_model(config.train.teacher)) if config.train.teacher else None
    except InputError as error:
        raise config.error("train.teacher", str(error)) from None


def teacher_answers(
    config: Config, teacher: Checkpoint, dataset: Dataset, backend: Backend
) -> np.ndarray:
    """Probabilities, in the data's class order, for the training and then the unlabelled images."""
    model, splits = Model(teacher, backend), [*filter(None, (dataset.train, dataset.unlabelled))]
    if unshared := sorted(set(model.classes) ^ set(dataset.classes)):
        has = "the teacher" if unshared[0] in model.classes else "the data"
        problem = f"the teacher and the data must have the same classes, but only {has} has"
        raise config.error("train.teacher", f"{problem} `{unshared[0]}`")
    if model.multilabel != config.data.multilabel:
        raise config.error("train.teacher", "the teacher differs from this run in data.multilabel")
    if sum(map(len, splits)) * len(dataset.classes) > MAX_ANSWERS:
        problem = f"the images times the classes are past the limit of {MAX_ANSWERS:,}"
        raise config.error("train.teacher", problem)

    parts, decide = [], decision_for([model])
    for split in splits:
        # A photo is read again from its file, since the teacher may want another size.
        pieces = np.split(split.rows, range(PIECE, len(split), PIECE))
        for images in [split.paths] if split.paths else (list(split.read(p)) for p in pieces):
            for [pixels] in (chunk.pixels for chunk in prepared_chunks([model], images, None)):
                totals = model.vote_totals(pixels, np.arange(len(pixels)), quiet=True)
                parts.append(decide.probabilities(totals))
    columns = [model.classes.index(name) for name in dataset.classes]
    return np.concatenate(parts)[:, columns].astype(np.float32)


def with_answers(dataset: Dataset, answers: np.ndarray) -> Dataset:
    """The unlabelled photos join the training split, under the teacher's likeliest labels."""
    train, labelled = dataset.train, len(dataset.train)
    if train.labels.ndim == 2:
        targets, given, likeliest = answers.copy(), train.labels, answers >= 0.5
    else:
        targets = answers ** (1 / TEMPERATURE)
        targets /= targets.sum(1, keepdims=True)
        given, likeliest = train.labels[:, None] == np.arange(answers.shape[1]), answers.argmax(1)
    targets[:labelled] += LABEL_SHARE * (given - targets[:labelled])
    if unlabelled := dataset.unlabelled:
        weights = train.weights
        if weights is not None:
            weights = np.append(weights, np.full(len(unlabelled), weights.mean()))
        guessed = replace(unlabelled, labels=likeliest[labelled:])
        train = replace(DataSplit.joined([train, guessed]), weights=weights)
    record = dataset.record | {ANSWERS: answers}
    return replace(dataset, train=train, soft_targets=targets, record=record)
