"""CUDA-CNN's config syntax: `KEY = value;`, a `[ ... ]` for each layer, and `# comments #`."""

import difflib
import re
from pathlib import Path

from msgspec import Struct, field

from cudacnn.config.document import MAX_BYTES, REAL, Node
from cudacnn.errors import InputError
from cudacnn.layers.options import LARGEST

COMMENT = re.compile(r"#[^#]*#")
STATEMENT = re.compile(r"(\s*)([^;\[\]]*)([;\[\]]|\Z)")


class Block(Struct):
    """A layer's settings, or the global ones. It tracks which keys have been read."""

    place: str
    subject: str
    settings: dict[str, Node] = field(default_factory=dict)
    used_keys: set[str] = field(default_factory=set)

    def error(self, key: str, problem: str) -> InputError:
        place = self.settings[key].place if key in self.settings else self.place
        return InputError(f"{place}: {self.subject}{problem}")

    def word(self, key: str, default: str | None = None) -> str:
        self.used_keys.add(key)
        if key in self.settings:
            return self.settings[key].value
        if default is not None:
            return default
        for typo in (word for word in self.unused_keys() if _resembles(word, key)):
            raise self.error(typo, f"`{key}` is missing; is `{typo}` meant to be it?")
        raise self.error(key, f"`{key}` is missing")

    def number(
        self, key: str, minimum: float = 0, below: float = LARGEST, default: str | None = None
    ) -> float:
        text = self.word(key, default)
        if not REAL.fullmatch(text):
            raise self.error(key, f"`{key}` must be a number, not `{text[:60]}`")
        if not minimum <= float(text) < below:
            limit = f"at least {minimum:,}" if float(text) < minimum else f"under {below:,}"
            raise self.error(key, f"`{key}` must be {limit}, not {text[:60]}")
        return float(text)

    def whole(
        self, key: str, minimum: int = 1, below: int = LARGEST, default: str | None = None
    ) -> int:
        value = self.number(key, minimum, below, default)
        if value % 1:
            raise self.error(key, f"`{key}` must be a whole number, not {value}")
        return int(value)

    def unused_keys(self) -> list[str]:
        return [key for key in self.settings if key not in self.used_keys]


def read_text(path: Path, max_bytes: int) -> str:
    """Reads a file, and tolerates bytes that are not UTF-8, which old configs have in comments."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text:
        raise InputError(f"{path}: this is not UTF-8 text; save it as UTF-8")
    if len(text) > max_bytes:
        raise InputError(f"{path}: the file may be at most {max_bytes >> 20:,} MiB")
    return text


def read_blocks(path: Path) -> tuple[Block, list[Block]]:
    """The globals, and the layers in file order."""
    text = COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), read_text(path, MAX_BYTES))
    if "#" in text:
        line = text.count("\n", 0, text.index("#")) + 1
        raise InputError(f"{path}:{line}: a comment is left open; each needs a `#` at both ends")
    current = top = Block(str(path), "")
    layers, line = [], 1
    for blank, statement, end in STATEMENT.findall(text):
        line += blank.count("\n")
        if statement:
            _record(current, statement, f"{path}:{line}")
        line += statement.count("\n")
        if end == "]":
            if current is top:
                raise InputError(f"{path}:{line}: this `]` closes no layer")
            current = top
        elif end != ";" and current is not top:
            raise InputError(f"{current.place}: this layer's `[` is never closed")
        elif end == "[":
            layers.append(current := Block(f"{path}:{line}", ""))
    return top, layers


def _record(block: Block, statement: str, place: str) -> None:
    key, _, value = "".join(statement.split()).partition("=")
    shown = statement.splitlines()[0].strip()[:60]
    if not (re.fullmatch(r"\w+", key) and value):
        raise InputError(f"{place}: expected `KEY = value;`, not `{shown}`")
    if "=" in value:
        raise InputError(f"{place}: a `;` is missing after `{shown}`")
    if (first := block.settings.setdefault(key, Node(value, place))).value != value:
        raise InputError(f"{place}: `{key}` already has another value, at {first.place}")


def _resembles(word: str, key: str) -> bool:
    return difflib.SequenceMatcher(None, word[:100].upper(), key).ratio() > 0.8
