"""Holds NumPy's BLAS to one thread while an operation uses it.

Its results depend on its number of threads, and its idle threads would spin on the kernels' cores.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

# The limit is the whole process's, so the first thread to need it sets it and the last restores it.
_lock, _users, _limit = threading.Lock(), 0, contextlib.ExitStack()


def _after_fork() -> None:
    """The threads that were using BLAS are not in the child."""
    global _lock, _users
    _lock, _users = threading.Lock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_libraries().limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()


@functools.cache
def _libraries() -> "ThreadpoolController":
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
