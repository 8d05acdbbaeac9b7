"""A run's messages: to the terminal, to log.txt, and to TensorBoard if it is wanted."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from cudacnn.errors import Failure, Stopped
from cudacnn.runs import folders
from cudacnn.runs.history import Row
from cudacnn.system.console import duration, printable, say, wrapped

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter


class RunLogger:
    def __init__(self, silent: bool, tensorboard: bool) -> None:
        self._silent = silent
        self._writer_class = _summary_writer() if tensorboard else None
        self._unwritten: list[str] = []  # buffered until the run has a folder
        self._log: Path | None = None
        self._tensorboard: SummaryWriter | None = None

    def info(self, message: str, wrap: bool = True) -> None:
        """Prints and logs a message. One with a command to copy must not be wrapped."""
        if not self._silent:
            say(wrapped(message) if wrap else message)
            self._write(message)

    def log_epoch(self, row: Row, epochs: int, is_best: bool) -> None:
        self.info(_epoch_line(row, epochs, is_best), wrap=False)
        if self._tensorboard:
            for key in row.keys() - {"epoch"}:
                self._tensorboard.add_scalar(key, row[key], row["epoch"])

    @contextlib.contextmanager
    def log_to(self, folder: Path, epochs_done: int) -> Iterator[None]:
        self._log = folder / folders.LOG
        if self._writer_class:
            self._tensorboard = self._writer_class(
                str(folder / "tensorboard"), purge_step=epochs_done + 1
            )
        try:
            yield
        except (Failure, Stopped) as ending:
            self._write(str(ending))
            raise
        finally:
            if self._tensorboard:
                self._tensorboard.close()

    def _write(self, message: str) -> None:
        self._unwritten.append(printable(message) + "\n")
        if self._log:
            # A viewer may hold the file, so keep the lines for the next try. A full disk is
            # reported by the next checkpoint.
            with contextlib.suppress(OSError):
                with self._log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.writelines(self._unwritten)
                self._unwritten = []


def _epoch_line(row: Row, epochs: int, is_best: bool) -> str:
    """An epoch's main figures, in 80 columns. metrics.csv has the rest."""
    epoch = f"epoch {row['epoch']:{len(str(epochs))}}/{epochs}"
    if "val_loss" in row:
        scores = f"val loss {row['val_loss']:.4f}  val acc {row['val_accuracy']:7.2%}"
    else:
        scores = f"accuracy {row['train_accuracy']:7.2%}  lr {row['lr']:.2e}"
    line = f"{epoch}  loss {row['train_loss']:.4f}  {scores}  {duration(row['seconds'])}"
    if is_best:
        line += "  best"
    if "val_vote_accuracy" in row:  # below the plain accuracy
        line += f"\n{'voted':>{line.index('%') - 7}} {row['val_vote_accuracy']:7.2%}"
    return line


def _summary_writer() -> "type[SummaryWriter]":
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        advice = 'run `pip install ".[tensorboard]"` in the cudacnn checkout'
        raise Failure(f"`tensorboard: true` needs tensorboardX: {advice}") from None
    return SummaryWriter
