"""`train.teacher`: a model answers once for each image, and its answers become the targets."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from msgspec.structs import replace

from cudacnn.config import Config
from cudacnn.data import Dataset, DataSplit
from cudacnn.data.provenance import Provenance
from cudacnn.errors import InputError
from cudacnn.inference.chunks import prepared_chunks
from cudacnn.inference.model import Model
from cudacnn.inference.predictor import Predictor
from cudacnn.inference.thresholds import decision_for
from cudacnn.kernels.backend import Backend
from cudacnn.runs.checkpoint import Checkpoint, read_checkpoint
from cudacnn.runs.folders import find_model

if TYPE_CHECKING:
    from cudacnn.export.runtime import ExportedModel

Teacher: TypeAlias = "Checkpoint | ExportedModel"  # a checkpoint waits for the run's device

ANSWERS = "teacher:answers"  # a checkpoint's tensor, so that a run resumes without its teacher
MAX_ANSWERS = 1 << 26  # images x classes; the device and each checkpoint hold them all
TEMPERATURE = 2  # softens the answers, so that they also say which classes look alike
LABEL_SHARE = 0.5  # of a labelled image's target; the rest is the teacher's answer
PIECE = 4096  # images of an array that are in memory at once


def read_teacher(config: Config) -> "Teacher | None":
    if not config.train.teacher:
        return None
    try:
        if (path := find_model(config.train.teacher)).suffix.lower() != ".onnx":
            return read_checkpoint(path)
        from cudacnn.export.runtime import ExportedModel

        return ExportedModel.open(path)
    except InputError as error:
        raise config.error("train.teacher", str(error)) from None


def require_suitable(config: Config, teacher: Provenance, dataset: Dataset) -> None:
    if unshared := sorted(set(teacher.classes) ^ set(dataset.classes)):
        has = "the teacher" if unshared[0] in teacher.classes else "the data"
        problem = f"the teacher and the data must have the same classes, but only {has} has"
        raise config.error("train.teacher", f"{problem} `{unshared[0]}`")
    if teacher.options.multilabel != config.data.multilabel:
        raise config.error("train.teacher", "the teacher differs from this run in data.multilabel")
    if (len(dataset.train) + len(dataset.unlabelled or ())) * len(dataset.classes) > MAX_ANSWERS:
        problem = f"the images times the classes are past the limit of {MAX_ANSWERS:,}"
        raise config.error("train.teacher", problem)


def teacher_answers(teacher: Teacher, dataset: Dataset, backend: Backend) -> np.ndarray:
    """Probabilities, in the data's class order, for the training and then the unlabelled images."""
    model: Predictor = Model(teacher, backend) if isinstance(teacher, Checkpoint) else teacher
    parts, decide = [], decision_for([model])
    for split in filter(None, (dataset.train, dataset.unlabelled)):
        # A photo is read again from its file, since the teacher may want another size.
        pieces = np.split(split.rows, range(PIECE, len(split), PIECE))
        for images in [split.paths] if split.paths else (list(split.read(p)) for p in pieces):
            for _, [pixels], [statistics] in prepared_chunks([model], images, None):
                rows = np.arange(len(pixels))
                answers = model.answers(pixels, rows, quiet=True, statistics=statistics)
                parts.append(decide.probabilities(answers.totals))
    columns = [model.classes.index(name) for name in dataset.classes]
    return np.concatenate(parts)[:, columns].astype(np.float32)


def with_answers(dataset: Dataset, answers: np.ndarray) -> Dataset:
    """Sets the soft targets, and adds the unlabelled photos with their likeliest labels."""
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
