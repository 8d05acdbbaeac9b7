"""Decodes new images on all cores, and hands them to the networks a few batches at a time."""

import math
import os
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import islice
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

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
from cudacnn.inference.pieces import Piece, prepare_piece
from cudacnn.inference.predictor import Predictor
from cudacnn.system.console import progress_bar

MAX_CHUNK_BYTES = 1 << 23  # of prepared images that wait for the network, unless a batch is larger


class Chunk(NamedTuple):
    paths: list[str | None]  # None for an image in memory
    pixels: list[np.ndarray]  # for each model, the images as it stores them
    statistics: list[np.ndarray]  # for each model, their `pixel_statistics`


Group = tuple[list[str | None], list[Piece]]  # the paths and the pieces of a chunk


def prepared_chunks(
    models: Sequence[Predictor],
    images: Sequence[Image],
    failures: list[Failure] | None,
    views: int = 1,
) -> Iterator[Chunk]:
    """An image that cannot be read is added to `failures` or, if that is None, raises its error."""
    layouts = list(dict.fromkeys(model.preprocessing for model in models))
    of_model = [layouts.index(model.preprocessing) for model in models]
    image_bytes = sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in layouts)
    batch = models[0].batch_size
    size = batch * max(MAX_CHUNK_BYTES // (batch * image_bytes), 1)
    size = min(size, max(CHUNK_VALUES // (len(models[0].classes) * views), 1))
    length = _piece_length(images, BYTES_PER_TASK // image_bytes + 1)
    parts = [_divided(each, length) for each in _divided(images, size)]
    are_files = len(images) > length and all(isinstance(i, str | bytes | PurePath) for i in images)

    def prepared(part: Sequence[Image]) -> Piece:
        if not are_files:
            return prepare_piece(part, layouts)
        files = [each if isinstance(each, bytes) else str(each) for each in part]
        return in_worker(prepare_piece, files, layouts)

    def joined(group: Group) -> Chunk:
        paths, pieces = group
        pixels, statistics = (
            [np.concatenate(each) if each[1:] else each[0] for each in zip(*field, strict=True)]
            for field in ([p.pixels for p in pieces], [p.statistics for p in pieces])
        )
        return Chunk(paths, [pixels[at] for at in of_model], [statistics[at] for at in of_model])

    with (
        workers_for(decoding_seconds(images)) if are_files else nullcontext(),
        closing(parallel_map(prepared, [part for each in parts for part in each])) as pieces,
        closing(_readable_groups(parts, pieces, len(images), failures)) as groups,
    ):
        if len(parts) < 2:
            yield from map(joined, groups)
            return
        # The next chunk is copied together while the networks, in this thread, take the last.
        with ThreadPoolExecutor(1) as copier:
            pending = []
            for group in groups:
                pending.append(copier.submit(joined, group))
                if len(pending) == 2:
                    yield pending.pop(0).result()
            for last in pending:
                yield last.result()


def _piece_length(images: Sequence[Image], most: int) -> int:
    """Arrays need no decoding, so a few of them would not repay a thread."""
    arrays = [image for image in images if isinstance(image, np.ndarray)]
    if len(arrays) < len(images):
        return photo_tasks(images, min(most, PHOTOS_PER_TASK))[0].stop
    return min(most, BYTES_PER_TASK * len(arrays) // (sum(a.nbytes for a in arrays) + 1) + 1)


def _divided(images: Sequence[Image], length: int) -> list[Sequence[Image]]:
    return [images[at : at + length] for at in range(0, len(images), length)]


def _readable_groups(
    parts: list[list[Sequence[Image]]],
    pieces: Iterator[Piece],
    count: int,
    failures: list[Failure] | None,
) -> Generator[Group, None, None]:
    """`parts` has the images of each piece of each chunk."""
    with progress_bar(count, "predicting") as bar:
        for chunk in parts:
            paths, readable = [], []
            for images, piece in zip(chunk, islice(pieces, len(chunk)), strict=True):
                for failure in piece.failures.values():
                    if failures is None:
                        raise failure
                    failures.append(failure)
                paths += [_path(each) for at, each in enumerate(images) if at not in piece.failures]
                if piece.pixels:
                    readable.append(piece)
                bar.update(len(images))
            if readable:
                yield paths, readable


def _path(image: Image) -> str | None:
    return str(image) if isinstance(image, str | os.PathLike) else None
