"""Finds a config, applies overrides to it, and checks it."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cudacnn.config.blocks import expand
from cudacnn.config.document import MAX_BYTES, Node, parse, suggestion
from cudacnn.config.schema import Config, Override, Sections
from cudacnn.config.validation import IdleKey, validate
from cudacnn.errors import InputError
from cudacnn.layers import LAYER_TYPES, NetworkError, breadth_first

RECIPES = Path(__file__).parent.parent / "configs"
PATH_KEYS = ("data.path", "data.images", "train.weights", "network")


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def find_config(name: str | Path) -> Path:
    """A file, or else a shipped recipe."""
    if Path(name).is_file():
        return Path(name)
    if str(name) in recipe_names():
        return RECIPES / f"{name}.yaml"
    raise InputError(f"`{name}` is neither a file nor a recipe{suggestion(name, recipe_names())}")


def source_of(path: Path) -> str:
    """A config's identity: a recipe's name, or a file's full path."""
    return path.stem if path.resolve().parent == RECIPES.resolve() else str(path.resolve())


def load_config(
    name: str | Path, overrides: Sequence[str] = (), earlier: Sequence[Override] = ()
) -> Config:
    """`earlier` are a resumed run's overrides. Each holds unless the file's value has changed."""
    path = find_config(name)
    return _build(_read(path), path.stem, source_of(path), overrides, earlier)


def parse_config(
    text: str, name: str = "config", overrides: Sequence[str] = (), source: str = ""
) -> Config:
    """Its paths are relative to the working folder."""
    root = parse(text, name)
    _make_paths_absolute(root, Path())
    return _build(root, name, source or name, overrides, ())


def saved_config(text: str, name: str, source: str) -> Config:
    """A checkpoint's config. A key that has no effect in this release is dropped, not refused."""
    root = parse(text, name)
    _make_paths_absolute(root, Path())
    return _without_idle_keys(root, name, source, is_error=lambda idle: False)


