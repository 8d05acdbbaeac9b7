"""Writing files so that a kill or a full disk leaves the old one whole."""

import contextlib
import csv
import hashlib
import io
import itertools
import os
import re
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cudacnn.errors import Failure, InputError
from cudacnn.system.console import say

MARK_BYTES = 4096
SIGNED_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?")  # a label such as -1 is no formula
IN_USE_SECONDS = 2  # a virus scanner or an indexer holds a new file for about this long


class FileInUse(Failure):
    """Another program has the file open, so Windows will not replace it."""


def require_place(path: Path) -> None:
    """Refuses an output path that could never be written, before the work is done."""
    if not path.parent.is_dir():
        raise InputError(f"the folder {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file")


def require_replaceable(path: Path, mark: bytes, what: str) -> None:
    """Like `require_place`, but also refuses to overwrite any file but an earlier `what`.

    That is known by `mark`, which is looked for near both ends of the file.
    """
    require_place(path)
    if path.exists() and (size := path.stat().st_size):
        with path.open("rb") as file:
            start = file.read(MARK_BYTES)
            file.seek(max(size - MARK_BYTES, 0))
            if mark not in start and mark not in file.read():
                raise InputError(
                    f"{path} exists and is not {what}: remove it, or choose another name"
                )


def replace_file(path: Path, content: bytes, wait_seconds: float = IN_USE_SECONDS) -> None:
    """Writes atomically. Waits that long for another program to close the old file."""
    replace_files([path], [content], wait_seconds)


def replace_files(
    paths: Sequence[Path], pieces: Sequence[bytes | memoryview], wait_seconds: float
) -> None:
    """Gives each file the same content. The copies are synced side by side, and appear in order."""
    partials = [path.with_name(f".{path.name}.partial") for path in paths]

    def write(partial: Path) -> None:
        with partial.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())

    path = paths[0]
    try:
        with ThreadPoolExecutor(len(paths)) as pool:
            others = [pool.submit(write, partial) for partial in partials[1:]]
            write(partials[0])
        for path, partial, job in zip(paths, partials, [None, *others], strict=True):
            if job:
                job.result()
            _rename(partial, path, time.monotonic() + wait_seconds)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from error
    finally:
        for partial in partials:
            with contextlib.suppress(OSError):
                partial.unlink()


def _rename(source: Path, target: Path, deadline: float) -> None:
    while True:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if time.monotonic() >= deadline:
                problem = f"{error.strerror}; another program may have it open"
                raise FileInUse(f"cannot write {target}: {problem}") from error
            time.sleep(0.05)


def require_unedited(table: Path, headings: Sequence[str]) -> None:
    """Refuses, before the work is done, any file but an unedited table with those headings."""
    require_replaceable(table, ",".join(headings).encode(), "a table of the same kind")
    if not _may_replace(table, b""):
        raise InputError(f"{table} may have been edited: move it, or choose another name")


def write_csv(
    path: Path, rows: Iterable[Sequence[object]], wait_seconds: float = IN_USE_SECONDS
) -> Path:
    """Writes a table at `path` or, if someone has edited the one there, beside it. Returns where.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_escape_formula(cell) for cell in row] for row in rows)
    text = buffer.getvalue()
    # Spreadsheets need a byte-order mark to read UTF-8, but `csv` takes it for part of a heading.
    content = text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    target = next(each for each in itertools.chain([path], others) if _may_replace(each, content))
    if target != path and not target.exists():
        say(f"{path} has been edited, so it is kept as it is, and the new table is {target}")
    if (old := _content(target)) == content and _digests_file(target).exists():
        return target
    # The old table's digest stays listed, in case of a kill before it is replaced.
    digests = [_digest(each) for each in (old, content)]
    with contextlib.suppress(OSError):  # the table is then merely never replaced
        _digests_file(target).write_text("\n".join(digests))
    replace_file(target, content, wait_seconds)
    return target


def _may_replace(table: Path, new: bytes) -> bool:
    """Whether no one's work would be lost. A table without digests may still gain rows."""
    old, digests = _content(table), _content(_digests_file(table))
    return not old or (_digest(old).encode() in digests if digests else new.startswith(old))


def _digests_file(table: Path) -> Path:
    return table.with_name(f".{table.name}.sha256")


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.is_file() else b""
    except PermissionError as error:  # on Windows, a spreadsheet may lock it even against reading
        raise FileInUse(f"cannot read {path}: {error.strerror}") from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula and not SIGNED_NUMBER.fullmatch(str(cell)) else cell
