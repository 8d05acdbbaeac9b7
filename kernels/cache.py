"""The one folder where compiled kernels, downloads and decoded images are kept between runs.

It has a subfolder for each kind of entry. A small entry is one file, and a large one is a folder
beside a lock file (see `cudacnn.data.cache`). Every entry has checksums, is built again if it is
damaged, and is removed after KEEP_SECONDS without use.
"""

import functools
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

KEEP_SECONDS = 30 * 24 * 3600
FILE_SUFFIX, LOCK_SUFFIX = ".cached", ".lock"
CHECKSUM_BYTES = 4


def cache_root() -> Path:
    if folder := os.environ.get("CUDACNN_CACHE"):
        return Path(folder)
    import platformdirs

    return Path(platformdirs.user_cache_dir("cudacnn"))


def checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content, 1).to_bytes(CHECKSUM_BYTES)  # from 0, zeros would pass as empty


def cached_bytes(kind: str, name: str, build: Callable[[], bytes]) -> bytes:
    """`name` must cover all that the value depends on. An unwritable cache only costs time.

    The file starts with its checksum, which is tested at every read, so it needs no sync.
    """
    path = cache_root() / kind / (name + FILE_SUFFIX)
    with suppress(OSError):
        entry = path.read_bytes()
        if checksum(content := entry[CHECKSUM_BYTES:]) == entry[:CHECKSUM_BYTES]:
            mark_used(path)
            return content
    content = build()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _evict_once(path.parent)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, name)
            draft.write_bytes(checksum(content) + content)
            draft.replace(path)
    return content


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # a read-only cache
        os.utime(entry)


def evict_unused(folder: Path) -> None:
    """Touches nothing but entries, since CUDACNN_CACHE may name a folder with other files."""
    locked = [lock.with_suffix("") for lock in folder.glob(f"*{LOCK_SUFFIX}")]
    for entry in *folder.glob(f"*{FILE_SUFFIX}"), *locked:
        with suppress(OSError):  # gone already, in use on Windows, or another user's
            if entry.stat().st_mtime < time.time() - KEEP_SECONDS:
                trash = tempfile.mkdtemp(dir=folder)
                try:
                    entry.rename(Path(trash, entry.name))  # so that no one finds half of it
                finally:
                    shutil.rmtree(trash)


_evict_once = functools.cache(evict_unused)  # a run compiles hundreds of kernels
