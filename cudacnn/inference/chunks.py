"""Decodes new images on all cores, and hands them to the networks a few batches at a time."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from cudacnn.data.preprocessing.preparation import Image, prepare_all
from cudacnn.errors import Failure
from cudacnn.inference.metrics import CHUNK_VALUES
from cudacnn.inference.predictor import Predictor
from cudacnn.system.console import progress_bar

MAX_CHUNK_BYTES = 1 << 23  # of prepared images that wait for the network, unless a batch is larger


class Prepared(NamedTuple):
    path: str | None
    pixels: list[np.ndarray]  # as each model stores its images


def prepared_chunks(
    models: Sequence[Predictor],
    images: Sequence[Image],
    failures: list[Failure] | None,
    views: int = 1,
) -> Iterator[list[Prepared]]:
    """Decodes on all cores, under one progress bar, and yields a few batches at a time.

    An image that cannot be read is added to `failures` or, if that is None, raises its error.
    """
    layouts = list(dict.fromkeys(model.preprocessing for model in models))
    own = [layouts.index(model.preprocessing) for model in models]
    image_bytes = sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in layouts)
    batch = models[0].batch_size
    size = batch * max(MAX_CHUNK_BYTES // (batch * image_bytes), 1)
    size = min(size, max(CHUNK_VALUES // (len(models[0].classes) * views), 1))
    chunk: list[Prepared] = []
    with (
        progress_bar(len(images), "predicting") as bar,
        closing(prepare_all(images, layouts)) as results,
    ):
        for image, result in zip(images, results, strict=True):
            if not isinstance(result, Failure):
                path = str(image) if isinstance(image, str | os.PathLike) else None
                chunk.append(Prepared(path, [result[at] for at in own]))
            elif failures is None:
                raise result
            else:
                failures.append(result)
            if len(chunk) == size:
                yield chunk
                chunk = []
            bar.update()
        if chunk:
            yield chunk
