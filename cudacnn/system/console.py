"""Text for people: messages on standard error, and tables."""

import contextlib
import os
import re
import shutil
import sys
import textwrap
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from tqdm import tqdm

COLUMNS = 80  # of the narrowest usual terminal
CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Escapes control characters, so that a file or class name cannot drive the terminal."""
    return CONTROL.sub(lambda found: repr(found[0])[1:-1], str(text))


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def _message_stream() -> TextIO | None:
    """Standard error, except in a notebook, which would show that in red, as a failure."""
    return sys.stdout if _in_notebook() else sys.stderr


def say(message: object, file: TextIO | None = None) -> None:
    """Prints a line, by default to standard error. A closed terminal or pipe is no error."""
    if file := file or _message_stream():
        with contextlib.suppress(OSError, ValueError), above_progress(file):
            file.write(printable(message) + "\n")


def above_progress(file: TextIO) -> contextlib.AbstractContextManager[None]:
    """Clears any progress bar while the block prints."""
    if "tqdm" not in sys.modules or not (file.isatty() or _in_notebook()):
        return contextlib.nullcontext()
    from tqdm import tqdm

    return tqdm.external_write_mode(file)


class HiddenBar(contextlib.AbstractContextManager["HiddenBar"]):
    """A progress bar that shows nothing, which spares the import of tqdm and its locks."""

    n = 0

    def _ignore(self, *arguments: object, **keywords: object) -> None:
        pass

    update = close = set_description_str = set_postfix_str = __exit__ = _ignore


def _after_fork() -> None:
    """Renews tqdm's lock, since a thread that held it is not in the child to release it."""
    if module := sys.modules.get("tqdm.std"):
        module.tqdm.set_lock(threading.RLock())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def progress_bar(
    total: int,
    label: str,
    done: int = 0,
    hidden: bool = False,
    bar_format: str | None = None,
    smoothing: float = 0.3,
    delay: float = 0.5,
) -> "tqdm | HiddenBar":
    """A bar that shows on a terminal or in a notebook, once the wait has lasted `delay` seconds."""
    file = _message_stream()
    if hidden or not (_in_notebook() or (file and not file.closed and file.isatty())):
        return HiddenBar()
    from tqdm import tqdm

    return tqdm(
        total=total,
        initial=done,
        desc=label,
        file=file,
        leave=False,
        bar_format=bar_format,
        smoothing=smoothing,
        delay=delay,
        dynamic_ncols=not _in_notebook(),
        mininterval=0.5 if _in_notebook() else 0.1,  # a notebook stores every update
    )


def table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Lays out a table. The first `left` columns are aligned left, and the rest right."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.ljust if column < left else str.rjust for column in range(len(widths))]

    def line(row: list[str]) -> str:
        return "  ".join(
            pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)
        )

    return "\n".join(line(row).rstrip() for row in cells)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    """Formats a time, such as 1.25 s, 12.5 min or 3.2 h."""
    unit, size = ("s", 1) if seconds < 100 else ("min", 60) if seconds < 6000 else ("h", 3600)
    return f"{seconds / size:.{2 if seconds < 10 else 1}f} {unit}"


def wrapped(message: str) -> str:
    """Breaks a long message between words, if it will be shown on a terminal."""
    file = _message_stream()
    if not file or file.closed or not file.isatty():
        return message
    width = shutil.get_terminal_size().columns
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, printable(message).split("\n")))


def quantity(value: float, unit: str) -> str:
    """Formats a value with an SI prefix, such as 1.25 GB."""
    power = min(len(f"{value:.0f}") - 1, 17) // 3
    return f"{value / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}"
