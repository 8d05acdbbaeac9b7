"""Prepares and describes a few new images. Workers run this, so it imports little."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudacnn.data.dataset import Preprocessing
from cudacnn.data.decode import OutOfMemory
from cudacnn.data.preprocessing.preparation import Image, prepare_for
from cudacnn.errors import Failure, InputError
from cudacnn.inference.pixel_statistics import pixel_statistics


class Piece(NamedTuple):
    """Prepared images: for each layout, arrays with a row for each image that could be read."""

    pixels: list[np.ndarray]
    statistics: list[np.ndarray]
    failures: dict[int, Failure]  # by the image's position in the piece


def prepare_piece(images: Sequence[Image], layouts: Sequence[Preprocessing]) -> Piece:
    prepared, failures = [], dict[int, Failure]()
    for at, image in enumerate(images):
        try:
            prepared.append(prepare_for(image, layouts))
        except (InputError, OutOfMemory) as error:
            failures[at] = type(error)(*error.args)  # a traceback would keep the decoder's buffers
    pixels = [np.array(each) for each in zip(*prepared, strict=True)]
    rows = np.arange(len(prepared))
    statistics = [pixel_statistics(each, rows, layouts[at]) for at, each in enumerate(pixels)]
    return Piece(pixels, statistics, failures)
