"""Checks a node against a model, and turns each error into a message for the user."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from cudacnn.config.document import Node, Origin, did_you_mean, nearest
from cudacnn.config.hints import key_hint, value_hint
from cudacnn.config.keys import descend
from cudacnn.errors import InputError
from cudacnn.layers.options import IdleOption

Model = TypeVar("Model", bound=BaseModel)

MAX_SHOWN = 10
EXPECTED_TYPES = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}


@dataclass(frozen=True)
class Problem:
    """One line of a ConfigError. A repeated block's problems compare equal, so are listed once."""

    place: str
    text: str
    subject: str = field(default="", compare=False)

    @classmethod
    def of(cls, error: InputError) -> Self:
        place, _, text = str(error).partition(": ")
        return cls(place, text)

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.place, self.subject, self.text)))


class ConfigError(InputError):
    """Every problem that was found, a line each, in the order of the file."""

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        lines = [str(each) for each in sorted(dict.fromkeys(self.problems), key=_line_number)]
        if len(lines) == 1:
            return lines[0]
        more = [f"and {len(lines) - MAX_SHOWN:,} more"] if len(lines) > MAX_SHOWN else []
        return "\n  ".join([f"the config has {len(lines):,} errors:", *lines[:MAX_SHOWN], *more])


def _line_number(problem: Problem) -> tuple[str, int]:
    """Sorts problems by file and line. Overrides have neither, and come first."""
    found = re.fullmatch(r"(.*):(\d+)", problem.place)
    return (found[1], int(found[2])) if found else ("", 0)


def validate(
    model: type[Model], node: Node, problems: list[Problem], subject: str = ""
) -> Model | None:
    """Builds the model from the node, or returns None and adds what is wrong to `problems`."""
    while True:
        try:
            return model.model_validate(node.plain())
        except ValidationError as failure:
            errors = failure.errors()
        mended = [_coerce(_locate(node, e)[0], e) or _drop_idle_key(node, e) for e in errors]
        if not any(mended):
            problems += _problems(model, node, errors, subject)
            return None


def may_drop(mapping: Node, idle: IdleOption) -> bool:
    """Whether a key with no effect was inherited, or lost its effect through an override."""
    origin = descend(mapping, idle.key)[0].origin
    if Origin.INHERITED in origin or Origin.OVERRIDE in origin:
        return Origin.INHERITED in origin
    for cause in idle.causes:
        node, is_absent = descend(mapping, cause)  # an override of a whole section may remove it
        if any(Origin.OVERRIDE in each.origin for each in ([node] if is_absent else node.walk())):
            return True
    return False


def _drop_idle_key(root: Node, error: ErrorDetails) -> bool:
    if not isinstance(idle := error.get("ctx", {}).get("error"), IdleOption):
        return False
    mapping = _locate(root, error | {"ctx": {}})[0]
    return may_drop(mapping, idle) and bool(mapping.value.pop(idle.key, None))


def _locate(node: Node, error: ErrorDetails) -> tuple[Node, list[str]]:
    """The node that an error is about, and its keys. Steps that name a union's arm are skipped."""
    keys = []
    for step in (*error["loc"], getattr(error.get("ctx", {}).get("error"), "key", None)):
        if isinstance(node.value, dict) and step in node.value:
            node = node.value[step]
            keys.append(str(step))
        elif isinstance(node.value, list) and isinstance(step, int):
            node = node.value[step]
    return node, keys


def _coerce(node: Node, error: ErrorDetails) -> bool:
    """Converts a scalar to the expected type: a class name such as `007` to text, 1e3 to int."""
    if error["type"] == "string_type" and isinstance(node.value, int | float):
        node.value = node.text or str(node.value)
    elif error["type"] == "int_type" and isinstance(node.value, float) and node.value % 1 == 0:
        node.value = int(node.value)
    else:
        return False
    return True


def _problems(
    model: type[BaseModel], root: Node, errors: list[ErrorDetails], subject: str
) -> Iterator[Problem]:
    """Yields one problem for each wrong value. Of a union's errors, it takes the most specific."""
    groups: dict[tuple[int, str], list[ErrorDetails]] = {}
    for error in errors:
        missing = str(error["loc"][-1]) if error["type"] == "missing" else ""
        groups.setdefault((id(_locate(root, error)[0]), missing), []).append(error)
    texts: dict[int, str] = {}  # by the identity of their node
    for (_, missing), arms in sorted(groups.items(), key=lambda group: bool(group[0][1])):
        error = min(arms, key=lambda arm: (_is_wrong_kind(arm), -len(arm["loc"])))
        node = _locate(root, error)[0]
        if _is_wrong_kind(error):
            inside = {id(child) for child in node.walk() if child is not node}
            if any(at in inside or (at == id(node) and lacks) for at, lacks in groups):
                continue  # another arm took this kind of value, and found the real error
        siblings = " ".join(texts.get(id(n), "") for n in node.value.values()) if missing else ""
        if re.search(rf"did you mean `(\w+\.)*{missing}[`.]", siblings):
            continue  # the key is only misspelt
        text = texts[id(node)] = _explain(model, root, error, arms)
        yield Problem(node.place, text, subject)


def _is_wrong_kind(error: ErrorDetails) -> bool:
    return error["type"] in EXPECTED_TYPES or error["type"] == "literal_error"


def _explain(
    model: type[BaseModel], root: Node, error: ErrorDetails, arms: list[ErrorDetails]
) -> str:
    node, keys = _locate(root, error)
    key = ".".join(keys)
    match error["type"]:
        case "extra_forbidden":
            problem = f"unknown key `{key}`{key_hint(model, keys, node)}"
        case "missing":
            problem = f"`{'.'.join([*keys, str(error['loc'][-1])])}` is missing"
        case "value_error":
            problem = str(error["ctx"]["error"])
            problem = problem if "`" in problem or not key else f"`{key}` {problem}"
        case _ if _is_wrong_kind(error):
            problem = f"`{key}` {_wrong_kind(node, arms)}{value_hint(key, node)}"
        case _:
            rule = re.sub(r"^\w+ should", "must", error["msg"]).split(" after validation")[0]
            problem = f"`{key}` {rule}, not {_shown(node)}"
    return problem


def _wrong_kind(node: Node, arms: list[ErrorDetails]) -> str:
    """The message for a value of the wrong type, which lists what the union's arms accept."""
    choices = " ".join(arm["ctx"]["expected"] for arm in arms if arm["type"] == "literal_error")
    words = re.findall("'(.+?)'", choices)
    *most, last = dict.fromkeys(
        [EXPECTED_TYPES[a["type"]] for a in arms if a["type"] in EXPECTED_TYPES] + words
    )
    wanted = f"{', '.join(most)} or {last}" if most else last
    if not isinstance(node.value, str):
        return f"must be {wanted}, not {_shown(node)}"
    match = nearest(node.value, words)
    return f"must be {wanted}, not the text {_shown(node)}{did_you_mean(match) if match else ''}"


def _shown(node: Node) -> str:
    return "empty" if node.value is None else f"`{str(node.text or node.plain())[:60]}`"
