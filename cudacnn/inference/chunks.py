"""Decodes new images on all cores, and hands them to the networks a few batches at a time."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from cudacnn.data.dataset import Preprocessing
from cudacnn.data.parallel import (
    BYTES_PER_TASK,
    PHOTOS_PER_TASK,
    decoding_seconds,
    parallel_map,
    photo_tasks,
)
from cudacnn.data.preprocessing.preparation import Image
from cudacnn.data.workers import in_worker, workers_for
from cudacnn.errors import Failure
from cudacnn.inference.metrics import CHUNK_VALUES
from cudacnn.inference.model import Model
from cudacnn.inference.pieces import Piece, prepare_piece
from cudacnn.inference.predictor import Predictor
from cudacnn.system.console import progress_bar

# Of prepared images, unless a batch is larger. A GPU needs a few batches to stay one ahead.
CHUNK_BYTES, GPU_CHUNK_BYTES = 1 << 23, 1 << 25


class Chunk(NamedTuple):
    paths: list[str | None]  # None for an image in memory
    pixels: list[np.ndarray]  # for each model, the images as it stores them
    statistics: list[np.ndarray]  # for each model, their `pixel_statistics`


class _Task(NamedTuple):
    """Consecutive images, which one thread prepares and copies into their rows of a chunk."""

    images: Sequence[Image]
    chunk: list[np.ndarray]  # for each layout
    first_row: int


def prepared_chunks(
    models: Sequence[Predictor],
    images: Sequence[Image],
    failures: list[Failure] | None,
    views: int = 1,
) -> Iterator[Chunk]:
    """Yields the images in order, prepared for each model.

    An image that cannot be read is added to `failures` or, if that is None, raises its error.
    """
    each_layout = [model.preprocessing for model in models]
    by_layout = dict(zip(each_layout, models, strict=True))
    layouts = list(by_layout)
    of_model = [layouts.index(layout) for layout in each_layout]
    for part, piece in _pieces(by_layout, images, views):
        for failure in piece.failures.values():
            if failures is None:
                raise failure
            failures.append(failure)
        if paths := [_path(each) for at, each in enumerate(part) if at not in piece.failures]:
            pixels, statistics, _ = piece
            yield Chunk(paths, [pixels[at] for at in of_model], [statistics[at] for at in of_model])


def _pieces(
    models: dict[Preprocessing, Predictor], images: Sequence[Image], views: int
) -> Iterator[tuple[Sequence[Image], Piece]]:
    """Each chunk's images, as given and as prepared."""
    layouts = list(models)
    size, length = _sizes(models, images, views) if len(images) > 1 else (1, 1)
    if len(images) <= min(size, length):
        yield images, prepare_piece(images, layouts)
        return
    are_files = all(isinstance(image, str | bytes | PurePath) for image in images)

    def prepared(task: _Task) -> tuple[_Task, Piece]:
        if are_files:
            files = [each if isinstance(each, bytes) else str(each) for each in task.images]
            piece = in_worker(prepare_piece, files, layouts)
        else:
            piece = prepare_piece(task.images, layouts)
        for chunk, pixels in zip(task.chunk, piece.pixels, strict=False):  # none if all failed
            chunk[task.first_row :][: len(pixels)] = pixels
        return task, piece._replace(pixels=[])

    with (
        workers_for(decoding_seconds(images)) if are_files else nullcontext(),
        closing(parallel_map(prepared, _tasks(models, images, size, length))) as results,
        progress_bar(len(images), "predicting") as bar,
    ):
        done = []
        for task, piece in results:
            done.append((task, piece))
            bar.update(len(task.images))
            if task.first_row + len(task.images) == len(task.chunk[0]):
                yield _joined(done)
                done = []


def _sizes(
    models: dict[Preprocessing, Predictor], images: Sequence[Image], views: int
) -> tuple[int, int]:
    """How many images go in a chunk, and how many in a task."""
    image_bytes = sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in models)
    first = next(iter(models.values()))
    room = GPU_CHUNK_BYTES if isinstance(first, Model) and not first.backend.is_cpu else CHUNK_BYTES
    size = first.batch_size * max(room // (first.batch_size * image_bytes), 1)
    size = min(size, max(CHUNK_VALUES // (len(first.classes) * views), 1))
    most = BYTES_PER_TASK // image_bytes + 1
    arrays = [image for image in images if isinstance(image, np.ndarray)]
    if len(arrays) < len(images):
        return size, photo_tasks(images, min(most, PHOTOS_PER_TASK))[0].stop
    # Arrays need no decoding, so a few of them would not repay a thread.
    return size, min(most, BYTES_PER_TASK * len(arrays) // (sum(a.nbytes for a in arrays) + 1) + 1)


def _tasks(
    models: dict[Preprocessing, Predictor], images: Sequence[Image], size: int, length: int
) -> Iterator[_Task]:
    """Yields each chunk's tasks. It is allocated only then, where the device can read it."""
    for first in range(0, len(images), size):
        part, chunk = images[first : first + size], []
        for layout, model in models.items():
            allocate = model.backend.host_array if isinstance(model, Model) else np.empty
            chunk.append(allocate((len(part), *layout.shape), np.dtype(layout.dtype)))
        for row in range(0, len(part), length):
            yield _Task(part[row : row + length], chunk, row)


def _joined(done: Sequence[tuple[_Task, Piece]]) -> tuple[Sequence[Image], Piece]:
    """Joins a chunk's tasks. Each image that failed has left a spare row at the end of its task."""
    images, rows, failures = list[Image](), list[int](), dict[int, Failure]()
    for task, piece in done:
        images += task.images
        rows += range(task.first_row, len(images) - len(piece.failures))
        failures |= {task.first_row + at: failure for at, failure in piece.failures.items()}
    pixels = [chunk[rows] if failures else chunk for chunk in done[0][0].chunk]
    by_layout = zip(*(piece.statistics for _, piece in done if piece.statistics), strict=True)
    return images, Piece(pixels, [np.concatenate(each) for each in by_layout], failures)


def _path(image: Image) -> str | None:
    return str(image) if isinstance(image, str | os.PathLike) else None
