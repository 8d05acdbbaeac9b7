"""Expands blocks, `repeat` and `when` into a flat list of layers with names and inputs."""

import functools
import math
import re
from collections import Counter
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from cudacnn.config.document import MAX_VALUES, Node, parse, suggestion
from cudacnn.config.hints import layer_type_hint
from cudacnn.layers import DATA, LAYER_TYPES

MAX_LAYERS = 2000
MAX_BLOCK_DEPTH = 8
NAME = re.compile(r"\w[\w./ -]{0,199}")
PRODUCT = re.compile(r"\s*(\$\w+|\d{1,9})(\s*\*\s*(\$\w+|\d{1,9}))*\s*")
STRUCTURE = ("type", "name", "input", "inputs", "repeat", "first", "when")


class FlatLayer(Struct):
    """One layer. `node` holds its options, its full name and its `inputs`."""

    type: str
    name: str
    node: Node


class Expander(Struct):
    blocks: dict[str, Node]  # the config's own, which hide shipped ones of the same name
    layers: list[FlatLayer] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)  # of blocks, and of layers left out
    values: int = 0

    def sequence(self, entries: list[Node], prefix: str, source: str, depth: int) -> str:
        """Expands a list of entries, and returns the name of its last output.

        Within a block, `source` is called `input`.
        """
        written = {_word(e.value["name"]) for e in entries if "name" in e.mapping("a layer")}
        counts: Counter[str] = Counter()
        previous = source
        for entry in entries:
            keys = entry.value
            kind = self._type(entry)
            name = _word(keys["name"]) if "name" in keys else None
            while name is None or ("name" not in keys and name in written):
                counts[kind] += 1
                name = f"{kind.lower()}{counts[kind]}"
            if not NAME.fullmatch(name):
                raise entry.error(f"`{name[:60]}` cannot be a name: use letters, digits and _ . -")
            inputs = [
                source if given == "input" and depth else prefix + given for given in _inputs(entry)
            ]
            self._entry(entry, kind, prefix + name, inputs or [previous], depth)
            previous = prefix + name
        return previous

    def _type(self, entry: Node) -> str:
        if "type" not in entry.value:
            raise entry.error(f"the layer has no `type`, only: {', '.join(entry.value)[:100]}")
        kind = _word(entry.value["type"])
        if not (kind in LAYER_TYPES or kind in self.blocks or kind in shipped_blocks()):
            hint = layer_type_hint(kind, [*LAYER_TYPES, *shipped_blocks() | self.blocks])
            raise entry.value["type"].error(f"unknown layer type `{kind}`{hint}")
        return kind

    def _entry(self, entry: Node, kind: str, name: str, inputs: list[str], depth: int) -> None:
        keys = entry.value
        options = {key: node for key, node in keys.items() if key not in STRUCTURE}
        when, repeat = (keys.get(key, Node(True, "")) for key in ("when", "repeat"))
        if not isinstance(when.value, bool):
            raise when.error("`when` must be true or false")
        if "first" in keys and "repeat" not in keys:
            raise keys["first"].error("`first` has no effect without `repeat`")
        if not when.value:
            self._alias(entry, name, inputs[0])
        elif "repeat" not in keys:
            self._expand_one(entry, kind, name, inputs, options, depth)
        elif type(repeat.value) is not int or not 1 <= repeat.value <= MAX_LAYERS:
            raise repeat.error(f"`repeat` must be a whole number from 1 to {MAX_LAYERS:,}")
        else:
            first = keys["first"].mapping("`first`") if "first" in keys else {}
            for index in range(repeat.value):
                self._expand_one(entry, kind, f"{name}.{index}", inputs, options | first, depth)
                inputs, first = [f"{name}.{index}"], {}
            self._alias(entry, name, inputs[0])

    def _expand_one(
        self,
        entry: Node,
        kind: str,
        name: str,
        inputs: list[str],
        options: dict[str, Node],
        depth: int,
    ) -> None:
        if kind not in LAYER_TYPES:
            if len(inputs) > 1:
                raise entry.error(f"block `{name}` takes one input")
            if depth == MAX_BLOCK_DEPTH:
                raise entry.error(
                    f"blocks are nested more than {MAX_BLOCK_DEPTH} deep; does `{kind}` use itself?"
                )
            body = self._body(entry, kind, options)
            self._alias(entry, name, self.sequence(body, f"{name}.", inputs[0], depth + 1))
            return
        if len(self.layers) == MAX_LAYERS:
            raise entry.error(f"the network passes the limit of {MAX_LAYERS:,} layers")
        named_at, fed_at = (
            next((entry.value[key].place for key in keys if key in entry.value), entry.place)
            for keys in (["name"], ["input", "inputs"])
        )
        links = {
            "name": Node(name, named_at),
            "inputs": Node([Node(i, fed_at) for i in inputs], fed_at),
        }
        self.layers.append(FlatLayer(kind, name, Node(options | links, entry.place)))

    def _alias(self, entry: Node, name: str, target: str) -> None:
        if name in self.aliases or name == DATA:
            raise entry.error(f"the name `{name}` is already taken")
        self.aliases[name] = target

    def _body(self, entry: Node, kind: str, given: dict[str, Node]) -> list[Node]:
        # Errors point into the user's file, rather than into the shipped blocks.
        definition = self.blocks.get(kind) or _with_place(shipped_blocks()[kind], entry.place)
        block = definition.mapping(f"block `{kind}`")
        for key in block.keys() - {"arguments", "layers"}:
            raise block[key].error(f"unknown key `{key}`{suggestion(key, ['arguments', 'layers'])}")
        defaults = block["arguments"].mapping("`arguments`") if "arguments" in block else {}
        for key in given.keys() - defaults.keys():
            raise given[key].error(f"`{kind}` has no argument `{key}`{suggestion(key, defaults)}")
        arguments = defaults | given
        for key in (key for key, node in arguments.items() if node.value is None):
            raise entry.error(f"`{kind}` needs the argument `{key}`")
        layers = block.get("layers", definition)
        return self._substitute(layers, arguments).items(f"the `layers` of `{kind}`")

    def _substitute(self, node: Node, arguments: dict[str, Node] | None) -> Node:
        """A copy, with `$name` and products such as `4 * $name` filled in."""
        self.values += 1
        if self.values > MAX_VALUES:
            raise node.error(f"with its blocks, the config passes {MAX_VALUES:,} values")
        if isinstance(node.value, list):
            return replace(node, value=[self._substitute(n, arguments) for n in node.value])
        if isinstance(node.value, dict):
            filled = {k: self._substitute(n, arguments) for k, n in node.value.items()}
            return replace(node, value=filled)
        if arguments is None or "$" not in str(node.value) or not PRODUCT.fullmatch(node.value):
            return replace(node)
        factors = []
        for term in map(str.strip, node.value.split("*")):
            if term[0] == "$" and term[1:] not in arguments:
                raise node.error(f"no argument is called `{term[1:]}`{suggestion(term, arguments)}")
            factors.append(arguments[term[1:]] if term[0] == "$" else Node(int(term), node.place))
        if len(factors) == 1:
            return self._substitute(factors[0], None)
        if len(factors) > 4 or any(type(f.value) not in (int, float) for f in factors):
            raise node.error(f"`{node.value[:60]}` must be a product of at most four numbers")
        return Node(math.prod(factor.value for factor in factors), node.place)


