"""Decodes a few of a set's photos into their rows of the cache's file. Workers run this."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cudacnn.data.dataset import Layout
from cudacnn.data.decode import Photo, decode
from cudacnn.data.decode.orientation import identifying_pixels
from cudacnn.data.digests import digest_of
from cudacnn.data.limits import MAX_UNRESIZED_PIXELS
from cudacnn.data.pixels import to_layout
from cudacnn.data.preprocessing.levels import declared_white, robust_range, white_for
from cudacnn.data.preprocessing.storage import RECORD, Request
from cudacnn.data.samples import escape_non_utf8
from cudacnn.data.splits.thumbnails import SIDE, thumbnail
from cudacnn.errors import InputError

SET_SIZE = "Set data.size, such as 224."
BUFFER_BYTES = 2**17  # gathers the rows of small photos into one write


class Target(NamedTuple):
    """How a set's photos are stored."""

    layout: Layout
    deep_white: float = 0  # of 16-bit files that declare none; 0 if they are in the layout's units

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.layout.shape)) * np.dtype(self.layout.dtype).itemsize

    def stores_as(self, other: "Target", records: np.ndarray) -> bool:
        """Whether both give these photos the same pixels."""
        fields = ["shape", "dtype", "fit"]
        if other.deep_white or records["white"].any():
            fields += ["full_scale", "black"]
        alike = all(getattr(self.layout, name) == getattr(other.layout, name) for name in fields)
        return alike and self.deep_white == other.deep_white


class Batch(NamedTuple):
    """What decoding some photos found. Each array has a row for each file."""

    records: np.ndarray
    thumbnails: np.ndarray
    problems: dict[int, str]  # why a file cannot be read, by its row

    @staticmethod
    def empty(count: int) -> "Batch":
        return Batch(np.zeros(count, RECORD), np.zeros((count, SIDE, SIDE), np.uint8), {})


class _Unusable(Exception):
    """A sound photo that the request cannot take. It stops the load, so that it is not skipped."""


def decode_batch(
    paths: Sequence[str], rows: Sequence[int], request: Request, target: Target | None, file: Path
) -> Batch:
    """Writes each photo to its row of the file, unless it shows `target` to be a wrong guess."""
    batch = Batch.empty(len(paths))

    def finish(at: int, photo: Photo) -> np.ndarray | None:
        batch.records[at], batch.thumbnails[at] = record_of(photo), thumbnail(photo.pixels)
        try:
            return _stored(paths[at], photo, request, target)
        except InputError as error:
            raise _Unusable(f"{escape_non_utf8(paths[at])}: {error}") from None

    def decoded() -> Iterator[tuple[int, np.ndarray]]:
        for at, path in enumerate(paths):
            try:
                if (pixels := decode(path, partial(finish, at))) is not None:
                    yield rows[at], pixels
            except InputError as error:
                batch.problems[at] = str(error)
            except _Unusable as error:
                raise InputError(*error.args) from None

    write_rows(file, decoded())
    return batch


def write_rows(path: Path, rows: Iterable[tuple[int, np.ndarray]]) -> None:
    with path.open("r+b", BUFFER_BYTES) as file:
        following = 0
        for row, pixels in rows:
            if row != following:
                file.seek(row * pixels.nbytes)
            file.write(pixels.data)
            following = row + 1


def record_of(photo: Photo) -> tuple:
    """A photo's RECORD, with 0 for its stamp."""
    pixels = photo.pixels
    if pixels.ndim > 3:
        cure = "save each page as a file, bands as channels, or volumes in an .npz"
        raise InputError(f"a TIFF of {len(pixels)} pages; {cure}")
    white, (height, width, channels) = declared_white(pixels, photo.white), pixels.shape
    if white:
        extremes = usual = 0.0, float(pixels.max())
    else:
        extremes, usual = (pixels.min(), pixels.max()), robust_range(pixels[None])
    kind = channels, pixels.dtype.str, white or 0
    return 0, digest_of(identifying_pixels(photo)), (height, width), *kind, extremes, usual


def _stored(path: str, photo: Photo, request: Request, target: Target | None) -> np.ndarray | None:
    images, (height, width, _) = photo.pixels[None], photo.pixels.shape
    if request.layout:
        return to_layout(images, request.layout, white_for(request.layout, images, photo.white))
    if request.size is None and height * width > MAX_UNRESIZED_PIXELS:
        raise _Unusable(f"{escape_non_utf8(path)} is {width}x{height}. {SET_SIZE}")
    if target:
        deep_white = target.deep_white if images.dtype.char == "H" else None
        with suppress(InputError):  # other channels
            return to_layout(
                images, target.layout, declared_white(images, photo.white) or deep_white
            )
    return None
