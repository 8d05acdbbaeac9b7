"""Writing files so that a kill or a full disk leaves the old one whole."""

import contextlib
import csv
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from cudacnn.errors import Failure, InputError


def require_place(path: Path) -> None:
    """Refuses, before the work is done, a result's name that could never be written."""
    if not path.parent.is_dir():
        raise InputError(f"the folder {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file")


def replace_file(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise Failure(f"cannot write {path}: {error.strerror}") from error


def write_csv(path: Path, rows: Iterable[Sequence[object]], encoding: str = "utf-8") -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in rows)
    replace_file(path, text.getvalue().encode(encoding, "backslashreplace"))


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