def expand(network: Node, blocks: Node | None) -> list[FlatLayer]:
    own = blocks.mapping("`blocks`") if blocks else {}
    for name in own.keys() & LAYER_TYPES.keys():
        raise own[name].error(f"`{name}` is a layer type, so a block cannot have that name")
    expander = Expander(own)
    expander.sequence(network.items("`network`"), "", DATA, 0)
    if not expander.layers:
        raise network.error("the network has no layers")
    for layer in expander.layers:
        if layer.name in expander.aliases:
            raise layer.node.error(f"the name `{layer.name}` is already taken")
        for link in layer.node.value["inputs"].value:
            passed = set()
            while link.value in expander.aliases and link.value not in passed:
                passed.add(link.value)
                link.value = expander.aliases[link.value]
    return expander.layers


@functools.cache
def shipped_blocks() -> dict[str, Node]:
    return parse(Path(__file__).with_suffix(".yaml").read_bytes(), "the shipped blocks").value


def _with_place(node: Node, place: str) -> Node:
    if isinstance(node.value, list):
        return Node([_with_place(item, place) for item in node.value], place)
    if isinstance(node.value, dict):
        return Node({key: _with_place(child, place) for key, child in node.value.items()}, place)
    return Node(node.value, place, node.text)


def _word(node: Node) -> str:
    if node.value is None or isinstance(node.value, list | dict):
        raise node.error("a name or a type must be one word")
    return node.text or str(node.value)


def _inputs(entry: Node) -> list[str]:
    given = [entry.value[key] for key in ("input", "inputs") if key in entry.value]
    if len(given) > 1:
        raise given[1].error("give `input` or `inputs`, not both")
    nodes = given[0].items("`inputs`") if given and isinstance(given[0].value, list) else given
    return [_word(node) for node in nodes]
