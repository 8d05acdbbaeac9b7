"""Writes checkpoints off the training thread."""

import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

from cudacnn.errors import Failure
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import Record, checkpoint_pieces
from cudacnn.runs.history import Row
from cudacnn.system.files import FileInUse, replace_files, write_csv

CHECKPOINT_IN_USE_SECONDS = 60  # on Windows, for another process to finish reading the old one
MIN_SECONDS_BETWEEN_WRITES = 2
MAX_BYTES_PER_SECOND = 20e6  # about a twentieth of what can be hashed and written

Download = Callable[[], dict[str, np.ndarray]]  # waits for a queued copy of a run's tensors


class NotFinite(Failure):
    """The weights hold a NaN or an infinity, so they were not saved."""


class Snapshot:
    """A run's state at one moment. Its tensors may still be on their way from the device."""

    def __init__(self, record: Record, arrays: Download | dict[str, np.ndarray]) -> None:
        self.record, self._arrays, self._lock = record, arrays, threading.Lock()

    def arrays(self) -> dict[str, np.ndarray]:
        """Waits for the tensors. Raises NotFinite if the device's weights have diverged."""
        with self._lock:
            if callable(self._arrays):
                arrays = self._arrays()
                if not all(np.isfinite(array).all() for array in arrays.values()):
                    raise NotFinite
                self._arrays = arrays  # which also frees the buffers that the copy used
            return self._arrays


class CheckpointWriter:
    """Writes on a thread. If saves arrive faster than that, each file gets only the newest.

    Writing holds the GIL, so a save after each of a small network's epochs would slow training.
    A large checkpoint waits longer, also the first time: a short run then writes only its last.
    """

    def __init__(self, folder: Path, save_every: float = math.inf, size: int = 0) -> None:
        delay = min(size / MAX_BYTES_PER_SECOND, save_every)
        self.folder = folder
        self._interval = min(max(MIN_SECONDS_BETWEEN_WRITES, delay), save_every)
        self._next_write, self._hurried = time.monotonic() + delay, threading.Event()
        self.metrics_in_use = False  # a viewer kept metrics.csv from its last update
        self.newest: dict[str, Snapshot] = {}  # by file name, whether it is written yet or not
        self._thread = ThreadPoolExecutor(1)
        self._job: Future[None] | None = None
        self._lock = threading.Lock()
        self._waiting: dict[str, Snapshot] = {}

    def save(self, snapshot: Snapshot, names: Collection[str]) -> None:
        """Queues a write of those files. Raises the error of an earlier one, if it failed."""
        self._check()
        with self._lock:
            is_submitted = bool(self._waiting)
            self._waiting |= dict.fromkeys(names, snapshot)
        self.newest |= dict.fromkeys(names, snapshot)
        if not is_submitted:
            self._job = self._thread.submit(self._write, self._job)

    def hurry(self) -> None:
        """From now on, writes start without delay."""
        self._hurried.set()

    def close(self) -> None:
        """Waits until everything is written."""
        self.hurry()
        if self._job:
            wait([self._job])  # unlike a join, this can be repeated after Ctrl-C interrupts it
        self._thread.shutdown()
        self._check()

    def _check(self) -> None:
        if self._job and self._job.done():
            self._job.result()

    def _write(self, earlier: Future[None] | None) -> None:
        if earlier:
            earlier.result()  # after a failure, write nothing more
        self._hurried.wait(self._next_write - time.monotonic())
        self._next_write = time.monotonic() + self._interval
        with self._lock:
            waiting, self._waiting = self._waiting, {}
        # The best goes first: a kill between the two then repeats an epoch, rather than leaving a
        # history that names a best checkpoint which was never written.
        for snapshot in dict.fromkeys(waiting[name] for name in sorted(waiting)):
            paths = [self.folder / name for name in sorted(waiting) if waiting[name] is snapshot]
            pieces = checkpoint_pieces(snapshot.record, snapshot.arrays())
            replace_files(paths, pieces, CHECKPOINT_IN_USE_SECONDS)
        if folders.LAST in waiting:
            self.write_metrics(waiting[folders.LAST].record.progress.history)

    def write_metrics(self, history: list[Row]) -> None:
        """Rewrites the whole file from the history, so that a kill cannot repeat or drop a row."""
        if not history:
            return
        columns = list(dict.fromkeys(key for row in history for key in row))
        rows = [[row.get(column) for column in columns] for row in history]
        try:
            write_csv(self.folder / folders.METRICS, [columns, *rows], wait_seconds=0)
            self.metrics_in_use = False
        except FileInUse:
            self.metrics_in_use = True
