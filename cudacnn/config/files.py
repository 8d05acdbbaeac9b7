"""Finds and reads config files, with the files that `extends` and `network` name."""

import fnmatch
import inspect
import os
from pathlib import Path
from typing import NamedTuple

from cudacnn.config.document import MAX_BYTES, Node, Origin, parse, suggestion
from cudacnn.config.hub import BACKBONES
from cudacnn.config.keys import children, find
from cudacnn.errors import InputError
from cudacnn.layers import Layer

RECIPES = Path(inspect.getfile(Layer)).parent.with_name("configs")  # always beside layers/
PATH_KEYS = (
    "data.path", "data.images", "data.unlabelled", "train.weights", "train.teacher", "network",
)  # fmt: skip
MAX_ANCESTORS = 16
AUTO = "auto"  # as `network` or `train.weights`: see backbones.py
DEFAULT_BACKBONE = "convnext_tiny"
BY_BACKBONE_SECTIONS = ("data", "augment", "train", "vote")


class FineTuning(NamedTuple):
    """What the entries of `by_backbone` are matched against."""

    backbone: str | None
    has_teacher: bool


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def find_config(name: str | Path) -> Path:
    """The path of the file of that name, or else of the shipped recipe."""
    if Path(name).is_file():
        return Path(name)
    if str(name) in recipe_names():
        return RECIPES / f"{name}.yaml"
    raise InputError(f"`{name}` is neither a file nor a recipe{suggestion(name, recipe_names())}")


def source_of(path: Path) -> str:
    """A config's identity: a recipe's name, or a file's full path."""
    return path.stem if _is_recipe(path) else str(path.resolve())


def _is_recipe(path: Path) -> bool:
    return path.resolve().parent == RECIPES.resolve()


