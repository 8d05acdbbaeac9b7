"""Decodes photos once, in parallel, into a memory-mapped array in the cache."""

import hashlib
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from msgspec import Struct

from cudacnn.data.cache import cached, entry_name
from cudacnn.data.dataset import Layout, read_rows
from cudacnn.data.decode import decode
from cudacnn.data.integrity import file_state, sync
from cudacnn.data.parallel import decoding_seconds, parallel_map, photo_tasks
from cudacnn.data.preprocessing.batches import (
    SET_SIZE,
    Batch,
    Target,
    decode_batch,
    record_of,
    write_rows,
)
from cudacnn.data.preprocessing.storage import RECORD, Request, layout_of_photos
from cudacnn.data.samples import escape_non_utf8
from cudacnn.data.splits.thumbnails import SIDE
from cudacnn.data.workers import in_worker, workers_for
from cudacnn.errors import InputError
from cudacnn.system.console import progress_bar

DECODER_VERSION = 3  # raise it when a file would decode to other pixels, or RECORD changes
INDEX, PIXELS, THUMBNAILS = "index.npz", "pixels", "thumbnails"
SAMPLED = 9  # photos from which the layout is guessed
SYNC_SECONDS = 0.25


class Photos(Struct, frozen=True):
    """A cached set. `images` has a row for each path, and other arrays for each readable one."""

    images: np.ndarray
    thumbnails: np.ndarray
    records: np.ndarray
    target: Target
    problems: dict[int, str]  # why a file was skipped, by its position in the list of paths

    @property
    def rows(self) -> np.ndarray:
        """Where the readable photos are in `images`."""
        return np.delete(np.arange(len(self.images)), list(self.problems))


def load_photos(source: Path, paths: Sequence[str], request: Request) -> Photos:
    """Opens the set in the cache, after decoding any photos that are new or have changed."""
    stamps = np.fromiter(map(_stamp, paths), np.uint64, len(paths))

    def build(folder: Path, old: Photos | None) -> None:
        # The layout depends on every photo, but a guess at it seldom costs a second pass.
        guess = old.target if old else _likely_target(paths, request)
        records, problems = _store_all(folder, paths, stamps, request, guess, old)
        target = _target(records, problems, paths, request)
        if not (guess and guess.stores_as(target, records)):
            records, problems = _store_all(folder, paths, stamps, request, target, None)
        np.savez(
            folder / INDEX,
            layout=target.layout.to_json(),
            deep_white=target.deep_white,
            records=records,
            skipped=list(problems),
            why=list(problems.values()),
        )

    name = entry_name(repr((DECODER_VERSION, source.resolve(), request)).encode())
    return cached("photos", name, _open, lambda old: _is_current(old, paths, stamps), build)


def _stamp(path: str) -> int:
    try:
        state = path, *file_state(path)
    except OSError:
        state = path, 0, 0, 0
    return int.from_bytes(hashlib.blake2b(repr(state).encode(), digest_size=8).digest())


def _open(folder: Path) -> Photos:
    with np.load(folder / INDEX) as index:
        layout = Layout.from_json(index["layout"].item())
        target, records = Target(layout, index["deep_white"].item()), index["records"]
        problems = dict(zip(index["skipped"].tolist(), index["why"].tolist(), strict=True))
    shape = len(records) + len(problems), *layout.shape
    images = np.memmap(folder / PIXELS, layout.dtype, "r", shape=shape)
    thumbnails = np.memmap(folder / THUMBNAILS, np.uint8, "r", shape=(len(records), SIDE, SIDE))
    return Photos(images, thumbnails, records, target, problems)


def _is_current(photos: Photos, paths: Sequence[str], stamps: np.ndarray) -> bool:
    if len(paths) != len(photos.images):
        return False
    if not np.array_equal(stamps[photos.rows], photos.records["stamp"]):
        return False
    # A skipped file may have been mended, or have failed for a passing reason.
    return all(_record_or_problem(paths[at]) == why for at, why in photos.problems.items())


def _record_or_problem(path: str) -> tuple | str:
    """A photo's RECORD, or why it cannot be read. A large JPEG is reduced, to save time."""
    try:
        return decode(path, record_of, shrink_to=1)
    except InputError as error:
        return str(error)


