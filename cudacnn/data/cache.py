"""The folder where downloads and decoded photos are kept between runs."""

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cudacnn.errors import Failure
from cudacnn.kernels.cache import cache_root

KEEP_SECONDS = 30 * 24 * 3600


@contextmanager
def locked_entry(kind: str, name: str) -> Iterator[Path]:
    """A folder of the cache that no other process uses until the block ends."""
    from filelock import FileLock

    entry = cache_root() / kind / name
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            entry.mkdir(exist_ok=True)
            os.utime(entry)
            yield entry
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cure = "Free some space there" if full else "Make that folder writable"
        raise Failure(
            f"cannot write to the cache in {cache_root()}: {error.strerror}. "
            f"{cure}, or set CUDACNN_CACHE to another folder."
        ) from None


def evict_unused(kind: str) -> None:
    from filelock import FileLock

    for lock in (cache_root() / kind).glob("*.lock"):
        entry = lock.with_suffix("")
        with suppress(OSError):  # in use, gone already, or another user's
            if entry.stat().st_mtime < time.time() - KEEP_SECONDS:
                with FileLock(lock, timeout=0):
                    shutil.rmtree(entry)
