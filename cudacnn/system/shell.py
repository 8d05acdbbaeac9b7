"""Quotes a command so that it can be pasted into the shell that started this process."""

import re
import shlex
import sys
from collections.abc import Callable

import psutil

PLAIN_ON_WINDOWS = re.compile(r"[\w./\\:=+-]+")


def command_line(*words: object) -> str:
    return " ".join(map(_quoting(), map(str, words)))


def _quoting() -> Callable[[str], str]:
    if sys.platform != "win32":
        return shlex.quote
    shells = {
        "cmd.exe": _quote_for_cmd,
        "powershell.exe": _quote_for_powershell,
        "pwsh.exe": _quote_for_powershell,
        "bash.exe": shlex.quote,
    }
    return next((shells[name] for name in _parent_names() if name in shells), _quote_for_cmd)


def _parent_names() -> list[str]:
    """The names of this process's ancestors, the nearest first."""
    try:
        return [parent.name().lower() for parent in psutil.Process().parents()]
    except psutil.Error:
        return []


def _quote_for_powershell(word: str) -> str:
    """Quotes a word. PowerShell takes typographic quotes for plain ones, so both are doubled."""
    if PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"


def _quote_for_cmd(word: str) -> str:
    """Quotes a word. cmd expands %NAME% even within quotes, so each % is escaped outside them."""

    def quoted(part: str) -> str:
        # A backslash before the closing quote would escape it. No Windows path holds a quote.
        return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", part) + '"'

    return word if PLAIN_ON_WINDOWS.fullmatch(word) else "^%".join(map(quoted, word.split("%")))