def read_config(
    path: Path, tuning: FineTuning | None = None, descendants: tuple[Path, ...] = ()
) -> Node:
    """Reads and resolves a file. `descendants` are the files whose `extends` led here."""
    try:
        with path.open("rb") as file:
            root = parse(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if _is_recipe(path):
        root.mark(Origin.RECIPE)
    return resolve(root, path.parent, tuning, (*descendants, path.resolve()))


def resolve(
    root: Node, folder: Path, tuning: FineTuning | None = None, files: tuple[Path, ...] = ()
) -> Node:
    """Makes the paths absolute, starting from `folder`, and merges in what the config extends.

    Each file's settings for `tuning` count as if they were written in that file's own sections.
    """
    root.mapping("a config, with its `data` and `network`,")
    _apply_backbone_settings(root, tuning)
    for key in PATH_KEYS:
        if node := find(root, key):
            make_absolute(node, key, folder)
    extends = root.value.pop("extends", None)
    if not extends or extends.value is None:
        return root
    base = read_config(_base_path(extends, folder, files), tuning, files)
    network = find(root, "network")
    if isinstance(network.value, dict) if network else "blocks" in root.value:
        if (inherited := find(base, "network")) and inherited.value == AUTO:
            inherited.value = DEFAULT_BACKBONE
        include_network(base)  # this config edits the base's layers, so they must be there
    return _merged(base.mark(Origin.INHERITED), root)


def _apply_backbone_settings(root: Node, tuning: FineTuning | None) -> None:
    """Takes `by_backbone` out of the config, and merges in the entries that match."""
    entries = root.value.pop("by_backbone", None)
    for entry in entries.items("`by_backbone`") if entries and entries.value is not None else ():
        sections = dict(entry.mapping("an entry of `by_backbone`"))
        if not (match := sections.pop("match", None)):
            raise entry.error("an entry of `by_backbone` needs a `match`, such as resnet*")
        teacher = sections.pop("teacher", Node(None, entry.place))
        if not isinstance(teacher.value, bool | None):
            raise teacher.error("`teacher` must be true or false")
        matched: set[str] = set()
        for pattern in match.items("`match`") if isinstance(match.value, list) else [match]:
            if not (names := fnmatch.filter(BACKBONES, pattern.text or "")):
                hint = suggestion(pattern.text, BACKBONES)
                raise pattern.error(f"this `match` names no backbone{hint}")
            matched.update(names)
        for name, node in sections.items():
            if name not in BY_BACKBONE_SECTIONS:
                hint = suggestion(name, BY_BACKBONE_SECTIONS)
                raise node.error(f"`by_backbone` cannot change `{name}`{hint}")
        if tuning and tuning.backbone in matched and teacher.value in (None, tuning.has_teacher):
            _merged(root, Node(sections, entry.place))


def _base_path(extends: Node, folder: Path, files: tuple[Path, ...]) -> Path:
    if not (name := extends.text):
        raise extends.error("`extends` must name one recipe or file")
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path's raises for an unknown user)
    if not os.path.isfile(path):  # noqa: PTH113 (Path's raises for a name that is too long)
        if name not in recipe_names():
            hint = suggestion(name, [*recipe_names(), *(p.name for p in folder.glob("*.yaml"))])
            raise extends.error(f"`{name[:200]}` is neither a file nor a recipe{hint}")
        path = RECIPES / f"{name}.yaml"
    if path.resolve() in files:
        cycle = [*files[files.index(path.resolve()) :], path]
        raise extends.error(f"`extends` forms a cycle: {' -> '.join(p.name for p in cycle)}")
    if len(files) > MAX_ANCESTORS:
        raise extends.error(f"`extends` is nested more than {MAX_ANCESTORS} deep")
    return path


def _merged(base: Node, own: Node, key: str = "") -> Node:
    """Lays `own` over `base`: mappings merge, a mapping edits a list, and all else replaces."""
    if not (isinstance(own.value, dict) and isinstance(base.value, dict | list)):
        return own
    if isinstance(base.value, dict):
        for name, node in own.value.items():
            inherited = base.value.get(name)
            base.value[name] = _merged(inherited, node, name) if inherited else node
            # Null restores the default, except in `columns`, where it means "no such column".
            if inherited and node.value is None and key != "columns":
                del base.value[name]
        return Node(base.value, own.place)
    for name, node in own.value.items():
        if not (item := children(base).get(name)):
            hint = suggestion(name, (each for each in children(base) if not each.isdigit()))
            raise node.error(f"the `{key}` that this extends has no `{name}` to change{hint}")
        base.value = [_merged(item, node) if each is item else each for each in base.value]
    return base


def include_network(root: Node) -> None:
    """Replaces a `network` that names a recipe or a file with the layers and blocks there."""
    network = find(root, "network")
    if network and isinstance(network.value, str) and network.value != AUTO:
        try:
            included = read_config(find_config(network.value)).value
        except InputError as error:
            raise network.error(str(error)) from None
        root.value["network"] = included.get("network", network)
        root.value["network"].items("the `network` that is borrowed")
        root.value["network"].text = network.value
        root.value["network"].origin |= network.origin
        if "blocks" in included:
            root.value["blocks"] = included["blocks"]


def make_absolute(node: Node, key: str, folder: Path) -> None:
    """Makes the key's path absolute, or each of the paths that `data.path` lists."""
    for each in node.value if key == "data.path" and isinstance(node.value, list) else [node]:
        if each.text and each.value is not None:
            each.value = each.text = absolute_path(key, each.text, folder)


def absolute_path(key: str, text: str, folder: Path) -> str:
    """Makes a key's path absolute, but leaves `auto`, a recipe's name or a model's on the hub."""
    if text == AUTO and not key.startswith("data."):
        return text
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (Path's raises for an unknown user)
    exists = os.path.isfile if key == "network" else os.path.exists
    is_path = key.startswith("data.") or exists(path)
    return os.path.abspath(path) if is_path else text  # noqa: PTH100 (keeps the user's links)
