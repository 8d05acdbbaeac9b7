"""Checks a node against a model, and turns the first error into a message for the user."""

import re
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from cudacnn.config.document import Node, suggestion
from cudacnn.errors import InputError
from cudacnn.layers.options import IdleOption

Model = TypeVar("Model", bound=BaseModel)

EXPECTED_TYPES = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}


class IdleKey(InputError):
    """The key of `node` has no effect, given the other keys."""

    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(node.error(problem))
        self.node = node


def validate(model: type[Model], node: Node, subject: str = "") -> Model:
    while True:
        try:
            return model.model_validate(node.plain())
        except ValidationError as failure:
            errors = failure.errors()
        coerced = [_coerce(_locate(node, error)[0], error) for error in errors]
        if not any(coerced):
            raise _explain(model, node, errors, subject)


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


def _explain(
    model: type[BaseModel], root: Node, errors: list[ErrorDetails], subject: str
) -> InputError:
    # A misspelt key also makes the right one missing, and a union fails once for each arm: the
    # error to show is the most specific.
    def rank(error: ErrorDetails) -> tuple[bool, bool, int]:
        depth = len(error["loc"])
        return error["type"] != "extra_forbidden", error["type"] in EXPECTED_TYPES, -depth

    error = min(errors, key=rank)
    node, keys = _locate(root, error)
    key = ".".join(keys)
    match error["type"]:
        case "extra_forbidden":
            hint = suggestion(keys[-1], _valid_keys(model, keys[:-1]))
            problem = f"unknown key `{key}`{hint}"
        case "missing":
            problem = f"`{'.'.join([*keys, str(error['loc'][-1])])}` is missing"
        case "value_error":
            problem = str(error["ctx"]["error"])
            problem = problem if "`" in problem or not key else f"`{key}` {problem}"
        case kind if kind in EXPECTED_TYPES or kind == "literal_error":
            arms = [arm for arm in errors if _locate(root, arm)[0] is node]
            problem = f"`{key}` {_wrong_kind(node, arms)}"
        case _:
            rule = re.sub(r"^\w+ should", "must", error["msg"]).split(" after validation")[0]
            problem = f"`{key}` {rule}, not {_shown(node)}"
    problem = f"{subject}: {problem}" if subject else problem
    is_idle = isinstance(error.get("ctx", {}).get("error"), IdleOption)
    return IdleKey(node, problem) if is_idle else node.error(problem)


def _wrong_kind(node: Node, arms: list[ErrorDetails]) -> str:
    choices = " ".join(arm["ctx"]["expected"] for arm in arms if arm["type"] == "literal_error")
    words = re.findall("'(.+?)'", choices)
    *most, last = dict.fromkeys(
        [EXPECTED_TYPES[a["type"]] for a in arms if a["type"] in EXPECTED_TYPES] + words
    )
    wanted = f"{', '.join(most)} or {last}" if most else last
    if not isinstance(node.value, str):
        return f"must be {wanted}, not {_shown(node)}"
    return f"must be {wanted}, not the text {_shown(node)}{suggestion(node.value, words)}"


def _shown(node: Node) -> str:
    return "empty" if node.value is None else f"`{str(node.text or node.plain())[:60]}`"


def _valid_keys(model: type[BaseModel], keys: list[str]) -> list[str]:
    for key in keys:
        model = next(_models_in(model.model_fields[key].annotation))
    names = [field.alias or name for name, field in model.model_fields.items()]
    return [*names, "input", "type"] if "inputs" in names else names


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)
