"""How the original's blocks are wired, and the order in which it ran them."""

from collections import deque

from msgspec import Struct, field

from cudacnn.config.blocks import MAX_LAYERS, NAME
from cudacnn.config.document import suggestion
from cudacnn.convert.syntax import Block
from cudacnn.layers import DATA

KINDS = (
    "DATA", "CONVCFM", "CONV", "NIN", "LOCAL", "ONE", "LRN", "POOLING",
    "BRANCHLAYER", "COMBINELAYER", "FC", "SOFTMAX",
)  # fmt: skip


class OldLayer(Struct):
    kind: str
    name: str
    block: Block
    inputs: list[str] = field(default_factory=list)
    readers: list[str] = field(default_factory=list)


def connect(top: Block, blocks: list[Block]) -> dict[str, OldLayer]:
    """Wires the blocks into layers, in file order, where every layer follows its inputs."""
    if not 1 < len(blocks) <= MAX_LAYERS:
        problem = f"a CUDA-CNN config needs 2 to {MAX_LAYERS:,} `[ ... ]` layers"
        raise top.error("", f"{problem}, and this has {len(blocks):,}")
    layers: dict[str, OldLayer] = {}
    for block in blocks:
        layer = _named(block)
        if layer.name in layers:
            taken = layers[layer.name].block.place
            raise block.error("NAME", f"the name is already taken, at {taken}")
        if layer.kind != "DATA":
            _attach(layer, layers)
        layers[layer.name] = layer
    for layer in layers.values():
        if layer.kind != "SOFTMAX" and not layer.readers:
            raise layer.block.error("", "its output is unused: every path must end in a SOFTMAX")
    return layers


def execution_order(layers: dict[str, OldLayer]) -> list[str]:
    """The order in which the original ran its layers, and saved their weights.

    Unlike in `breadth_first`, a layer queues when its first input is built, not its last.
    """
    built: dict[str, None] = {}
    queue = deque([DATA])
    while queue:
        layer = layers[queue.popleft()]
        if all(name in built for name in layer.inputs):
            built[layer.name] = None
            queue += [name for name in dict.fromkeys(layer.readers) if name not in queue]
        else:
            queue.append(layer.name)
    return list(built)


def _named(block: Block) -> OldLayer:
    kind, name = block.word("LAYER"), block.word("NAME")
    if not NAME.fullmatch(name):
        raise block.error("NAME", f"`{name[:60]}` cannot be a name: use letters, digits and _ . -")
    block.subject = f"layer `{name}`: "
    if kind not in KINDS:
        raise block.error("LAYER", f"unknown layer type `{kind[:60]}`{suggestion(kind, KINDS)}")
    if (kind == "DATA") != (name == DATA):
        raise block.error("NAME", f"the DATA layer, and no other, must be called `{DATA}`")
    return OldLayer(kind, name, block)


def _attach(layer: OldLayer, earlier: dict[str, OldLayer]) -> None:
    block, key = layer.block, "INPUTS" if layer.kind == "COMBINELAYER" else "INPUT"
    layer.inputs = _listed(block, key) if key == "INPUTS" else [block.word(key)]
    for name in layer.inputs:
        if name not in earlier:
            hint = suggestion(name, earlier)
            raise block.error(key, f"no layer above it is called `{name[:60]}`{hint}")
        source = earlier[name]
        source.readers.append(layer.name)
        if source.kind == "SOFTMAX":
            raise block.error(key, f"its input `{name}` is a SOFTMAX")
        if source.kind == "BRANCHLAYER":
            copies = _listed(source.block, "OUTPUTS")
            if (copy := block.word("SUBINPUT", copies[0])) not in copies:
                problem = f"`{name}` has no output `{copy[:60]}`{suggestion(copy, copies)}"
                raise block.error("SUBINPUT", problem)


def _listed(block: Block, key: str) -> list[str]:
    return block.word(key).removesuffix(",").split(",")
