"""The host's CPU time for a step of a real run, on a GPU that takes no time.

The calls into CuPy and CUDA are left out, so the figures are lower bounds.
"""

import contextlib
import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.counts.cards import idle_backend
from benchmarks.counts.subjects import Subject
from cudacnn.kernels.cuda.runtime.device import Card
from cudacnn.training import launch, preparation, trainer


def host_seconds(subject: Subject, card: Card) -> tuple[float, float]:
    """CPU time of the training thread, with validation, and of the other threads."""
    epochs, seconds = trainer.Trainer.epochs, list[float]()

    def timed_epochs(self: trainer.Trainer) -> Iterator[object]:
        own, every = time.thread_time(), time.process_time()
        yield from epochs(self)
        own, every = time.thread_time() - own, time.process_time() - every
        steps = self.progress.epoch * self.engine.lr_schedule.steps
        seconds.extend([own / steps, max(every - own, 0) / steps])

    backend = idle_backend(card, subject.config)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch.object(preparation, "open_device", return_value=backend),
        mock.patch.object(preparation, "load_dataset", return_value=subject.dataset),
        mock.patch.object(trainer.Trainer, "epochs", timed_epochs),
        mock.patch.object(trainer, "CHUNK_SECONDS", 1e3),  # a busy machine would shorten chunks
    ):
        launch.start(subject.config, Path(folder, "run"), "cuda")
    return seconds[0], seconds[1]
