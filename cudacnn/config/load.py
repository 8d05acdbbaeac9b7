"""Finds a config, applies overrides to it, and checks it."""

import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from cudacnn.config.backbones import Pretraining, resolve_weights
from cudacnn.config.blocks import expand
from cudacnn.config.document import Node, Origin, parse
from cudacnn.config.files import (
    PATH_KEYS,
    FineTuning,
    absolute_path,
    find_config,
    include_network,
    make_absolute,
    read_config,
    resolve,
    source_of,
)
from cudacnn.config.keys import descend, find, find_or_create
from cudacnn.config.schema import Config, Override, Sections
from cudacnn.config.validation import ConfigError, Problem, may_drop, validate
from cudacnn.errors import InputError
from cudacnn.layers import LAYER_TYPES, NetworkError, breadth_first
from cudacnn.layers.options import IdleOption


def load_config(
    name: str | Path, overrides: Sequence[str] = (), earlier: Sequence[Override] = ()
) -> Config:
    """Loads a file or a recipe, with overrides such as `train.lr=0.1`.

    `earlier` are a resumed run's overrides. Each holds unless the file's value has changed.
    """
    path = find_config(name)
    return _build(
        functools.partial(read_config, path), path.stem, source_of(path), overrides, earlier
    )


def parse_config(
    text: str, name: str = "config", overrides: Sequence[str] = (), source: str = ""
) -> Config:
    """Loads a config from its text. Its paths are relative to the working folder."""

    def read(tuning: FineTuning | None) -> Node:
        return resolve(parse(text, name), Path(), tuning)

    return _build(read, name, source or name, overrides, ())


def saved_config(text: str, name: str, source: str) -> Config:
    """Loads a checkpoint's config. A key that has no effect in this release is dropped."""
    return _checked(resolve(parse(text, name), Path()).mark(Origin.INHERITED), name, source)


def _parse_override(argument: str) -> Override:
    key, equals, text = argument.partition("=")
    if not (equals and all(key.split(".")) and key.count(".") < 16):
        raise InputError(f"`{argument}` is not an override, such as train.lr=0.1")
    if _is_path(key, text):
        text = absolute_path(key, text, Path())
    elif key == "data.path" and text.startswith("["):
        make_absolute(paths := parse(text, argument, numbered=False), key, Path())
        text = json.dumps(paths.plain(), ensure_ascii=False)
    return Override(key=key, text=text)


def _is_path(key: str, text: str) -> bool:
    """Whether an override is a path, which is taken as typed and not as YAML."""
    is_list = text.startswith("[") and key in ("network", "data.path") and not os.path.exists(text)  # noqa: PTH110
    return key in PATH_KEYS and text not in ("", "null") and not is_list


def _edits_layers(override: Override) -> bool:
    return override.key.startswith(("network.", "blocks."))


def _build(
    read: Callable[[FineTuning | None], Node],
    name: str,
    source: str,
    overrides: Sequence[str],
    earlier: Sequence[Override],
) -> Config:
    """Resolves the weights, and then builds the config. `read` gives its tree for a backbone."""
    typed = [_parse_override(argument) for argument in overrides]
    root = read(None)
    _override(root, earlier, typed, None)
    pretraining, teacher = resolve_weights(root), find(root, "train.teacher")

    root = read(FineTuning(pretraining.backbone, bool(teacher and teacher.value)))
    applied = _override(root, earlier, typed, pretraining)
    pretraining.fill_in(root)
    return replace(_checked(root, name, source), overrides=applied)


def _override(
    root: Node,
    earlier: Sequence[Override],
    typed: Sequence[Override],
    pretraining: Pretraining | None,
) -> list[Override]:
    """Applies the overrides that hold, and returns them. Layers are edited last, once known."""
    include_network(root)
    pending = [(each, Origin.INHERITED) for each in earlier]
    pending += [(each, Origin.OVERRIDE) for each in typed]
    applied = []
    for override, origin in sorted(pending, key=lambda each: _edits_layers(each[0])):
        if _edits_layers(override):
            if not pretraining:
                break
            pretraining.fill_in(root)
        node = find(root, override.key)
        if origin is Origin.OVERRIDE or not node or node.plain() == override.replaced:
            applied.append(_apply(root, override, origin | Origin.OVERRIDE))
    return applied


def _apply(root: Node, override: Override, origin: Origin) -> Override:
    key, text = override.key, override.text
    place = f"{key}={text[:60]}"
    given = Node(text, place, text) if _is_path(key, text) else parse(text, place, numbered=False)
    if key == "extends":
        raise InputError(f"{place}: `extends` belongs in a file; name that config instead")
    node = find_or_create(root, key, place)
    replaced = node.plain()
    node.value, node.text = given.mark(origin).value, given.text
    node.place, node.origin = place, origin
    for inner in PATH_KEYS:  # within a whole section, as in data={path: photos}
        if inner.startswith(f"{key}.") and (path := find(root, inner)):
            make_absolute(path, inner, Path())
    include_network(root)
    return replace(override, replaced=replaced)


def _checked(root: Node, name: str, source: str) -> Config:
    """Validates the tree, or raises a ConfigError with the problems of every section and layer."""
    known = [*Sections.model_fields, "network", "blocks"]
    keys = {k: node for k, node in root.value.items() if node.value is not None or k not in known}
    network, blocks = keys.pop("network", None), keys.pop("blocks", None)
    problems: list[Problem] = []
    sections = validate(Sections, Node(keys, root.place), problems)
    flat = []
    if network:
        try:
            flat = expand(network, blocks)
        except InputError as error:
            problems.append(Problem.of(error))
    elif not any("`network`" in problem.text for problem in problems):  # as a suggestion
        problems.append(Problem(root.place, "`network` is missing"))
    checked = [validate(LAYER_TYPES[f.type], f.node, problems, f"layer `{f.name}`") for f in flat]
    if problems:
        raise ConfigError(problems)
    assert sections and network
    layers = list(filter(None, checked))
    keys["network"] = Node([f.node for f in flat], network.place)
    places = dict(_places(Node(keys, root.place), ""))
    config = Config(name, source, layers=layers, places=places, **dict(sections))
    try:
        breadth_first(layers)
    except NetworkError as error:
        problems.append(Problem.of(config.network_error(error)))
    for key, why in config.idle_keys().items():
        if may_drop(root, idle := IdleOption(key, why)):
            config = config.with_default(key)
        else:
            problems.append(Problem(descend(root, key)[0].place, str(idle)))
    if problems:
        raise ConfigError(problems)
    return config


def _places(node: Node, key: str) -> Iterator[tuple[str, str]]:
    yield key, node.place
    children = dict(enumerate(node.value)) if isinstance(node.value, list) else node.value
    if isinstance(children, dict):
        for step, child in children.items():
            yield from _places(child, f"{key}.{step}" if key else str(step))