def _likely_target(paths: Sequence[str], request: Request) -> Target | None:
    if request.layout:
        return Target(request.layout)
    sample = paths[:: len(paths) // SAMPLED + 1]
    found = list(parallel_map(_record_or_problem, sample))
    problems = {at: each for at, each in enumerate(found) if isinstance(each, str)}
    records = np.array([each for each in found if not isinstance(each, str)], RECORD)
    try:
        return _target(records, problems, sample, request)
    except InputError:  # the whole set will say so, or settle it
        return None


def _target(
    records: np.ndarray, problems: dict[int, str], paths: Sequence[str], request: Request
) -> Target:
    if not len(records):
        first = f"{escape_non_utf8(paths[0])}: {problems[0]}"
        raise InputError(f"none of the {len(paths):,} photos can be read; {first}")
    if request.layout:
        return Target(request.layout)
    readable = [path for at, path in enumerate(paths) if at not in problems]
    return Target(*layout_of_photos(records, readable, request))


def _store_all(
    folder: Path,
    paths: Sequence[str],
    stamps: np.ndarray,
    request: Request,
    target: Target | None,
    old: Photos | None,
) -> tuple[np.ndarray, dict[int, str]]:
    """Writes the pixels and thumbnails. Returns the readable photos' records, and the problems."""
    pixel_file, old_positions = folder / PIXELS, _old_positions(stamps, old)
    old_rows = old.rows if old else old_positions
    with pixel_file.open("wb") as file:
        file.truncate(len(paths) * target.row_bytes if target else 0)

    def store(task: slice) -> Batch:
        """Copies the photos that the old version has, and decodes the others."""
        rows, known = np.arange(task.start, task.stop), old_positions[task]
        batch, new = Batch.empty(len(rows)), np.flatnonzero(known < 0)
        if old and len(new) < len(rows):
            kept = known >= 0
            pixels = read_rows(old.images, old_rows[known[kept]])
            write_rows(pixel_file, zip(rows[kept].tolist(), pixels, strict=True))
            batch.records[kept] = old.records[known[kept]]
            batch.thumbnails[kept] = old.thumbnails[known[kept]]
        if len(new):
            places = rows[new].tolist()
            files = [paths[at] for at in places]
            decoded = in_worker(decode_batch, files, places, request, target, pixel_file)
            batch.records[new], batch.thumbnails[new] = decoded.records, decoded.thumbnails
            batch.problems.update({int(new[at]): why for at, why in decoded.problems.items()})
        batch.records["stamp"] = stamps[task]
        return batch

    records = np.empty(len(paths), RECORD)
    problems: dict[int, str] = {}
    tasks = photo_tasks(paths)
    sizes: dict[tuple[int, int], str] = {}
    with (
        workers_for(decoding_seconds(paths) * float(np.mean(old_positions < 0))),
        progress_bar(len(paths), "decoding") as bar,
        (folder / THUMBNAILS).open("wb") as thumbnails,
        closing(_syncing(pixel_file, parallel_map(store, tasks))) as batches,
    ):
        for task, batch in zip(tasks, batches, strict=True):
            records[task] = batch.records
            problems.update({task.start + at: why for at, why in batch.problems.items()})
            thumbnails.write(np.delete(batch.thumbnails, list(batch.problems), 0).data)
            if request.size is None:
                _require_one_size(sizes, batch, paths[task])
            bar.update(len(batch.records))
    return np.delete(records, list(problems)), problems


def _old_positions(stamps: np.ndarray, old: Photos | None) -> np.ndarray:
    """Where each photo is among the old version's records, or -1."""
    known = {stamp: at for at, stamp in enumerate(old.records["stamp"].tolist())} if old else {}
    return np.array([known.get(stamp, -1) for stamp in stamps.tolist()])


def _syncing(file: Path, batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
    """Keeps the disk writing while photos are decoded, so that little is left for the end."""
    with closing(batches), ThreadPoolExecutor(1) as disk:
        syncing, last = None, time.monotonic()
        for batch in batches:
            if time.monotonic() > last + SYNC_SECONDS and (not syncing or syncing.done()):
                if syncing:
                    syncing.result()
                syncing, last = disk.submit(sync, file), time.monotonic()
            yield batch
        if syncing:
            syncing.result()  # the system reports a failed write only once


def _require_one_size(
    sizes: dict[tuple[int, int], str], batch: Batch, paths: Sequence[str]
) -> None:
    """Refuses photos of two sizes. `sizes` collects the first photo of each size."""
    for at, (height, width) in enumerate(batch.records["size"].tolist()):
        if at not in batch.problems:
            sizes.setdefault((height, width), paths[at])
        if len(sizes) > 1:
            both = " and ".join(f"{escape_non_utf8(p)} is {w}x{h}" for (h, w), p in sizes.items())
            raise InputError(f"the photos differ in size: {both}. {SET_SIZE}")
