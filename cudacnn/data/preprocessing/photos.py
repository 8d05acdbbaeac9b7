"""Decodes photos once, in parallel, into a memory-mapped array in the cache."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import BadZipFile

import numpy as np

from cudacnn.data.cache import cached
from cudacnn.data.dataset import Fit, Layout, read_rows
from cudacnn.data.decode import Photo, decode, parallel_map
from cudacnn.data.decode.orientation import identifying_pixels
from cudacnn.data.digests import digest_of
from cudacnn.data.limits import MAX_UNRESIZED_PIXELS
from cudacnn.data.pixels import conform, resize, to_layout
from cudacnn.data.preprocessing.levels import declared_white, robust_range, white_for
from cudacnn.data.preprocessing.storage import RECORD, Request, layout_of_photos
from cudacnn.data.samples import escape_non_utf8
from cudacnn.data.splits.thumbnails import SIDE, thumbnail
from cudacnn.errors import InputError
from cudacnn.system.console import progress_bar

DECODER_VERSION = 3  # raise it when a file would decode to other pixels, or RECORD changes
INDEX, PIXELS, THUMBNAILS = "index.npz", "pixels", "thumbnails"
BUFFER_BYTES = 2**20
SAMPLED_FOR_FIT = 9
SET_SIZE = "Set data.size, such as 224."


@dataclass(frozen=True)
class Photos:
    """Each array has a row for each readable photo."""

    images: np.ndarray
    thumbnails: np.ndarray
    layout: Layout
    records: np.ndarray
    problems: dict[int, str]  # why a file was skipped, by its position in the list of paths


class Row(NamedTuple):
    pixels: np.ndarray  # resized, but not yet in the set's channels and type
    thumbnail: np.ndarray
    record: tuple


class _Unusable(Exception):
    """A sound photo that the request cannot take. It stops the load, so that it is not skipped."""


def load_photos(source: Path, paths: Sequence[str], request: Request) -> Photos:
    stamps = np.fromiter(map(_stamp, paths), np.uint64, len(paths))
    key = repr((DECODER_VERSION, source.resolve(), request))

    def build(folder: Path, old: Photos | None) -> None:
        # The fit depends on every photo's shape, but a guess at it seldom costs a second pass.
        fit = old.layout.fit if old else _likely_fit(paths, request)
        records = _build(folder, paths, stamps, request, fit, old)
        if (better := request.fit_for(records["size"])) != fit:
            _build(folder, paths, stamps, request, better, None)

    name = hashlib.sha256(key.encode()).hexdigest()[:24]
    return cached("photos", name, _open, lambda old: _is_current(old, paths, stamps), build)


def _stamp(path: str) -> int:
    """Changes with the file, even when a copy keeps the old size and modification time."""
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
        state = path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    except OSError:
        state = path, 0, 0, 0
    return int.from_bytes(hashlib.blake2b(repr(state).encode(), digest_size=8).digest())


def _open(folder: Path) -> Photos | None:
    try:
        with np.load(folder / INDEX) as index:
            layout = Layout.model_validate_json(index["layout"].item())
            records = index["records"]
            problems = dict(zip(index["skipped"].tolist(), index["why"].tolist(), strict=True))
        images = np.memmap(folder / PIXELS, layout.dtype, "r", shape=(len(records), *layout.shape))
        thumbnails = np.memmap(folder / THUMBNAILS, np.uint8, "r", shape=(len(records), SIDE, SIDE))
    except (OSError, ValueError, EOFError, BadZipFile):
        return None
    return Photos(images, thumbnails, layout, records, problems)


def _is_current(photos: Photos, paths: Sequence[str], stamps: np.ndarray) -> bool:
    if len(paths) != len(photos.records) + len(photos.problems):
        return False
    if not np.array_equal(np.delete(stamps, list(photos.problems)), photos.records["stamp"]):
        return False
    # A skipped file may have been mended, or have failed for a passing reason.
    return all(_size_or_problem(paths[at]) == why for at, why in photos.problems.items())


def _size_or_problem(path: str) -> tuple[int, ...] | str:
    try:
        return decode(path, lambda photo: _single_page(photo).shape[:2], shrink_to=1)
    except InputError as error:
        return str(error)


def _single_page(photo: Photo) -> np.ndarray:
    if photo.pixels.ndim > 3:
        cure = "save each page as a file, bands as channels, or volumes in an .npz"
        raise InputError(f"a TIFF of {len(photo.pixels)} pages; {cure}")
    return photo.pixels


def _likely_fit(paths: Sequence[str], request: Request) -> Fit:
    sample = paths[:: len(paths) // SAMPLED_FOR_FIT + 1] if request.fit == "auto" else []
    sizes = [size for size in parallel_map(_size_or_problem, sample) if not isinstance(size, str)]
    return request.fit_for(np.reshape(sizes, (-1, 2)))


def _row(request: Request, fit: Fit, path: str, stamp: int, photo: Photo) -> Row:
    pixels = _single_page(photo)
    height, width, _ = pixels.shape
    if request.size is None and height * width > MAX_UNRESIZED_PIXELS:
        raise _Unusable(f"{escape_non_utf8(path)} is {width}x{height}. {SET_SIZE}")
    digest, small = digest_of(identifying_pixels(photo)), thumbnail(pixels)
    white, extremes, usual = declared_white(pixels, photo.white), (0, 0), (0.0, 0.0)
    if layout := request.layout:
        try:
            pixels = to_layout(pixels[None], layout, white_for(layout, pixels[None], white))[0]
        except InputError as error:
            raise _Unusable(f"{escape_non_utf8(path)}: {error}") from None
        white = None
    else:
        if white is None:
            extremes, usual = (pixels.min(), pixels.max()), robust_range(pixels[None])
        pixels = resize(pixels, request.size, fit) if request.size else pixels
    kind = pixels.shape[2], pixels.dtype.str, white or 0
    return Row(pixels, small, (stamp, digest, (height, width), *kind, extremes, usual))


def _build(
    folder: Path,
    paths: Sequence[str],
    stamps: np.ndarray,
    request: Request,
    fit: Fit,
    old: Photos | None,
) -> np.ndarray:
    """Fills the cache's folder, and returns the records."""
    old_rows = {} if old is None else _reusable_rows(old)

    def fetch(at: int) -> Row | str:
        stamp = int(stamps[at])
        if old is not None and (row := old_rows.get(stamp)) is not None:
            pixels = read_rows(old.images, np.array([row]))[0, 0]
            return Row(pixels, old.thumbnails[row], old.records[row])
        try:
            return decode(paths[at], partial(_row, request, fit, paths[at], stamp))
        except InputError as error:
            return str(error)
        except _Unusable as error:
            raise InputError(*error.args) from None

    with (
        (folder / PIXELS).open("wb", BUFFER_BYTES) as images,
        (folder / THUMBNAILS).open("wb", BUFFER_BYTES) as thumbnails,
    ):
        records, problems = _decode_all(paths, fetch, images, thumbnails)
    if (layout := request.layout) is None:
        readable = [path for at, path in enumerate(paths) if at not in problems]
        layout, whites = layout_of_photos(records, readable, request, fit)
        if not _in_layout(records, layout).all():
            _convert(folder / PIXELS, records, whites, layout)
    for name in PIXELS, THUMBNAILS:  # flushed before the index that refers to them
        with (folder / name).open("rb+") as file:
            os.fsync(file.fileno())
    skipped, why = list(problems), list(problems.values())
    np.savez(
        folder / INDEX, layout=layout.model_dump_json(), records=records, skipped=skipped, why=why
    )
    return records


