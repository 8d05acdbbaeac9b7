"""Lays a network out as `git log --graph` does: a row per layer, a lane per live output."""

import graphlib
import itertools
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from cudacnn.layers import Network
from cudacnn.layers.base import Layer
from cudacnn.layers.geometry import describe
from cudacnn.layers.network import DATA

ROWS_IN_ONE_PANEL = 24


class Node(Struct, frozen=True):
    name: str
    kind: str
    detail: str
    shape: str
    parameters: int
    row: int
    lane: int
    inputs: list["Node"]


class Diagram(Struct, frozen=True):
    nodes: list[Node]
    panels: list[range]  # of rows; a long network goes on in a second column
    lanes: int


def draw(network: Network, listed: Sequence[Layer]) -> Diagram:
    unread = Counter(name for layer in listed for name in set(layer.inputs))
    nodes = {DATA: Node(DATA, "images", "", describe(network.shape), 0, 0, 0, [])}
    live = {DATA: 0}
    for row, layer in enumerate(_as_listed(listed), 1):
        name = layer.name
        unread.subtract(set(layer.inputs))
        live = {source: lane for source, lane in live.items() if unread[source]}
        live[name] = lane = next(n for n in itertools.count() if n not in live.values())
        axes = 3 if network.shapes[layer.inputs[0]][0] > 1 else 2
        words = type(layer).__name__, _detail(layer, axes), describe(network.shapes[name])
        inputs = [nodes[source] for source in layer.inputs]
        nodes[name] = Node(name, *words, network.counts[name], row, lane, inputs)
    rows = len(nodes)
    half = (rows + 1) // 2
    panels = [range(rows)] if rows <= ROWS_IN_ONE_PANEL else [range(half), range(half, rows)]
    return Diagram([*nodes.values()], panels, 1 + max(node.lane for node in nodes.values()))


def _as_listed(listed: Sequence[Layer]) -> list[Layer]:
    """The layers in the config's order, which keeps branches together, each after its inputs."""
    numbers = {layer.name: number for number, layer in enumerate(listed)}
    sorter = graphlib.TopologicalSorter(
        {numbers[layer.name]: [numbers[n] for n in layer.inputs if n != DATA] for layer in listed}
    )
    sorter.prepare()
    order, ready = [], list[int]()
    while ready := sorted([*ready, *sorter.get_ready()]):
        order.append(listed[ready[0]])
        sorter.done(ready.pop(0))
    return order


def _detail(layer: Layer, axes: int) -> str:
    """A layer's mode, window, stride and activation, such as `max 3x3 /2 relu`."""
    options = vars(layer)
    words = [options.get("mode")]
    if options.get("whole"):
        words.append("global")
    elif "stride" in options:
        size, stride = options.get("kernel") or options["size"], options["stride"]
        words.append(_lengths(size, axes))
        words.append(f"/{_lengths(stride, 1)}" if stride not in (None, 1) else None)
    words.append(options.get("activation"))
    return " ".join(word for word in words if word and word != "identity")


def _lengths(value: int | list[int], axes: int) -> str:
    return "x".join(map(str, value if isinstance(value, list) else [value] * axes))
