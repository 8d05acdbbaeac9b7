"""Dotted keys, such as `train.lr` and `network.conv1.channels`, into a tree of nodes."""

from cudacnn.config.document import Node, suggestion
from cudacnn.errors import InputError


def children(node: Node) -> dict[str, Node]:
    """A node's children by key. The items of a list go by their `name`, or their index from 0."""
    if not isinstance(node.value, list):
        return node.value if isinstance(node.value, dict) else {}
    numbered = {str(index): item for index, item in enumerate(node.value)}
    named = {str(name.text): item for item in node.value if (name := find(item, "name"))}
    return numbered | named


def descend(node: Node, key: str) -> tuple[Node, str]:
    """Follows a dotted key as far as it leads. Returns that node, and the rest of the key."""
    steps = children(node) if key else {}
    for step in sorted(steps, key=len, reverse=True):  # a name may have dots of its own
        if f"{key}.".startswith(f"{step}."):
            return descend(steps[step], key[len(step) + 1 :])
    return node, key


def find(root: Node, key: str) -> Node | None:
    node, rest = descend(root, key)
    return None if rest else node


def find_or_create(root: Node, key: str, place: str) -> Node:
    node, rest = descend(root, key)
    for step in filter(None, rest.split(".")):
        if node.value is None:
            node.value = {}
        if not isinstance(node.value, dict):
            hint = suggestion(step, children(node))
            raise InputError(f"{place}: there is no `{step}` to set{hint}")
        node = node.value.setdefault(step, Node(None, place))
    return node