def _in_layout(records: np.ndarray, layout: Layout) -> np.ndarray:
    """Which photos need no conversion."""
    same = records["channels"] == layout.shape[3]
    same &= records["dtype"] == np.dtype(layout.dtype).str.encode()
    return same & np.isin(records["white"], (0, layout.full_scale))


def _reusable_rows(old: Photos) -> dict[int, int]:
    """By stamp, the rows that are stored as they were decoded."""
    same = _in_layout(old.records, old.layout)
    return dict(zip(old.records["stamp"][same].tolist(), same.nonzero()[0].tolist(), strict=True))


def _decode_all(
    paths: Sequence[str],
    fetch: Callable[[int], Row | str],
    pixel_file: IO[bytes],
    thumbnail_file: IO[bytes],
) -> tuple[np.ndarray, dict[int, str]]:
    records = np.empty(len(paths), RECORD)
    problems: dict[int, str] = {}
    sizes: dict[tuple[int, int], str] = {}
    rows = parallel_map(fetch, range(len(paths)))
    with progress_bar(len(paths), "decoding") as bar, closing(rows):
        for at, row in enumerate(rows):
            bar.update()
            if isinstance(row, str):
                problems[at] = row
                continue
            records[at] = row.record
            sizes.setdefault(row.pixels.shape[:2], paths[at])
            if len(sizes) > 1:
                both = " and ".join(
                    f"{escape_non_utf8(p)} is {w}x{h}" for (h, w), p in sizes.items()
                )
                raise InputError(f"the photos differ in size: {both}. {SET_SIZE}")
            pixel_file.write(row.pixels.data)
            thumbnail_file.write(row.thumbnail.data)
    if not sizes:
        first = f"{escape_non_utf8(paths[0])}: {problems[0]}"
        raise InputError(f"none of the {len(paths):,} photos can be read; {first}")
    return np.delete(records, list(problems)), problems


def _convert(path: Path, records: np.ndarray, whites: np.ndarray, layout: Layout) -> None:
    """A second pass, since the channels and the range are known only when every photo is."""
    converted = path.with_suffix(".converted")
    with path.open("rb") as source, converted.open("wb") as target:
        for record, white in zip(records, whites.tolist(), strict=True):
            pixels = np.empty((*layout.shape[:3], record["channels"]), record["dtype"].decode())
            source.readinto(pixels.data)
            target.write(conform(pixels, layout, white or None).data)
    converted.replace(path)
