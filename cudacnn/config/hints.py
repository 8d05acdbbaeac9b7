"""What to suggest for an unknown key or layer type, which often comes from another trainer."""

import functools
import re
import typing
from collections.abc import Iterator
from pathlib import Path

import yaml
from pydantic import BaseModel

from cudacnn.config.document import Node, did_you_mean, nearest, suggestion
from cudacnn.config.schema import Sections

OUTSIDE_SECTIONS = ["network", "blocks", "extends"]


def key_hint(model: type[BaseModel], keys: list[str], node: Node) -> str:
    """The end of the message for the unknown key at `keys` in `model`. `node` is its value."""
    *parents, word = keys
    valid, prefix = _valid_keys(model, parents), "".join(f"{key}." for key in parents)
    section = "keys" if model is Sections else "layer_keys"
    local = [key for key in valid if _matches(word, key, section, prefix)]
    if local or model is not Sections:
        return did_you_mean(*(prefix + key for key in local)) if local else suggestion(word, valid)
    if len(parents) > 1 and (match := nearest(word, valid)):
        return did_you_mean(match)
    # `trainer: {max_epochs: 3}` is better explained by its inner key than by its outer one.
    if isinstance(node.value, dict) and len(node.value) == 1:
        [inner] = node.value
        if found := _keys_called(inner):
            return did_you_mean(*found)
    if hint := any_section_hint(word, misspelt=False):
        return hint
    if match := nearest(word, valid):
        return did_you_mean(prefix + match)
    return any_section_hint(word) or suggestion(word, valid)


def any_section_hint(word: str, misspelt: bool = True) -> str:
    """Looks for the word among all sections' keys and other trainers' names. Empty if not found."""
    for advice, names in _other_names()["advice"].items():
        if _squeezed(word) in names:
            return f"; {advice}"
    found = _keys_called(word)
    if misspelt and not found:
        spellings = [key.rpartition(".")[2] for key in _all_keys()]
        spellings += [name for names in _other_names()["keys"].values() for name in names]
        found = _keys_called(match) if (match := nearest(_squeezed(word), spellings, 0.8)) else []
    return did_you_mean(*found) if found else ""


def value_hint(key: str, node: Node) -> str:
    """Suggests `data.path` for a folder that is given as `data` or `dataset`, as others take it."""
    is_folder = key == "data" or (key == "data.dataset" and re.search(r"[/\\.]", str(node.value)))
    return did_you_mean("data.path") if is_folder and isinstance(node.value, str) else ""


def layer_type_hint(kind: str, known: list[str]) -> str:
    word = re.sub(r"[123]d$", "", _squeezed(kind))
    found = [ours for ours, names in _other_names()["layer_types"].items() if word in names]
    return did_you_mean(*found) if found else suggestion(word, known)


def _matches(word: str, key: str, section: str, prefix: str) -> bool:
    """Whether the word is that key, differently punctuated, or another trainer's name for it."""
    names = _other_names()[section].get(prefix + key, [])
    return _squeezed(word) in (_squeezed(key), *names)


def _keys_called(word: str) -> list[str]:
    parts = [key.rpartition(".") for key in _all_keys()]
    return [a + dot + key for a, dot, key in parts if _matches(word, key, "keys", a + dot)]


def _all_keys() -> list[str]:
    sections = ["train", "data", "augment", "vote"]
    inner = [f"{name}.{key}" for name in sections for key in _valid_keys(Sections, [name])]
    return [*inner, *_valid_keys(Sections, [])]


def _squeezed(word: str) -> str:
    return re.sub(r"[-_ ]", "", word.lower())


@functools.cache
def _other_names() -> dict[str, dict[str, list[str]]]:
    tables = yaml.load(Path(__file__).with_suffix(".yaml").read_bytes(), yaml.CSafeLoader)
    return {
        title: {ours: [_squeezed(name) for name in names.split()] for ours, names in table.items()}
        for title, table in tables.items()
    }


def _valid_keys(model: type[BaseModel], keys: list[str]) -> list[str]:
    for key in keys:
        model = next(_models_in(model.model_fields[key].annotation))
    names = [field.alias or name for name, field in model.model_fields.items()]
    if model is Sections:
        return names + OUTSIDE_SECTIONS
    return [*names, "input", "type"] if "inputs" in names else names


def _models_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)
