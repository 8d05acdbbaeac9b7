"""Syncs a folder in the cache and records its checksums, and later tells if it has been damaged."""

import json
import os
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from cudacnn.data.parallel import parallel_map
from cudacnn.kernels.cache import checksum

COMPLETE = "complete"  # the checksums, which mark the folder as whole
VERIFIED = "verified"  # the state of the files when they last matched their checksums
ALWAYS_VERIFIED_BYTES = 2**24
BLOCK_BYTES = 2**20
BLOCKS_PER_TASK = 32


def seal(folder: Path) -> None:
    """Syncs a folder's files before it is marked complete, so a power cut leaves no false mark."""
    files = sorted(folder.iterdir())
    for path in files:
        sync(path)
    draft = folder / f"{COMPLETE}.partial"
    draft.write_text(json.dumps({path.name: _checksum_of(path) for path in files}))
    (folder / VERIFIED).write_text(_state(files))
    sync(draft)
    draft.replace(folder / COMPLETE)


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def is_intact(folder: Path) -> bool:
    """Whether a folder matches its checksums.

    Large files are read through only if they were touched, or the machine has restarted.
    """
    try:
        recorded = json.loads((folder / COMPLETE).read_bytes())
        files = [folder / name for name in recorded]
        state = _state(files)
        if sum(path.stat().st_size for path in files) > ALWAYS_VERIFIED_BYTES:
            with suppress(OSError, ValueError):
                if (folder / VERIFIED).read_text() == state:
                    return True
        if any(_checksum_of(path) != recorded[path.name] for path in files):
            return False
    except (OSError, ValueError):
        return False
    with suppress(OSError):  # a read-only cache
        (folder / VERIFIED).write_text(state)
    return True


def file_state(path: str | Path) -> tuple[int, int, int]:
    """A stamp that changes with the file, even if its size and modification time are kept."""
    status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _state(files: list[Path]) -> str:
    """The files' stamps and the time of booting, which is rounded since it wavers on Windows."""
    return repr([psutil.boot_time() // 10, *map(file_state, files)])


def _checksum_of(path: Path) -> int:
    starts = range(0, path.stat().st_size, BLOCKS_PER_TASK * BLOCK_BYTES)
    return zlib.crc32(b"".join(parallel_map(partial(_block_checksums, path), starts)))


def _block_checksums(path: Path, start: int) -> bytes:
    block = memoryview(bytearray(BLOCK_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        return b"".join(checksum(block[: file.readinto(block)]) for _ in range(BLOCKS_PER_TASK))
