"""Decodes new images on all cores, and hands them to the networks a few batches at a time."""

import math
import os
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np

from cudacnn.data.preprocessing.preparation import Image, prepare_all
from cudacnn.errors import Failure
from cudacnn.inference.metrics import CHUNK_VALUES
from cudacnn.inference.predictor import Predictor
from cudacnn.system.console import progress_bar

MAX_CHUNK_BYTES = 1 << 23  # of prepared images that wait for the network, unless a batch is larger

Prepared = tuple[Image, list[np.ndarray]]  # an image, and its pixels in each layout


class Chunk(NamedTuple):
    paths: list[str | None]  # None for an image in memory
    pixels: list[np.ndarray]  # for each model, the images as it stores them


def prepared_chunks(
    models: Sequence[Predictor],
    images: Sequence[Image],
    failures: list[Failure] | None,
    views: int = 1,
) -> Iterator[Chunk]:
    """An image that cannot be read is added to `failures` or, if that is None, raises its error."""
    layouts = list(dict.fromkeys(model.preprocessing for model in models))
    image_bytes = sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in layouts)
    batch = models[0].batch_size
    size = batch * max(MAX_CHUNK_BYTES // (batch * image_bytes), 1)
    size = min(size, max(CHUNK_VALUES // (len(models[0].classes) * views), 1))

    def stacked(group: list[Prepared]) -> Chunk:
        paths = [str(image) if isinstance(image, str | os.PathLike) else None for image, _ in group]
        stacks = [np.stack([pixels[at] for _, pixels in group]) for at in range(len(layouts))]
        return Chunk(paths, [stacks[layouts.index(model.preprocessing)] for model in models])

    with closing(prepare_all(images, layouts)) as results:
        groups = _readable_groups(images, results, size, failures)
        if len(images) <= size:
            yield from map(stacked, groups)
            return
        # The next chunk is copied together while the networks, in this thread, take the last.
        with closing(groups), ThreadPoolExecutor(1) as copier:
            pending = []
            for group in groups:
                pending.append(copier.submit(stacked, group))
                if len(pending) == 2:
                    yield pending.pop(0).result()
            for last in pending:
                yield last.result()


def _readable_groups(
    images: Sequence[Image],
    results: Iterator[list[np.ndarray] | Failure],
    size: int,
    failures: list[Failure] | None,
) -> Generator[list[Prepared], None, None]:
    group: list[Prepared] = []
    with progress_bar(len(images), "predicting") as bar:
        for image, result in zip(images, results, strict=True):
            if not isinstance(result, Failure):
                group.append((image, result))
            elif failures is None:
                raise result
            else:
                failures.append(result)
            if len(group) == size:
                yield group
                group = []
            bar.update()
        if group:
            yield group