def _read(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            root = parse(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    _make_paths_absolute(root, path.parent)
    return root


def _make_paths_absolute(root: Node, folder: Path) -> None:
    root.mapping("a config, with its `data` and `network`,")
    for key in PATH_KEYS:
        if (node := _find(root, key)) and node.text and node.value is not None:
            node.value = node.text = _absolute(key, node.text, folder)


def _absolute(key: str, text: str, folder: Path) -> str:
    """`train.weights` and `network` may also name a model on the hub or a recipe."""
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (Path's raises for an unknown user)
    is_path = key.startswith("data.") or (os.path.isfile if key == "network" else os.path.exists)(
        path
    )
    return os.path.abspath(path) if is_path else text  # noqa: PTH100 (keeps the user's links)


def _children(node: Node) -> dict[str, Node]:
    """Items of a list go by their `name`, or their index from 0."""
    if not isinstance(node.value, list):
        return node.value if isinstance(node.value, dict) else {}
    numbered = {str(index): item for index, item in enumerate(node.value)}
    named = {str(name.text): item for item in node.value if (name := _find(item, "name"))}
    return numbered | named


def _descend(node: Node, key: str) -> tuple[Node, str]:
    """Follows a dotted key as far as it leads. Returns that node, and the rest of the key."""
    children = _children(node) if key else {}
    for step in sorted(children, key=len, reverse=True):  # a name may have dots of its own
        if f"{key}.".startswith(f"{step}."):
            return _descend(children[step], key[len(step) + 1 :])
    return node, key


def _find(root: Node, key: str) -> Node | None:
    node, rest = _descend(root, key)
    return None if rest else node


def _find_or_create(root: Node, key: str, place: str) -> Node:
    node, rest = _descend(root, key)
    for step in filter(None, rest.split(".")):
        if node.value is None:
            node.value = {}
        if not isinstance(node.value, dict):
            hint = suggestion(step, _children(node))
            raise InputError(f"{place}: there is no `{step}` to set{hint}")
        node = node.value.setdefault(step, Node(None, place))
    return node


def _parse_override(argument: str) -> Override:
    key, equals, text = argument.partition("=")
    if not (equals and all(key.split(".")) and key.count(".") < 16):
        raise InputError(f"`{argument}` is not an override, such as train.lr=0.1")
    return Override(key=key, text=_absolute(key, text, Path()) if _is_path(key, text) else text)


def _is_path(key: str, text: str) -> bool:
    return key in PATH_KEYS and text not in ("", "null") and (key != "network" or text[0] != "[")


def _place(override: Override) -> str:
    return f"{override.key}={override.text[:60]}"


def _apply(root: Node, override: Override) -> Override:
    key, text, place = override.key, override.text, _place(override)
    given = Node(text, place, text) if _is_path(key, text) else parse(text, place, numbered=False)
    node = _find_or_create(root, key, place)
    replaced = node.plain()
    node.value, node.place, node.text = given.value, place, given.text
    _include_network(root)
    return override.model_copy(update={"replaced": replaced})


def _include_network(root: Node) -> None:
    """`network: resnet50` takes the layers and blocks of that recipe or file."""
    network = _find(root, "network")
    if network and isinstance(network.value, str):
        try:
            included = _read(find_config(network.value)).value
        except InputError as error:
            raise network.error(str(error)) from None
        root.value["network"] = included.get("network", network)
        root.value["network"].items("the `network` that is borrowed")
        if "blocks" in included:
            root.value["blocks"] = included["blocks"]


def _build(
    root: Node, name: str, source: str, overrides: Sequence[str], earlier: Sequence[Override]
) -> Config:
    _include_network(root)
    as_written, applied = copy.deepcopy(root), []
    for override in earlier:
        node = _find(root, override.key)
        if not node or node.plain() == override.replaced:
            applied.append(_apply(root, override))
    typed = [_apply(root, _parse_override(argument)) for argument in overrides]

    def is_error(idle: IdleKey) -> bool:
        """A key of the file that only an override made ineffective is dropped, not refused."""
        if idle.node.place in map(_place, typed):
            return True
        try:
            _checked(as_written, name, source)
        except InputError as error:
            return str(error) == str(idle)
        return False

    return replace(_without_idle_keys(root, name, source, is_error), overrides=applied + typed)


def _without_idle_keys(
    root: Node, name: str, source: str, is_error: Callable[[IdleKey], bool]
) -> Config:
    while True:
        try:
            return _checked(root, name, source)
        except IdleKey as idle:
            if is_error(idle) or not root.remove(idle.node):
                raise


def _checked(root: Node, name: str, source: str) -> Config:
    keys = {key: node for key, node in root.value.items() if node.value is not None}
    known = [*Sections.model_fields, "network", "blocks"]
    for key in (key for key in root.value if key not in known):
        raise root.value[key].error(f"unknown key `{key}`{suggestion(key, known)}")
    network, blocks = keys.pop("network", None), keys.pop("blocks", None)
    sections = validate(Sections, Node(keys, root.place))
    if not network:
        raise root.error("`network` is missing")
    flat = expand(network, blocks)
    layers = [validate(LAYER_TYPES[f.type], f.node, f"layer `{f.name}`") for f in flat]
    keys["network"] = Node([f.node for f in flat], network.place)
    places = dict(_places(Node(keys, root.place), ""))
    config = Config(name, source, layers=layers, places=places, **dict(sections))
    try:
        breadth_first(layers)
    except NetworkError as error:
        raise config.network_error(error) from None
    for key, reason in config.idle_keys().items():
        raise IdleKey(_descend(root, key)[0], f"`{key}` has no effect {reason}")
    return config


def _places(node: Node, key: str) -> Iterator[tuple[str, str]]:
    yield key, node.place
    children = dict(enumerate(node.value)) if isinstance(node.value, list) else node.value
    if isinstance(children, dict):
        for step, child in children.items():
            yield from _places(child, f"{key}.{step}" if key else str(step))
