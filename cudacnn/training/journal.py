"""A run's messages: to the terminal, to log.txt, and to TensorBoard if it is wanted."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cudacnn.errors import Failure
from cudacnn.runs import folders
from cudacnn.runs.history import Row
from cudacnn.system.console import printable, say
from cudacnn.training.diagnosis import epoch_line


class Journal:
    def __init__(self, silent: bool, tensorboard: bool) -> None:
        self._silent = silent
        self._open_board = _summary_writer() if tensorboard else None
        self._unwritten: list[str] = []  # until there is a folder
        self._log: Path | None = None
        self._board: Any = None

    def note(self, message: str) -> None:
        if not self._silent:
            say(message)
            self._write(message)

    def epoch(self, row: Row, epochs: int, is_best: bool) -> None:
        self.note(epoch_line(row, epochs, is_best))
        if self._board:
            for key in row.keys() - {"epoch"}:
                self._board.add_scalar(key, row[key], row["epoch"])

    @contextlib.contextmanager
    def writing_in(self, folder: Path, epochs_done: int) -> Iterator[None]:
        self._log = folder / folders.LOG
        if self._open_board:
            self._board = self._open_board(str(folder / "tensorboard"), purge_step=epochs_done + 1)
        try:
            yield
        except Failure as failure:
            with contextlib.suppress(Failure):  # a full disk may be the failure
                self._write(str(failure))
            raise
        finally:
            if self._board:
                self._board.close()

    def _write(self, message: str) -> None:
        self._unwritten.append(printable(message) + "\n")
        if self._log:
            try:
                with self._log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.writelines(self._unwritten)
            except OSError as error:
                raise Failure(f"cannot write {self._log}: {error.strerror}") from error
            self._unwritten = []


def _summary_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        cure = 'run `pip install ".[tensorboard]"` in the cudacnn checkout'
        raise Failure(f"`tensorboard: true` needs tensorboardX: {cure}") from None
    return SummaryWriter
