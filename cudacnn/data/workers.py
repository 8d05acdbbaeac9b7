"""Worker processes, for work on many images that would otherwise queue for the GIL.

A thread hands its call to a free worker and waits. If none is free, or the worker fails, the thread
makes the call itself. So no one waits for a worker to start, and errors are raised where they
would be without workers.

`multiprocessing` would not do: it either forks a process that has threads and a CUDA context, or
imports the user's script again. Ours are plain subprocesses that exit when their input closes, as
it does if the command is killed.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from cudacnn.data.parallel import usable_threads
from cudacnn.kernels.host import free_bytes

LEAST_SECONDS = 0.2
# Seconds times cores. A worker takes 0.3 s to start, and gains more on more cores.
WORTH_STARTING = 8
IDLE_SECONDS = 2  # workers wait this long for the next stage of a load
PIPE_BYTES = 2**20
PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"
ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"),
    # Or glibc returns each photo's memory to the system, and page faults double the decoding time.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
}

Result = TypeVar("Result")

_own_bytes: int | None = None  # in a worker, its share of the memory


def require_room(size: int) -> None:
    """Ends a worker's call if it needs over its share of the memory. The parent then makes it."""
    if _own_bytes is not None and size > _own_bytes:
        raise _Declined


class _Declined(BaseException):
    """A worker leaves a call to its parent. No handler of Exception may blame the photo for it."""


def serve() -> None:
    """A worker's main loop. It answers each call with a list that holds the result, or nothing."""
    global _own_bytes
    _own_bytes = int(sys.argv[1])
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not reach the replies
    reply: list[object] = []  # the first says that the worker has started
    with suppress(EOFError, OSError):
        while True:
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
            folder, function, arguments = pickle.load(calls)
            reply = []
            with suppress(Exception, _Declined):
                os.chdir(folder)
                reply = [function(*arguments)]


class _Worker:
    def __init__(self, own_bytes: int) -> None:
        paths = [str(Path(_working_folder(), path)) for path in sys.path]
        self.process = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, str(own_bytes), *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | ENVIRONMENT,
            start_new_session=True,  # Ctrl-C is for the parent to handle
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        assert self.process.stdin and self.process.stdout
        self._calls, self._replies = self.process.stdin, self.process.stdout
        if sys.platform == "linux":
            import fcntl

            for pipe in self._calls, self._replies:
                with suppress(OSError):  # past the user's quota, the default size only costs time
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    def ask(self, call: bytes) -> list[Any] | None:
        """Sends a call and returns its reply, or None if the worker has died."""
        try:
            self._calls.write(call)
            self._calls.flush()
            return list(pickle.load(self._replies))
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            return None

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        for pipe in self._calls, self._replies:
            with suppress(OSError):
                pipe.close()

    def disown(self) -> None:
        """Lets go of the worker in a forked child, whose copy of the pipe would keep it alive."""
        self.process.returncode = 0
        with Path(os.devnull).open("r+b") as null:
            for pipe in self._calls, self._replies:
                with suppress(ValueError):  # closed already
                    os.dup2(null.fileno(), pipe.fileno(), inheritable=False)


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: list[_Worker] = []
        self._free: list[_Worker] = []
        self._users = 0
        self._timer: threading.Timer | None = None

    @property
    def is_started(self) -> bool:
        return bool(self._workers)

    @contextmanager
    def in_use(self, wanted: int) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._timer:
                self._timer.cancel()
        try:
            with self._lock, suppress(OSError, RuntimeError):  # no more processes or threads
                while len(self._workers) < wanted:
                    self._workers.append(worker := _Worker(free_bytes() // (4 * wanted)))
                    threading.Thread(target=self._ask, args=(worker, b""), daemon=True).start()
            yield
        finally:
            with self._lock, suppress(RuntimeError):
                self._users -= 1
                if self._workers and not self._users:
                    self._timer = threading.Timer(IDLE_SECONDS, self.stop_if_unused)
                    self._timer.daemon = True
                    self._timer.start()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        with self._lock:
            worker = self._free.pop() if self._free and self._users else None
        if worker:
            call = pickle.dumps((_working_folder(), function, arguments), pickle.HIGHEST_PROTOCOL)
            if reply := self._ask(worker, call):
                return reply[0]
        return function(*arguments)

    def _ask(self, worker: _Worker, call: bytes) -> list[Any] | None:
        reply = worker.ask(call)
        with self._lock:
            if reply is not None and worker in self._workers:
                self._free.append(worker)
        return reply

    def stop_if_unused(self) -> None:
        with self._lock:
            if not self._users:
                while self._workers:
                    self._workers.pop().stop()
                self._free.clear()

    def after_fork(self) -> None:
        for worker in self._workers:
            worker.disown()
        _Pool.__init__(self)


def _working_folder() -> str:
    with suppress(FileNotFoundError):  # it was deleted, and so no path is relative to it
        return str(Path.cwd())
    return os.sep


_pool = _Pool()
atexit.register(_pool.stop_if_unused)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.after_fork)


def in_worker(function: Callable[..., Result], *arguments: object) -> Result:
    """Calls a module's function in a free worker of `workers_for`, or else here.

    The function must be safe to call twice.
    """
    return _pool.call(function, *arguments)


def workers_for(seconds: float) -> AbstractContextManager[None]:
    """Keeps a worker for each core while the block runs, if about that much CPU time repays it."""
    # Where Python is embedded or frozen, `sys.executable` would start the application again.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    threads = usable_threads() if is_python and seconds >= LEAST_SECONDS else 1
    is_worthwhile = threads > 1 and (_pool.is_started or seconds * threads >= WORTH_STARTING)
    return _pool.in_use(threads) if is_worthwhile else nullcontext()
