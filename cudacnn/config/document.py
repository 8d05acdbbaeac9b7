"""YAML as a tree of values that remember where they were written."""

import base64
import difflib
import enum
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import yaml
from msgspec import Struct

from cudacnn.errors import InputError

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # after aliases and blocks are expanded
MAX_DEPTH = 32
MAX_CHOICES = 40  # listed in a message

# PyYAML's own rules read 1e-3 as text, 010 as 8 and 1:30 as 90.
INTEGER = re.compile(r"[-+]?\d[\d_]{0,30}", re.ASCII)
REAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
WORDS: dict[str, bool | None] = (
    dict.fromkeys(["true", "yes", "on"], True)
    | dict.fromkeys(["false", "no", "off"], False)
    | dict.fromkeys(["null", "~", ""])
)
# YAML takes a non-breaking space for a letter, even as an indent or after a colon or a dash.
MISPLACED_SPACE = re.compile(r"(-|[\w.]+:)?\xa0|[\d.]+\xa0+$")
NON_BREAKING_SPACE = (
    "this line has a non-breaking space, as text copied from a web page often does; "
    "type an ordinary space there"
)


class Origin(enum.Flag):
    """Where a value came from."""

    FILE = 0
    RECIPE = enum.auto()
    INHERITED = enum.auto()  # through `extends`, or from the run that is resumed
    OVERRIDE = enum.auto()


class Node(Struct):
    value: Any  # a scalar, a list of nodes, or a dict of them
    place: str  # such as "net.yaml:12"
    text: str | None = None  # a scalar as it was typed
    origin: Origin = Origin.FILE

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [n.plain() for n in self.value] if isinstance(self.value, list) else self.value

    def walk(self) -> Iterator["Node"]:
        yield self
        if isinstance(self.value, dict | list):
            for child in self.value.values() if isinstance(self.value, dict) else self.value:
                yield from child.walk()

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")

    def mark(self, origin: Origin) -> "Node":
        """Adds that origin to this node and to all within it."""
        for node in self.walk():
            node.origin |= origin
        return self

    def mapping(self, what: str) -> dict[str, "Node"]:
        if not isinstance(self.value, dict):
            raise self.error(f"{what} must be a mapping, such as {{key: value}}")
        return self.value

    def items(self, what: str) -> list["Node"]:
        if not isinstance(self.value, list) or not self.value:
            raise self.error(f"{what} must be a list, with a `-` before each item")
        return self.value


def nearest(word: object, choices: Iterable[str], cutoff: float = 0.66) -> str | None:
    """The choice that `word` is probably a misspelling of."""
    typed, spellings = str(word).lower()[:100], {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(typed, spellings, 1, cutoff)
    # Two swapped letters are half of a short word, which difflib then finds too different.
    close += [each for each in spellings if sorted(each) == sorted(typed)]
    return spellings[close[0]] if close else None


def did_you_mean(*choices: str) -> str:
    return f"; did you mean {' or '.join(f'`{choice}`' for choice in choices)}?"


def suggestion(word: object, choices: Iterable[str]) -> str:
    """The end of a message: the nearest choice or, if none is near, all of them."""
    choices = list(choices)
    if match := nearest(word, choices):
        return did_you_mean(match)
    return f"; the choices are {', '.join(choices)}" if 0 < len(choices) <= MAX_CHOICES else ""


def parse(source: bytes | str, name: str, numbered: bool = True) -> Node:
    """Parses YAML. A node's place is `name`, with its line if `numbered`."""

    def place(mark: Any) -> str:
        return f"{name}:{mark.line + 1}" if numbered else name

    if len(source) > MAX_BYTES:
        raise InputError(f"{name}: a config may be at most {MAX_BYTES >> 20} MiB")
    try:
        _refuse_deep_nesting(yaml.parse(source, yaml.CSafeLoader), place)
        root = yaml.compose(source, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        opened = error.context_mark
        context = f" {error.context} from line {opened.line + 1}" if opened and numbered else ""
        line, problem = _invisible_fault(source, error) or (None, f"{error.problem}{context}")
        where = f"{name}:{line}" if line and numbered else place(error.problem_mark)
        raise InputError(f"{where}: {problem}") from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError(f"{name}: this is not UTF-8 text; save it as UTF-8") from None
    if root is None:
        return Node(None, name, "")
    return _convert(root, place(root.start_mark), place, iter(range(MAX_VALUES)), 0)


def _invisible_fault(source: bytes | str, error: yaml.MarkedYAMLError) -> tuple[int, str] | None:
    """Finds a tab, fence or non-breaking space, for which PyYAML's message would be puzzling."""
    text = source if isinstance(source, str) else source.decode(errors="replace")
    at, lines = error.problem_mark.line if error.problem_mark else 0, text.split("\n")
    # The parser may notice only on the next line.
    for number, line in list(enumerate(lines, 1))[max(at - 1, 0) : at + 1]:
        if re.match(" *\t", line):
            return number, "this line is indented with a tab; YAML allows only spaces"
        if line.startswith("```"):
            return number, "``` is a Markdown fence, not YAML; delete this line"
        if "\xa0" in line.partition("#")[0]:
            return number, NON_BREAKING_SPACE
    return None


def _refuse_deep_nesting(events: Iterable[yaml.Event], place: Callable[[Any], str]) -> None:
    """libyaml's composer recurses in C, so deep nesting would overflow its stack."""
    depth = 0
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{place(event.start_mark)}: nested more than {MAX_DEPTH} deep")


def _convert(
    node: yaml.Node, here: str, place: Callable[[Any], str], budget: Iterator[int], depth: int
) -> Node:
    if next(budget, None) is None:
        raise InputError(f"{here}: with its aliases, the config passes {MAX_VALUES:,} values")
    if depth > MAX_DEPTH:
        raise InputError(
            f"{here}: with its aliases, the config is nested more than {MAX_DEPTH} deep"
        )
    if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
        raise InputError(f"{here}: tags such as `{node.tag}` are not read")
    if isinstance(node, yaml.ScalarNode):
        if node.tag.endswith(":binary"):
            return _file_name(node.value, here)
        _refuse_non_breaking_space(node, here)
        return Node(node.value if node.style else _scalar(node.value), here, node.value)
    if isinstance(node, yaml.SequenceNode):
        items = [_convert(n, place(n.start_mark), place, budget, depth + 1) for n in node.value]
        return Node(items, here)
    own: dict[str, Node] = {}
    for key, value in node.value:
        child = _convert(value, place(key.start_mark), place, budget, depth + 1)
        if not isinstance(key, yaml.ScalarNode):
            raise child.error("a key must be a word")
        _refuse_non_breaking_space(key, child.place)
        if key.value in own:
            raise child.error(f"duplicate key `{key.value}`, first at {own[key.value].place}")
        own[key.value] = child
    merged = own.pop("<<", Node([], here))
    for parent in merged.value if isinstance(merged.value, list) else [merged]:
        own = parent.mapping("what `<<` merges") | own
    return Node(own, here)


def _refuse_non_breaking_space(scalar: yaml.ScalarNode, here: str) -> None:
    if not scalar.style and MISPLACED_SPACE.match(scalar.value):
        raise InputError(f"{here}: {NON_BREAKING_SPACE}")


def _file_name(encoded: str, here: str) -> Node:
    try:
        name = os.fsdecode(base64.b64decode(encoded))
    except ValueError:
        raise InputError(f"{here}: a !!binary value must be base64") from None
    return Node(name, here, name)


def _scalar(text: str) -> Any:
    if INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text) if REAL.fullmatch(text) else WORDS.get(text.lower(), text)
