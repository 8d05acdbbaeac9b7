"""Arrays and folders in the cache, whose rules are in `cudacnn.kernels.cache`."""

import errno
import functools
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from cudacnn.data.integrity import COMPLETE, is_intact, seal
from cudacnn.errors import Failure
from cudacnn.kernels.cache import LOCK_SUFFIX, cache_root, cached_bytes, evict_unused, mark_used
from cudacnn.system.console import quantity, say

QUIET_SECONDS = 1  # of waiting for a lock, before saying so
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS)

T = TypeVar("T")


class CannotWrite(Failure):
    """The cache's disk is full, or refuses the write."""


def entry_name(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:24]


def cached_arrays(
    kind: str, key: bytes, compute: Callable[[], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Caches arrays that are quick to read whole. `key` must cover all that they depend on."""

    def build() -> bytes:
        np.savez(file := io.BytesIO(), **compute())  # type: ignore[arg-type]
        return file.getvalue()

    return dict(np.load(io.BytesIO(cached_bytes(kind, entry_name(key), build))))


def cached(
    kind: str,
    name: str,
    read: Callable[[Path], T],
    is_current: Callable[[T], bool],
    build: Callable[[Path, T | None], None],
) -> T:
    """An entry's value, after `build(empty_folder, outdated_value)` if it is missing or outdated.

    `read` opens a folder that `build` filled, once it is known to be undamaged. Each build gets a
    new numbered folder and no file is ever replaced. So reading needs no lock and no right to
    write, and works on Windows, where a file that is mapped cannot be replaced or deleted.
    """
    shared = cache_root() / kind / name
    mark_used(shared)
    version = _newest_version(shared)
    value = _read_if_intact(version, read) if version else None
    if value is not None and is_current(value):
        return value
    with locked_entry(kind, name) as entry:
        if (newer := _newest_version(entry)) and newer != version:  # built while we waited
            value = _read_if_intact(newer, read)
            if value is not None and is_current(value):
                return value
        if newer and value is None:
            say(f"the cached {kind} in {entry} are damaged, so they are made again")
        evict_unused(entry.parent)
        version = entry / str(max(_version_numbers(entry), default=0) + 1)
        version.mkdir()
        try:
            build(version, value)
            seal(version)
        finally:
            del value  # unmaps its files, so that Windows lets them go
            for folder in set(entry.iterdir()) - {_newest_version(entry)}:
                shutil.rmtree(folder, ignore_errors=True)
        if (value := _read_if_intact(version, read)) is None:
            raise Failure(f"{version} cannot be read back: the disk may be failing")
        return value


def _read_if_intact(version: Path, read: Callable[[Path], T]) -> T | None:
    try:
        return read(version) if is_intact(version) else None
    except OSError as error:
        if error.errno != errno.ENOMEM:
            return None  # another process has just replaced it
        size = quantity(sum(file.stat().st_size for file in version.iterdir()), "B")
        raise Failure(
            f"the {size} of {version.parents[1].name} in {version} do not fit in this process's "
            "address space; raise `ulimit -v`, or lower data.size"
        ) from None


@contextmanager
def locked_entry(kind: str, name: str) -> Iterator[Path]:
    """A writable folder that no other process uses until the block ends.

    If the cache is read-only, it is a temporary folder that lasts as long as this process.
    """
    from filelock import FileLock, Timeout

    entry = cache_root() / kind / name
    try:
        if not _make_writable(entry):
            say(f"the cache in {cache_root()} is read-only, so a temporary folder is used instead")
            entry = Path(_temporary_cache(cache_root()).name, kind, name)
            entry.mkdir(parents=True, exist_ok=True)
        lock = FileLock(entry.with_suffix(LOCK_SUFFIX))
        try:
            held = lock.acquire(QUIET_SECONDS)
        except Timeout:
            say(f"waiting for another process that is preparing the same {kind} in {entry}")
            held = lock.acquire()
        with held:
            entry.mkdir(exist_ok=True)  # it may have been evicted while we waited
            mark_used(entry)
            yield entry
    except OSError as error:
        raise CannotWrite(
            f"cannot write to the cache in {entry.parents[1]}: {error.strerror}. "
            f"{_advice(error)}, or set CUDACNN_CACHE to another folder."
        ) from None


def _advice(error: OSError) -> str:
    if error.errno == errno.EFBIG:
        return "That is the limit of `ulimit -f` or of the file system: raise it, lower data.size"
    if error.errno in DISK_FULL:
        return "Free some space there"
    return "Make it writable" if error.errno in FORBIDDEN else "Try again"


def _make_writable(entry: Path) -> bool:
    try:
        entry.mkdir(parents=True, exist_ok=True)
        entry.with_suffix(LOCK_SUFFIX).open("a").close()
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
        return False
    return os.access(entry, os.W_OK)


@functools.cache
def _temporary_cache(in_place_of: Path) -> tempfile.TemporaryDirectory[str]:
    """Makes one folder for each cache that cannot be written."""
    return tempfile.TemporaryDirectory(prefix="cudacnn-", ignore_cleanup_errors=True)


def _version_numbers(entry: Path) -> list[int]:
    return sorted(int(path.name) for path in entry.glob("*") if path.name.isdecimal())


def _newest_version(entry: Path) -> Path | None:
    with suppress(OSError):  # another user's, or just evicted
        versions = (entry / str(number) for number in reversed(_version_numbers(entry)))
        return next((version for version in versions if (version / COMPLETE).exists()), None)
    return None
