"""Maps a function over items on every core, in order."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from cudacnn.kernels.host import core_count, free_bytes

MAX_THREADS = 32
BYTES_PER_THREAD = 2**28  # its stack and malloc arena count against `ulimit -v`
TASKS_PER_THREAD = 4  # at least, so that the threads finish at about the same time
PHOTOS_PER_TASK, BYTES_PER_TASK = 64, 2**22  # at most
SAMPLED_SIZES = 16
SECONDS_PER_PHOTO, SECONDS_PER_BYTE, USUAL_BYTES = 2.5e-4, 4e-8, 2**16

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_threads() -> int:
    return max(min(MAX_THREADS, core_count(), free_bytes() // BYTES_PER_THREAD), 1)


def photo_tasks(photos: Sequence[object], most: int = PHOTOS_PER_TASK) -> list[slice]:
    """Divides photos into tasks that are short, so that progress shows and Ctrl-C is heard."""
    if len(photos) > 1:
        by_size = BYTES_PER_TASK // (_mean_bytes(photos) + 1)
        most = min(most, by_size + 1, len(photos) // (TASKS_PER_THREAD * usable_threads()) + 1)
    return [slice(at, min(at + most, len(photos))) for at in range(0, len(photos), most)]


def decoding_seconds(photos: Sequence[object]) -> float:
    """Roughly estimates the CPU time. A large file counts as a usual one: it adds no Python."""
    size = min(_mean_bytes(photos), USUAL_BYTES) if photos else 0
    return len(photos) * (SECONDS_PER_PHOTO + SECONDS_PER_BYTE * size)


def _mean_bytes(photos: Sequence[object]) -> int:
    sample = photos[:: len(photos) // SAMPLED_SIZES + 1]
    return sum(map(_file_bytes, sample)) // len(sample)


def _file_bytes(photo: object) -> int:
    """The size of a file or of its contents. Any other image is taken to be fairly large."""
    if isinstance(photo, str | os.PathLike):
        with suppress(OSError, ValueError):
            return Path(photo).stat().st_size
    return len(photo) if isinstance(photo, bytes) else BYTES_PER_TASK // 8


def parallel_map(
    work: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result, None, None]:
    """Like `map`, but on threads, which run only a few items ahead of the consumer."""
    first = list(itertools.islice(items := iter(items), 2))
    items = itertools.chain(first, items)
    if len(first) < 2 or (threads := usable_threads()) < 2:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
