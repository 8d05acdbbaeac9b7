"""Maps a function over items on every core, in order."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from cudacnn.kernels.host import core_count, free_bytes

MAX_THREADS = 32
BYTES_PER_THREAD = 2**28  # its stack and malloc arena count against `ulimit -v`
TASKS_PER_THREAD = 4  # at least, so that the threads finish at about the same time

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_threads() -> int:
    return max(min(MAX_THREADS, core_count(), free_bytes() // BYTES_PER_THREAD), 1)


def task_slices(count: int, most: int) -> list[slice]:
    """Divides `count` items into tasks of at most `most`, or smaller ones to keep cores busy."""
    length = min(most, count // (TASKS_PER_THREAD * usable_threads()) + 1) if count > 1 else 1
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


def parallel_map(
    work: Callable[[Item], Result], items: Sequence[Item]
) -> Generator[Result, None, None]:
    """Uses threads, which run only a few items ahead of the consumer."""
    if len(items) < 2 or (threads := usable_threads()) < 2:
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
