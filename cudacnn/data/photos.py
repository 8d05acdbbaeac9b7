"""Decodes photos once, in parallel, into a memory-mapped array in the cache."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO
from zipfile import BadZipFile

import numpy as np

from cudacnn.data.cache import cached
from cudacnn.data.dataset import Fit, Layout, digest_of, read_rows
from cudacnn.data.decode import decode
from cudacnn.data.limits import MAX_UNRESIZED_PIXELS
from cudacnn.data.pixels import conform, resize, storage_for
from cudacnn.data.samples import spelt_out
from cudacnn.errors import InputError

DECODER_VERSION = 1  # raise it when a file would decode to other pixels, or RECORD changes
MAX_THREADS = 16
PHOTOS_PER_TASK = 8
SET_SIZE = "Set data.size, such as 224."
# A readable photo, as it is after resizing and before the set's layout is applied.
RECORD = np.dtype(
    [("stamp", "u8"), ("digest", "u8"), ("channels", "u1"), ("dtype", "S4"), ("range", "f8", 2)]
)
Decoded = tuple[np.ndarray, tuple] | str  # pixels and their RECORD, or why there are none


@dataclass(frozen=True)
class Request:
    """What is asked of the layout. The photos settle the rest."""

    size: tuple[int, int] | None
    fit: Fit
    channels: int | None
    layout: Layout | None = None  # a trained model's, which leaves nothing open


@dataclass(frozen=True)
class Photos:
    images: np.ndarray  # a row for each readable photo
    layout: Layout
    records: np.ndarray
    problems: dict[int, str]  # by position in the list of paths


def load_photos(source: Path, paths: Sequence[str], request: Request) -> Photos:
    stamps = np.fromiter(map(_stamp, paths), np.uint64, len(paths))
    key = repr((DECODER_VERSION, source.resolve(), request))
    return cached(
        "photos",
        hashlib.sha256(key.encode()).hexdigest()[:24],
        read=_open,
        is_current=lambda photos: _is_current(photos, paths, stamps),
        build=lambda folder, old: _build(folder, paths, stamps, request, old),
    )


def _stamp(path: str) -> int:
    """Changes with the file, even when a copy keeps the old size and modification time."""
    try:
        status = Path(path).stat()
        state = path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    except OSError:
        state = path, 0, 0, 0
    return int.from_bytes(hashlib.blake2b(repr(state).encode(), digest_size=8).digest())


def _open(entry: Path) -> Photos | None:
    try:
        with np.load(entry / "index.npz") as index:
            layout = Layout.model_validate_json(index["layout"].item())
            records = index["records"]
            problems = dict(zip(index["skipped"].tolist(), index["why"].tolist(), strict=True))
        images = np.memmap(entry / "pixels", layout.dtype, "r", shape=(len(records), *layout.shape))
    except (OSError, ValueError, EOFError, BadZipFile):
        return None
    return Photos(images, layout, records, problems)


def _is_current(photos: Photos, paths: Sequence[str], stamps: np.ndarray) -> bool:
    if len(paths) != len(photos.records) + len(photos.problems):
        return False
    if not np.array_equal(np.delete(stamps, list(photos.problems)), photos.records["stamp"]):
        return False
    # A file may have been mended, or have failed for a passing reason.
    return all(_problem(paths[at]) == why for at, why in photos.problems.items())


def _problem(path: str) -> str | None:
    try:
        decode(Path(path))
    except InputError as error:
        return str(error)
    return None


def _build(
    entry: Path, paths: Sequence[str], stamps: np.ndarray, request: Request, old: Photos | None
) -> None:
    """Two passes, since the channels and the range are known only when every photo is."""
    old_rows = {} if old is None else _reusable_rows(old)

    def fetch(at: int) -> Decoded:
        if old is not None and (row := old_rows.get(int(stamps[at]))) is not None:
            return read_rows(old.images, np.array([row]))[0, 0], old.records[row]
        try:
            pixels = decode(Path(paths[at]))
        except InputError as error:
            return str(error)
        height, width, _ = pixels.shape
        if request.size is None and height * width > MAX_UNRESIZED_PIXELS:
            raise InputError(f"{spelt_out(paths[at])} is {width}x{height}. {SET_SIZE}")
        digest = digest_of(pixels)
        pixels = resize(pixels, request.size, request.fit) if request.size else pixels
        extremes = pixels.min(), pixels.max()
        return pixels, (stamps[at], digest, pixels.shape[2], pixels.dtype.str, extremes)

    with TemporaryFile(dir=entry) as spool, (entry / "pixels").open("wb") as file:
        size, records, problems = _spool(spool, paths, fetch)
        layout = request.layout or _choose_layout(size, records, request)
        spool.seek(0)
        for record in records:
            pixels = np.empty((1, *size, record["channels"]), record["dtype"].decode())
            spool.readinto(pixels.data)
            file.write(conform(pixels, layout).data)
        file.flush()
        os.fsync(file.fileno())
    skipped, why = list(problems), list(problems.values())
    np.savez(
        entry / "index.npz",
        layout=layout.model_dump_json(),
        records=records,
        skipped=skipped,
        why=why,
    )


def _reusable_rows(old: Photos) -> dict[int, int]:
    """By stamp, the rows that the layout left as they were decoded."""
    same = old.records["channels"] == old.layout.shape[3]
    same &= old.records["dtype"] == old.images.dtype.str.encode()
    return dict(zip(old.records["stamp"][same].tolist(), same.nonzero()[0].tolist(), strict=True))


def _spool(
    spool: IO[bytes], paths: Sequence[str], fetch: Callable[[int], Decoded]
) -> tuple[tuple[int, int], np.ndarray, dict[int, str]]:
    from tqdm import tqdm

    records = np.empty(len(paths), RECORD)
    problems: dict[int, str] = {}
    sizes: dict[tuple[int, int], str] = {}
    progress = tqdm(desc="Decoding", total=len(paths), unit="photo", leave=False, disable=None)
    with progress, closing(_in_parallel(fetch, len(paths))) as results:
        for at, result in enumerate(results):
            progress.update()
            if isinstance(result, str):
                problems[at] = result
                continue
            pixels, records[at] = result
            sizes.setdefault(pixels.shape[:2], paths[at])
            if len(sizes) > 1:
                both = " and ".join(f"{spelt_out(p)} is {w}x{h}" for (h, w), p in sizes.items())
                raise InputError(f"the photos differ in size: {both}. {SET_SIZE}")
            spool.write(pixels.data)
    if not sizes:
        raise InputError(
            f"none of the {len(paths):,} photos can be read; {spelt_out(paths[0])}: {problems[0]}"
        )
    return next(iter(sizes)), np.delete(records, list(problems)), problems


def _in_parallel(fetch: Callable[[int], Decoded], count: int) -> Generator[Decoded, None, None]:
    """In order, and only a few tasks ahead of the consumer, so that memory stays flat."""
    threads = min(MAX_THREADS, os.cpu_count() or 1)
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[list[Decoded]]] = deque()
    try:
        for first in range(0, count, PHOTOS_PER_TASK):
            task = map(fetch, range(first, min(count, first + PHOTOS_PER_TASK)))
            pending.append(pool.submit(list, task))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _choose_layout(size: tuple[int, int], records: np.ndarray, request: Request) -> Layout:
    floats = np.char.find(records["dtype"], b"f") >= 0
    ranges = records["range"][floats] if floats.any() else records["range"]
    dtype, white = storage_for(bool(floats.any()), float(ranges.min()), float(ranges.max()))
    channels = request.channels or int(records["channels"].max())
    return Layout(shape=(1, *size, channels), dtype=dtype, full_scale=white, fit=request.fit)
